"""3x3 convolutions on a CPU in fp32 with a quarter of the multiplications: Lavin and Gray (2016), arXiv:1509.09308.

A 4x4 tile of outputs is a product of two polynomials. Both are evaluated at six points along each axis, which leaves
one matrix product over the channels for each of the 36 pairs of points, and the outputs are then interpolated.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from episodes.numba_runtime import launch_kernel
from fsl_train.ops.cpu import winograd_kernels as kernels
from fsl_train.ops.cpu.constants import GEMM_ROWS, VECTOR_WIDTH, WINOGRAD_TILES_PER_BLOCK

# Each thread accumulates its own weight gradient, which takes too much memory for a wide layer on many cores.
MAX_ACCUMULATOR_BYTES = 2**27
_WEIGHT_TRANSFORM_1D = kernels.build_evaluation_matrix(3) / kernels.TRANSFORM_SCALES
WEIGHT_TRANSFORM = np.kron(_WEIGHT_TRANSFORM_1D, _WEIGHT_TRANSFORM_1D).astype(np.float32)  # [36, 9]


class WinogradConv2d(torch.autograd.Function):
    """A twice-differentiable 3x3 convolution whose channel counts are multiples of VECTOR_WIDTH."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: int) -> Tensor:
        """Convolve `x` [n, C, H, W] with `weight` at stride 1 and `padding`."""
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return _compute_output(x, weight, padding)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input and the weight for `grad_output`."""
        x, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        grad_input = grad_weight = None
        if ctx.needs_input_grad[0]:
            flipped_weight = weight.transpose(0, 1).flip(2, 3)
            grad_input = WinogradConv2d.apply(grad_output, flipped_weight, 2 - ctx.padding)
        if ctx.needs_input_grad[1]:
            grad_weight = _compute_weight_gradient(x, grad_output, ctx.padding)
        return grad_input, grad_weight, None


def _compute_output(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    out_channels, in_channels = weight.shape[:2]
    height, width = (size + 2 * padding - 2 for size in x.shape[2:])
    taps = weight.reshape(-1, VECTOR_WIDTH, in_channels, 9).permute(3, 0, 2, 1).reshape(9, -1)
    transformed_weight = (torch.from_numpy(WEIGHT_TRANSFORM) @ taps).view(36, -1, in_channels, VECTOR_WIDTH)
    output = torch.empty((len(x), out_channels, height, width), dtype=x.dtype, memory_format=torch.channels_last)
    workspace = _allocate_workspace(x, out_channels)
    launch_kernel(
        kernels.convolve_maps, _to_nhwc(x), transformed_weight, padding, output.permute(0, 2, 3, 1), *workspace
    )
    return output


def _compute_weight_gradient(x: Tensor, grad_output: Tensor, padding: int) -> Tensor:
    in_channels = x.shape[1]
    out_channels = grad_output.shape[1]
    padded_in_channels = math.ceil(in_channels / GEMM_ROWS) * GEMM_ROWS
    sums_shape = torch.get_num_threads(), 36, out_channels // VECTOR_WIDTH, padded_in_channels, VECTOR_WIDTH
    # Grad mode is enabled here only for a second derivative, and the Numba kernel records no graph.
    if torch.is_grad_enabled() or math.prod(sums_shape) * x.itemsize > MAX_ACCUMULATOR_BYTES:
        return conv2d_weight(x, (out_channels, in_channels, 3, 3), grad_output, padding=padding)
    sums = x.new_empty(sums_shape)
    workspace = _allocate_workspace(x, out_channels)
    launch_kernel(kernels.compute_weight_gradient, _to_nhwc(x), _to_nhwc(grad_output), padding, sums, *workspace)
    taps = (torch.from_numpy(WEIGHT_TRANSFORM).T @ sums.flatten(2)).sum(0).view(9, *sums.shape[2:])
    return taps[:, :, :in_channels].permute(1, 3, 2, 0).reshape(out_channels, in_channels, 3, 3)


def _to_nhwc(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).contiguous()


def _allocate_workspace(x: Tensor, out_channels: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the per-thread input blocks, output blocks and scratch rows for convolving `x` to `out_channels`.

    The extra tile and channels keep the strides from being powers of two, which would cause cache conflict misses.
    """
    thread_count = torch.get_num_threads()
    input_width = x.shape[1] + VECTOR_WIDTH
    output_width = out_channels + VECTOR_WIDTH
    input_blocks = x.new_zeros(thread_count, 36, WINOGRAD_TILES_PER_BLOCK + 1, input_width)
    output_blocks = x.new_zeros(thread_count, 36, WINOGRAD_TILES_PER_BLOCK + 1, output_width)
    scratch = x.new_zeros(thread_count, kernels.SCRATCH_ROWS, max(input_width, output_width))
    return input_blocks, output_blocks, scratch
