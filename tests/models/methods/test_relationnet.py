"""Tests of RelationNet."""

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
from tests.references.relationnet import build_reference_network


def test_parameter_count():
    model = build_relation_model("relationnet", 84)
    assert model.feature_shape == (64, 19, 19)
    assert count_parameters(model) == 228_689


@pytest.mark.parametrize(("size", "loss", "values_per_chunk"), [(28, "mse", 1), (50, "cross_entropy", 2**21)])
def test_matches_reference(size, loss, values_per_chunk):
    model = build_relation_model("relationnet", size, loss=loss)
    assert_matches_in_both_modes(build_reference_network, model, *generate_episodes(size), values_per_chunk)


def test_masked_supports_are_ignored():
    assert_masked_supports_are_ignored(build_reference_network, build_relation_model("relationnet"))


def test_second_derivatives_match_reference():
    assert_second_derivatives_match(build_reference_network, build_relation_model("relationnet"))


def test_bf16_is_close_to_fp32():
    assert_bf16_is_close(build_relation_model("relationnet", 24))
