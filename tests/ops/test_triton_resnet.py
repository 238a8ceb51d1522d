"""Tests of the ResNets' `forward_episodes`. Its kernels run on a GPU, or else in Triton's interpreter."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from fsl_train.models.backbones import BACKBONES
from fsl_train.models.backbones.base import Variant
from fsl_train.models.backbones.resnet import ResNet, ResNet12Block, _LinearOutputBlock
from fsl_train.ops import use_reference_ops
from fsl_train.ops.batch_norm import find_batch_norms, update_running_statistics_once
from tests.helpers.modules import assert_error_within_baseline, randomize_parameters, run_forward_backward

pytest.importorskip("fsl_train.ops.cuda.conv_block", exc_type=ImportError)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


def build_small_resnet12():
    return ResNet(ResNet12Block(3, 8, last_relu=True), ResNet12Block(8, 8, last_relu=False))


def build_small_resnet():
    """Return torchvision's stem, and blocks with an identity shortcut, a projection and no final ReLU."""
    stem = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 1, 1)
    projection = nn.Sequential(nn.Conv2d(8, 4, 1, 2, bias=False), nn.BatchNorm2d(4))
    return ResNet(*stem, nn.Sequential(BasicBlock(8, 8), _LinearOutputBlock(BasicBlock(8, 4, 2, projection))))


def run_episodes(network, images, batched):
    """Run a copy of `network` on the episodes in `images`. Return its output, gradients and buffers."""
    network = copy.deepcopy(network).to(images)
    with update_running_statistics_once(find_batch_norms(network)):
        output = network.forward_episodes(images) if batched else torch.stack([network(episode) for episode in images])
    with torch.autocast(images.device.type, enabled=False):
        return run_forward_backward(network, output.cpu())


@pytest.mark.parametrize("uses_triton", [True, False])
@pytest.mark.parametrize("build_network", [build_small_resnet12, build_small_resnet])
def test_batched_episodes_match_separate_episodes(monkeypatch, build_network, uses_triton):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("fsl_train.ops.dispatch.is_triton_available", lambda _: uses_triton)
    torch.manual_seed(0)
    network = randomize_parameters(build_network())
    images = torch.randn(2, 3, 3, 5, 7) * torch.tensor([1, 3]).view(-1, 1, 1, 1, 1)
    with use_reference_ops():
        expected = run_episodes(network, images.double(), batched=False)
    actual = run_episodes(network, images.to(DEVICE), batched=True)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_dtype=False, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet12", "resnet18"])
def test_error_in_bf16_is_comparable_to_autocast(name):
    torch.manual_seed(0)
    network = BACKBONES[name](3, Variant())
    images = torch.randn(2, 20, 3, 84, 84, device="cuda")
    expected = run_episodes(network, images.double(), batched=False)
    with torch.autocast("cuda", torch.bfloat16):
        actual, baseline = (run_episodes(network, images, batched) for batched in (True, False))
    results = actual, baseline, expected
    assert_error_within_baseline(*(output for output, *_ in results))
    assert_error_within_baseline(*(torch.cat([tensor.flatten() for tensor in tensors]) for _, *tensors in results))
