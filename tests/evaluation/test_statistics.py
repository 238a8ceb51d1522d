"""Confidence intervals, against simulations and published values."""

from statistics import stdev

import numpy as np
import pytest

from fsl_train.evaluation.statistics import compute_difference_ci95, compute_mean_ci95, compute_wilson_interval


@pytest.mark.parametrize(
    ("seed_counts", "seed_stds"), [((1, 1), (0, 0)), ((3, 3), (1, 1)), ((5, 3), (0.5, 1)), ((4, 4), (0, 0))]
)
def test_difference_interval_has_95_percent_coverage(seed_counts, seed_stds):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(1500):
        episode_difficulty = rng.normal(0, 8, 100)
        first, second = (
            mean
            + episode_difficulty
            + rng.normal(0, 2, 100)
            + rng.normal(0, seed_std, (seed_count, 1))
            + rng.normal(0, 2, (seed_count, 100))
            for mean, seed_count, seed_std in zip((60, 61), seed_counts, seed_stds, strict=True)
        )
        is_covered.append(abs(second.mean() - first.mean() - 1) <= compute_difference_ci95(first, second))
    assert 0.935 < np.mean(is_covered) < 0.975


def test_welch_interval_matches_textbook_value():
    # Equal sizes and variances leave 2 (n - 1) degrees of freedom, and t(8) is 2.306.
    assert compute_mean_ci95([1, 2, 3, 4, 5], [11, 12, 13, 14, 15]) == pytest.approx(2.306, abs=1e-3)


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042), (100_000, 1.96)])
def test_mean_interval_matches_student_table(count, quantile):
    values = list(range(count))
    assert compute_mean_ci95(values) == pytest.approx(quantile * stdev(values) / count**0.5, rel=3e-4)


def test_wilson_interval_matches_published_values():
    assert compute_wilson_interval(81, 263) == pytest.approx((25.53, 36.62), abs=0.01)  # Newcombe (1998), table I
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 16.11), abs=0.01)
