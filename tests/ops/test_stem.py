"""Tests of the fused first block on a CPU against PyTorch's own layers."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_train.models.layers.conv_block import ConvBlock
from fsl_train.ops.cpu.stem import run_stem_block
from tests.helpers.modules import randomize_parameters, run_forward_backward
from tests.references.backbones import build_reference_block


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    in_channels=st.sampled_from([1, 2, 3]),
    out_channels=st.sampled_from([16, 48]),
    sizes=st.tuples(st.integers(4, 19), st.integers(4, 19)),
    padding=st.sampled_from([0, 1]),
    bias=st.booleans(),
    negative_slope=st.sampled_from([0.0, 0.2, 1.0]),
    has_constant_images=st.booleans(),
)
def test_stem_matches_fp64_reference(
    in_channels, out_channels, sizes, padding, bias, negative_slope, has_constant_images
):
    torch.manual_seed(0)
    block = randomize_parameters(ConvBlock(in_channels, out_channels, True, padding, bias, negative_slope))
    reference = build_reference_block(block).double()
    images = torch.randn(5, in_channels, *sizes) + 1
    if has_constant_images:  # as on a uniform background, where all four corners of a window tie
        images[:3] = 0.25
    actual_tensors = run_forward_backward(block, run_stem_block(images, block.conv, block.norm, negative_slope))
    expected_tensors = run_forward_backward(reference, reference(images.double()))
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).double().norm() <= 1e-4 * expected.double().norm() + 1e-6
