"""A network's first block on a CPU, without materialising the full-resolution feature map.

The map's batch statistics follow from the mean and covariance of the images' 3x3 patches, so batch norm folds into the
weights before the convolution. Each window is then pooled as soon as it is computed. Sums are in fp32 even under bf16
autocast, since with so few input channels a bf16 product is no faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from episodes.numba_runtime import launch_kernel
from fsl_train.ops.batch_norm import fold_batch_statistics, fold_running_statistics
from fsl_train.ops.cpu import stem_kernels as kernels
from fsl_train.ops.cpu.constants import PADDED_PATCH_SIZE
from fsl_train.ops.reference_mode import require_first_order


def run_stem_block(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, negative_slope: float) -> Tensor:
    """Apply `conv`, `norm`, a 2x2 max pool and a leaky ReLU with `negative_slope` to fp32 images `x` [n, C, H, W].

    C is at most 3, `conv.out_channels` is a multiple of VECTOR_WIDTH, and `x` receives no gradient.
    """
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    images = x.permute(0, 2, 3, 1).contiguous()
    padding = int(conv.padding[0])
    with torch.autocast("cpu", enabled=False):
        weights = conv.weight.permute(3, 2, 1, 0).flatten(0, 2)  # [patch size, output channels]
        if norm.training:
            mean, variance, count = _compute_output_statistics(images, padding, weights)
            scale, shift = fold_batch_statistics(norm, conv.bias, mean, variance, count)
        else:
            scale, shift = fold_running_statistics(norm, conv.bias)
        pooled = _ConvolveAndPool.apply(images, padding, weights * scale, shift, negative_slope, dtype)
        return pooled.permute(0, 3, 1, 2)


def _compute_output_statistics(images: Tensor, padding: int, weights: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the per-channel mean, biased variance and value count of the convolution of `images` with `weights`.

    Intermediate values are in fp64, because the variance is a small difference of large terms.
    """
    patch_size = len(weights)
    image_sum = F.pad(images.sum(0).double(), (0, 0, padding, padding, padding, padding))
    patch_sums = image_sum.unfold(1, 3, 1).unfold(0, 3, 1).permute(0, 1, 3, 4, 2).flatten(2).flatten(0, 1)
    count = len(images) * len(patch_sums)

    products = image_sum.new_zeros(len(images), patch_size, PADDED_PATCH_SIZE)
    launch_kernel(kernels.accumulate_patch_products, images, padding, products)
    upper_triangle = products.sum(0)[:, :patch_size].triu()
    gram_matrix = upper_triangle + upper_triangle.triu(1).T

    weights = weights.double()
    mean = patch_sums.sum(0) @ weights / count
    mean_square = (gram_matrix @ weights * weights).sum(0) / count
    return mean.float(), (mean_square - mean**2).clamp_min(0).float(), count


class _ConvolveAndPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        padding: int,
        weights: Tensor,
        shift: Tensor,
        negative_slope: float,
        dtype: torch.dtype,
    ) -> Tensor:
        pooled_height, pooled_width = (size // 2 + padding - 1 for size in images.shape[1:3])
        pooled = images.new_empty(len(images), pooled_height, pooled_width, len(shift), dtype=dtype)
        argmax_indices = torch.empty_like(pooled, dtype=torch.uint8)
        negative_slopes = torch.full_like(shift, negative_slope)
        inputs = images, padding, weights.contiguous(), shift, negative_slopes
        launch_kernel(kernels.convolve_and_pool, *inputs, pooled, argmax_indices)
        ctx.save_for_backward(images, argmax_indices, negative_slopes)
        ctx.padding = padding
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        images, argmax_indices, negative_slopes = ctx.saved_tensors
        channels = len(negative_slopes)
        grad_weights = negative_slopes.new_zeros(len(images), channels, PADDED_PATCH_SIZE)
        grad_shift = negative_slopes.new_zeros(len(images), channels)
        inputs = images, ctx.padding, grad_output.contiguous(), argmax_indices, negative_slopes
        launch_kernel(kernels.accumulate_gradients, *inputs, grad_weights, grad_shift)
        patch_size = 9 * images.shape[3]
        return None, None, grad_weights.sum(0)[:, :patch_size].T, grad_shift.sum(0), None, None
