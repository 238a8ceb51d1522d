"""Tests of mean, grid and covariance pooling."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_train.models.layers.feature_pooling import FeaturePooling
from tests.references.protonet import compute_reference_pooling


def standardize_columns(values):
    return (values - values.mean(0)) / (values.var(0, correction=0) + 1e-3).sqrt()


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    height=st.integers(2, 12),
    width=st.integers(1, 12),
    kinds=st.lists(st.sampled_from(["mean", "layout", "covariance"]), min_size=1, unique=True),
)
def test_pooling_matches_torch_pooling_and_covariance(height, width, kinds):
    maps = torch.randn(3, 5, height, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1
    expected = compute_reference_pooling(maps, kinds, standardize_columns)
    torch.testing.assert_close(FeaturePooling(kinds, 5).double()(maps), expected)


def test_1x1_map_has_zero_covariance_and_finite_gradient():
    maps = torch.randn(2, 4, 1, 1, requires_grad=True)
    output = FeaturePooling(["covariance", "mean"], 4)(maps)
    output.sum().backward()
    assert not output[:, :10].any()
    assert maps.grad.abs().max() < 10


def test_covariance_uses_only_first_128_channels():
    maps = torch.randn(3, 640, 5, 5)
    expected = FeaturePooling(["covariance"], 128)(maps[:, :128])
    torch.testing.assert_close(FeaturePooling(["covariance"], 640)(maps), expected)
