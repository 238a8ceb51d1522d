"""Tests of ProxyNet and its ablations."""

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.relation_checks import (
    assert_bf16_is_close,
    assert_masked_supports_are_ignored,
    assert_matches_in_both_modes,
    assert_second_derivatives_match,
    build_relation_model,
    generate_episodes,
    randomize_norms,
)
from tests.references.agreement import count_parameters
from tests.references.proxynet import build_reference_network


@pytest.mark.parametrize(
    ("backbone", "size", "expected"), [("conv4", 84, 165_171), ("conv6", 84, 239_283), ("resnet10", 224, 4_990_131)]
)
def test_parameter_count(backbone, size, expected):
    assert count_parameters(build_relation_model("proxynet", size, backbone=backbone)) == expected


@pytest.mark.parametrize("metric", ["conv3d", "fc", "euclidean"])
@pytest.mark.parametrize("representative", ["learned", "mean", "sum"])
def test_ablation_matches_reference(representative, metric):
    size = 16 if metric == "euclidean" else 12
    model = build_relation_model("proxynet", size, representative=representative, metric=metric, scale=2.0)
    assert_matches_in_both_modes(build_reference_network, model, *generate_episodes(size))


def test_normalized_weights_match_reference_and_ignore_masked_supports():
    assert_matches_in_both_modes(
        build_reference_network, build_relation_model("proxynet", normalize=True), *generate_episodes()
    )
    assert_masked_supports_are_ignored(build_reference_network, build_relation_model("proxynet", normalize=True))


@pytest.mark.parametrize("representative", ["mean", "sum"])
def test_support_weights_are_none_without_proxy_network(representative):
    model = build_relation_model("proxynet", representative=representative)
    support = torch.randn(1, 3, 2, *model.feature_shape).movedim(3, -1)
    assert model.head.compute_support_weights(support, None) is None


@pytest.mark.parametrize("normalize", [False, True])
def test_saturated_gate_gives_equal_logits_only_without_normalization(normalize):
    model = randomize_norms(build_relation_model("proxynet", normalize=normalize))
    model.head.proxy.gate[0].weight.data.fill_(1)
    model.head.proxy.gate[2].weight.data.fill_(-10)
    assert (model(*generate_episodes()).std(-1).min() > 1e-6) == normalize


def test_unequal_pooling_windows_match_reference():
    model = build_relation_model("proxynet", 28)
    assert_matches_in_both_modes(build_reference_network, model, *generate_episodes(28), values_per_chunk=2**21)


def test_one_shot_leaves_only_proxy_network_unused():
    model = build_relation_model("proxynet", shot=1)
    support, query = generate_episodes(shot=1)
    assert_matches_in_both_modes(build_reference_network, model, support, query)
    model.train()(support, query).sum().backward()
    assert sum(parameter.numel() for parameter in model.parameters() if parameter.grad is not None) == 113_939


@pytest.mark.parametrize("representative", ["learned", "mean", "sum"])
def test_masked_supports_are_ignored(representative):
    assert_masked_supports_are_ignored(
        build_reference_network, build_relation_model("proxynet", representative=representative)
    )


def test_euclidean_softmax_excludes_masked_supports():
    model = randomize_norms(build_relation_model("proxynet", 16, metric="euclidean")).eval()
    support, query = generate_episodes(16, shot=3)
    mask = (torch.arange(3) < 2).expand(1, 3, 3)
    assert_close(model(support, query, mask), model(support[:, :, :2], query))


def test_second_derivatives_match_reference():
    assert_second_derivatives_match(build_reference_network, build_relation_model("proxynet"))


def test_bf16_is_close_to_fp32():
    assert_bf16_is_close(build_relation_model("proxynet", 24))
