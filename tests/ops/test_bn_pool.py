"""Tests of the fused batch norm, max pool and ReLU on a CPU against PyTorch's own layers."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from episodes.numba_runtime import launch_kernel
from fsl_train.models.layers.conv_block import ConvBlock
from fsl_train.ops.cpu.bn_pool_kernels import scale_and_pool
from tests.helpers.modules import randomize_parameters, run_forward_backward
from tests.references.backbones import build_reference_block


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    sizes=st.tuples(st.integers(2, 9), st.integers(2, 9)),
    out_channels=st.sampled_from([5, 40]),
    bias=st.booleans(),
    negative_slope=st.sampled_from([0.0, 0.2, None]),
)
def test_bn_pool_matches_reference_in_fp64(sizes, out_channels, bias, negative_slope):
    torch.manual_seed(0)
    block = randomize_parameters(ConvBlock(4, out_channels, True, 1, bias, negative_slope)).double()
    results = []
    for module in (build_reference_block(block), block):
        maps = torch.randn(3, 4, *sizes, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) + 1
        results.append([*run_forward_backward(module, module(maps.requires_grad_())), maps.grad])
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-7)


def test_bf16_rounding_matches_torch():
    torch.manual_seed(0)
    maps = torch.randn(4, 6, 6, 50).bfloat16()
    scale = torch.rand(50) * 10.0 ** torch.randint(-9, 9, (50,))
    pooled = torch.empty(4, 3, 3, 50, dtype=torch.bfloat16)
    argmax_indices = torch.empty(4, 3, 3, 50, dtype=torch.uint8)
    launch_kernel(scale_and_pool, maps, scale, torch.zeros(50), torch.ones(50), pooled, argmax_indices)
    expected = F.max_pool2d((maps.float() * scale).permute(0, 3, 1, 2), 2).bfloat16()
    assert torch.equal(pooled.permute(0, 3, 1, 2), expected)


def test_kernel_launch_preserves_torch_thread_count():
    code = (
        "import torch; from fsl_train.models.layers.conv_block import ConvBlock; "
        "ConvBlock(4, 4, True)(torch.randn(2, 4, 4, 4)); print(torch.get_num_threads())"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, env=environment, text=True) == "1\n"
