"""Tests of CTM."""

import pytest

from tests.helpers.relation_checks import (
    assert_bf16_is_close,
    assert_masked_supports_are_ignored,
    assert_matches_in_both_modes,
    assert_second_derivatives_match,
    build_relation_model,
    generate_episodes,
)
from tests.references.agreement import count_parameters
from tests.references.ctm import build_reference_network


def test_parameter_count():
    assert count_parameters(build_relation_model("ctm", 84, way=5)) == 307_921


@pytest.mark.parametrize(("size", "shot", "values_per_chunk"), [(12, 1, 1), (20, 4, 1), (40, 2, 2**21)])
@pytest.mark.parametrize("combine", ["matrix", "elementwise"])
def test_matches_reference(combine, size, shot, values_per_chunk):
    model = build_relation_model("ctm", size, shot=shot, combine=combine)
    assert_matches_in_both_modes(build_reference_network, model, *generate_episodes(size, shot=shot), values_per_chunk)


def test_concentrator_receives_nonzero_gradients():
    model = build_relation_model("ctm").double()
    model(*generate_episodes()).square().sum().backward()
    assert all(parameter.grad.abs().max() > 1e-9 for parameter in model.head.concentrator.parameters())


def test_masked_supports_are_ignored():
    assert_masked_supports_are_ignored(build_reference_network, build_relation_model("ctm"))


def test_second_derivatives_match_reference():
    assert_second_derivatives_match(build_reference_network, build_relation_model("ctm"))


def test_bf16_is_close_to_fp32():
    # With branch_gain = 1, rounding alone changes the direction of an untrained model's gradient, in the reference too.
    assert_bf16_is_close(build_relation_model("ctm", 24, combine="elementwise", branch_gain=0.1))


def test_gradients_are_finite_for_1x1_maps():
    model = build_relation_model("ctm", 4).double()
    model(*generate_episodes(4)).square().sum().backward()
    assert model.feature_shape == (64, 1, 1)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
