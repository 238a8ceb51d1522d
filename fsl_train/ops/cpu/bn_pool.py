"""Batch norm, 2x2 max pool and ReLU on a CPU, in at most two passes over the feature maps in each direction."""

from typing import Any

import torch
from torch import Tensor, nn

from episodes.numba_runtime import launch_kernel
from fsl_train.ops.batch_norm import fold_batch_statistics, fold_running_statistics
from fsl_train.ops.cpu import bn_pool_kernels as kernels
from fsl_train.ops.reference_mode import require_first_order


def normalize_and_pool(maps: Tensor, bias: Tensor | None, norm: nn.BatchNorm2d, negative_slope: float) -> Tensor:
    """Apply `norm`, a 2x2 max pool and a leaky ReLU to `maps` [n, C, H, W], a convolution's output before its `bias`.

    A `negative_slope` of 1 omits the activation.
    """
    maps = maps.permute(0, 2, 3, 1).contiguous()
    if norm.training:
        mean, variance, count = _compute_batch_statistics(maps, norm.weight.dtype)
        scale, shift = fold_batch_statistics(norm, bias, mean, variance, count)
        pooled = _NormalizeAndPool.apply(maps, scale, shift, mean, variance + norm.eps, negative_slope)
    else:
        scale, shift = fold_running_statistics(norm, bias)
        pooled, _, _ = _scale_and_pool(maps, scale, shift, negative_slope)
    return pooled.permute(0, 3, 1, 2)


def _compute_batch_statistics(maps: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, int]:
    """Return the per-channel mean and biased variance of `maps` [n, H, W, C] in `dtype`, and n * H * W."""
    count = maps.shape[:3].numel()
    sums = maps.new_zeros(len(maps), 2, maps.shape[3], dtype=dtype)
    launch_kernel(kernels.accumulate_moments, maps, sums)
    mean, mean_square = sums.sum(0, dtype=torch.float64) / count
    variance = (mean_square - mean**2).clamp_min(0)
    return mean.to(dtype), variance.to(dtype), count


def _scale_and_pool(maps: Tensor, scale: Tensor, shift: Tensor, negative_slope: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pooled `maps`, their argmax indices, and `negative_slope` repeated for each channel."""
    image_count, height, width, channels = maps.shape
    pooled = maps.new_empty(image_count, height // 2, width // 2, channels)
    argmax_indices = torch.empty_like(pooled, dtype=torch.uint8)
    negative_slopes = torch.full_like(scale, negative_slope)
    launch_kernel(kernels.scale_and_pool, maps, scale, shift, negative_slopes, pooled, argmax_indices)
    return pooled, argmax_indices, negative_slopes


class _NormalizeAndPool(torch.autograd.Function):
    """The gradient of `maps` includes the terms through `mean` and `variance`, which determine `scale` and `shift`."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, negative_slope: float
    ) -> Tensor:
        pooled, argmax_indices, negative_slopes = _scale_and_pool(maps, scale, shift, negative_slope)
        ctx.save_for_backward(maps, argmax_indices, negative_slopes, scale, mean, variance)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        maps, argmax_indices, negative_slopes, scale, mean, variance = ctx.saved_tensors
        inputs = grad_output.contiguous(), argmax_indices, negative_slopes, maps

        sums = scale.new_zeros(len(maps), 2, len(scale))
        launch_kernel(kernels.accumulate_affine_gradients, *inputs, sums)
        grad_shift, grad_scale = sums.sum(0)

        # The terms through the batch statistics are `maps * slope + offset`.
        count = maps.shape[:3].numel()
        slope = (mean * grad_shift - grad_scale) * scale / (variance * count)
        offset = -scale * grad_shift / count - slope * mean
        grad_maps = torch.empty_like(maps)
        launch_kernel(kernels.compute_input_gradient, *inputs, scale, slope, offset, grad_maps)
        return grad_maps, grad_scale, grad_shift, None, None, None
