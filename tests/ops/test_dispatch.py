"""Tests of the selection between implementations."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fsl_train.models.layers.conv_block import ConvBlock
from fsl_train.ops import dispatch, use_reference_ops
from fsl_train.ops.dispatch import BlockImplementation, select_block_implementation
from tests.helpers.modules import assert_error_within_baseline, randomize_parameters, run_forward_backward
from tests.references.backbones import build_reference_block


def select_implementation(
    channels=3, size=84, pool=True, training=True, grad_enabled=True, requires_grad=False, episode_count=None
):
    """Return the implementation for a block with these properties, on a batch of four images."""
    block = ConvBlock(channels, 64, pool).train(training)
    x = torch.empty(4, channels, size, size, requires_grad=requires_grad)
    with torch.set_grad_enabled(grad_enabled):
        return select_block_implementation(x, block.conv, block.norm, pool, episode_count)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, BlockImplementation.CPU_STEM),
        ({"episode_count": 2}, BlockImplementation.CPU_STEM),
        ({"channels": 16}, BlockImplementation.CPU_BN_POOL),
        ({"requires_grad": True}, BlockImplementation.CPU_BN_POOL),
        ({"pool": False}, BlockImplementation.REFERENCE),
        ({"training": False}, BlockImplementation.FOLDED),
        ({"training": False, "grad_enabled": False}, BlockImplementation.CPU_STEM),
        ({"training": False, "grad_enabled": False, "channels": 16}, BlockImplementation.CPU_BN_POOL),
        ({"training": False, "grad_enabled": False, "size": 28}, BlockImplementation.FOLDED),
        ({"training": False, "grad_enabled": False, "pool": False}, BlockImplementation.FOLDED),
    ],
)
def test_cpu_selection_depends_on_mode_size_and_gradient_state(options, expected):
    assert select_implementation(**options) is expected


def test_triton_is_selected_only_for_episodes_in_training_mode(monkeypatch):
    monkeypatch.setattr(dispatch, "is_triton_available", lambda _: True)
    assert select_implementation(episode_count=1) is BlockImplementation.TRITON
    assert select_implementation(episode_count=None) is BlockImplementation.CPU_STEM
    assert select_implementation(episode_count=1, training=False) is BlockImplementation.FOLDED


def test_reference_mode_disables_all_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "is_triton_available", lambda _: True)
    with use_reference_ops():
        assert select_implementation(episode_count=2) is BlockImplementation.REFERENCE
        assert select_implementation(training=False, grad_enabled=False) is BlockImplementation.FOLDED


def test_small_inference_imports_no_kernel_compiler_or_model():
    code = (
        "import sys, torch; from fsl_train.ops import conv_bn_act_pool; torch.set_grad_enabled(False); "
        "conv_bn_act_pool(torch.ones(1, 3, 8, 8), torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16).eval(), True); "
        "print([name for name in ('numba', 'triton', 'fsl_train.models') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("channels", "implementation"), [(3, BlockImplementation.CPU_STEM), (16, BlockImplementation.CPU_BN_POOL)]
)
def test_cpu_kernel_error_in_bf16_is_comparable_to_autocast(channels, implementation):
    torch.manual_seed(2)
    block = randomize_parameters(ConvBlock(channels, 64, True))
    fp32_reference = build_reference_block(block)
    autocast_reference = build_reference_block(block)
    # Adjacent pixels are correlated, as in photographs.
    images = F.avg_pool2d(torch.randn(8, channels, 34, 34), 3, 1) * 3
    expected = run_forward_backward(fp32_reference, fp32_reference(images))
    with torch.autocast("cpu", torch.bfloat16):
        assert select_block_implementation(images, block.conv, block.norm, block.pool) is implementation
        output = block(images)
        autocast_output = autocast_reference(images)
    actual = run_forward_backward(block, output)
    baseline = run_forward_backward(autocast_reference, autocast_output)
    for index in (0, 1, 3, 4):  # the output, and the gradients of conv.weight, norm.weight and norm.bias
        assert_error_within_baseline(actual[index], baseline[index], expected[index])


@pytest.mark.parametrize(
    ("image_count", "size", "expected"), [(100, 42, True), (1, 42, False), (1000, 7, True), (1000, 5, False)]
)
def test_winograd_is_selected_for_large_batches_that_fill_their_tiles(image_count, size, expected):
    x = torch.empty(image_count, 64, size, size, device="meta")
    assert dispatch._is_winograd_faster(x, torch.empty(64, 64, 3, 3), 1) == expected
