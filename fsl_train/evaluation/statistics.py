"""The 95% confidence intervals of a mean, a proportion and a difference."""

import math
from collections.abc import Sequence

import numpy as np

NORMAL_QUANTILE_95 = 1.959964  # two-sided


def compute_student_quantile(degrees_of_freedom: float) -> float:
    """Return the two-sided 95% quantile of Student's t distribution with `degrees_of_freedom`."""
    # With t = sqrt(df) tan(angle), the density of the angle is proportional to cos(angle)^(df - 1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    densities = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1)
    cumulative_mass = np.concatenate([[0], np.cumsum(densities)])
    angle = np.interp(0.95 * cumulative_mass[-1], cumulative_mass, angles)
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def compute_mean_ci95(*samples: Sequence[float] | np.ndarray) -> float:
    """Return half the width of Student's 95% interval for the sum of the means of independent `samples`.

    With several samples, the degrees of freedom are Welch's.
    """
    variances = [float(np.var(sample, ddof=1)) / len(sample) for sample in samples]
    total_variance = sum(variances)
    if not total_variance:
        return 0.0
    degrees_of_freedom = 1 / sum(
        (variance / total_variance) ** 2 / (len(sample) - 1)
        for variance, sample in zip(variances, samples, strict=True)
    )
    return compute_student_quantile(degrees_of_freedom) * math.sqrt(total_variance)


def compute_difference_ci95(first: np.ndarray, second: np.ndarray) -> float:
    """Return half the width of the 95% interval for the difference of the means of `first` and `second`.

    Each is [seeds, episodes], on the same episodes.
    """
    seed_means = (accuracies.mean(1) for accuracies in (first, second) if len(accuracies) > 1)
    return compute_mean_ci95(second.mean(0) - first.mean(0), *seed_means)


def compute_wilson_interval(correct_count: int, total_count: int) -> tuple[float, float]:
    """Return the bounds of the 95% interval of `correct_count` / `total_count`, in percent.

    Unlike the normal approximation, it has a nonzero width at 0 and 100.
    """
    z = NORMAL_QUANTILE_95
    center = correct_count + z**2 / 2
    margin = z * math.sqrt(correct_count * (total_count - correct_count) / total_count + z**2 / 4)
    low = 100 * (center - margin) / (total_count + z**2)
    high = 100 * (center + margin) / (total_count + z**2)
    return max(0.0, low), min(100.0, high)
