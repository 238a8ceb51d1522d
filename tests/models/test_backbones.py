"""Tests of the built-in backbones against reference networks of PyTorch's own layers."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from fsl_train.models.backbones import BACKBONES
from fsl_train.models.backbones.base import Variant
from fsl_train.models.backbones.convnet import build_conv4
from fsl_train.ops import use_reference_ops
from fsl_train.ops.cpu import bn_pool, stem
from tests.helpers.modules import randomize_parameters, run_forward_backward
from tests.references.backbones import build_reference_backbone


@pytest.mark.parametrize(("channels", "size"), [(1, 28), (3, 84), (3, 45)])
@pytest.mark.parametrize("variant", [Variant(), Variant(maps=True, pad_pooled=False, last_relu=False, leak=0.2)])
@torch.no_grad()
def test_large_inference_batch_uses_cpu_kernels_and_matches_reference(monkeypatch, channels, size, variant):
    torch.manual_seed(3)
    network = randomize_parameters(build_conv4(channels, variant)).eval()
    images = torch.randn(2**17 // size**2, channels, size, size)
    expected = build_reference_backbone(network).double()(images.double())
    monkeypatch.setattr(stem, "run_stem_block", Mock(wraps=stem.run_stem_block))
    monkeypatch.setattr(bn_pool, "normalize_and_pool", Mock(wraps=bn_pool.normalize_and_pool))
    assert (network(images) - expected).norm() < 1e-4 * expected.norm()
    assert stem.run_stem_block.call_count == 1
    assert bn_pool.normalize_and_pool.call_args_list[0].args[2] is network[1].norm


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("channels", "size"), [(1, 28), (3, 20), (1, 21)])
@pytest.mark.parametrize("variant", [Variant(), Variant(maps=True, pad_pooled=False, last_relu=False)])
def test_conv4_matches_reference(training, channels, size, variant):
    torch.manual_seed(1)
    network = randomize_parameters(build_conv4(channels, variant)).double().train(training)
    reference = build_reference_backbone(network)
    images = torch.randn(6, channels, size, size, dtype=torch.float64)
    actual = run_forward_backward(network, network(images))
    expected = run_forward_backward(reference, reference(images))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def compute_second_derivatives(network, output):
    """Return the gradient, by the parameters of `network`, of the squared norm of a loss gradient of `output`."""
    parameters = list(network.parameters())
    gradients = torch.autograd.grad(output.square().mean(), parameters, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), parameters)


@pytest.mark.parametrize("name", ["conv4", "pyramid"])
@pytest.mark.parametrize("episode_count", [None, 2])
def test_second_derivatives_in_training_mode_match_reference(name, episode_count):
    torch.manual_seed(0)
    network = randomize_parameters(BACKBONES[name](3, Variant(leak=0.2))).double().train()
    reference = build_reference_backbone(network)
    episodes = torch.randn(episode_count or 1, 4, 3, 16, 16, dtype=torch.float64)
    with use_reference_ops():
        output = network(episodes[0]) if episode_count is None else network.forward_episodes(episodes)
    actual = compute_second_derivatives(network, output)
    expected = compute_second_derivatives(reference, torch.cat([reference(episode) for episode in episodes]))
    assert all(derivative.any() for derivative in expected if derivative.ndim == 4)
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", BACKBONES.built_in)
def test_built_in_backbone_is_sequential_and_supports_cuda_graphs(name):
    with torch.device("meta"):
        network = BACKBONES[name](3, Variant())
    assert network.supports_cuda_graph is True
    assert type(network).forward is nn.Sequential.forward  # gradient checkpointing splits only such a backbone


@pytest.mark.parametrize(("channels", "expected_count"), [(3, 113_088), (1, 111_936)])
def test_conv4_has_published_parameter_count(channels, expected_count):
    assert sum(parameter.numel() for parameter in build_conv4(channels, Variant()).parameters()) == expected_count
