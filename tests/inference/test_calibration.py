"""The temperature and the rejection threshold, on synthetic logits."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_train.inference.calibration import fit_inverse_temperature, select_rejection_threshold


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(st.sampled_from([1e-4, 0.3, 1.0, 500.0]), st.integers(2, 8))
def test_fit_recovers_known_temperature(scale, way):
    torch.manual_seed(way)
    true_logits = 2 * torch.randn(4000, way)
    labels = true_logits.softmax(1).multinomial(1)[:, 0]
    assert fit_inverse_temperature(true_logits * scale + 7 * scale, labels) * scale == pytest.approx(1, rel=0.1)


def test_confidence_on_separable_logits_is_bounded_by_example_count():
    logits = torch.eye(2).repeat(9, 1)
    probabilities = (fit_inverse_temperature(logits, logits.argmax(1)) * logits).softmax(1)
    assert probabilities.amax(1) == pytest.approx([19 / 20] * 18)


@pytest.mark.parametrize(("count", "rate", "expected"), [(19, 0.05, 0.05), (30, 0.1, 3 / 31)])
def test_threshold_does_not_exceed_false_rejection_rate(count, rate, expected):
    torch.manual_seed(0)
    # For uniform values, a threshold equals its own rejection rate.
    rejection_rates = [select_rejection_threshold(torch.rand(count), rate) for _ in range(3000)]
    assert np.mean(rejection_rates) == pytest.approx(expected, abs=0.003)
