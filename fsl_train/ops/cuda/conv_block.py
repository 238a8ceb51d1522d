"""A convolution block in training mode on a GPU: six kernel launches besides the convolution, for any episode count."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_train.ops.cuda import triton_kernels as kernels
from fsl_train.ops.reference_mode import require_first_order
from fsl_train.ops.shortcut import Shortcut

WARP_COUNT = 8  # per program of `conv_block_kernel`
REDUCTION_BLOCK_CHANNELS = 8  # per program of `reduce_statistics_kernel`
LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless this is explicit


def run_triton_block(
    x: Tensor,
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    pool: bool,
    negative_slope: float,
    episode_count: int,
    shortcut: Shortcut | None = None,
) -> Tensor:
    """Apply `conv`, `norm`, a 2x2 max pool if `pool`, and a leaky ReLU to the `episode_count` episodes in `x`.

    Each episode is normalised with its own batch statistics. A `negative_slope` of 1 omits the activation.
    The output of `shortcut` is added to that of `norm`.
    """
    device_type = x.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
    padding = int(conv.padding[0])
    is_3x3 = conv.kernel_size == (3, 3) and conv.stride == (1, 1)
    is_stem = is_3x3 and x.shape[1] <= 3 and not x.requires_grad and shortcut is None
    if is_stem:
        source = _to_nhwc(x)
        height, width = (size - 2 + 2 * padding for size in x.shape[2:])
    else:
        source = _convolve_to_nhwc(x, conv, dtype)
        height, width = source.shape[1:3]
    launcher = _KernelLauncher(
        episode_count=episode_count,
        image_count=len(x),
        height=height,
        width=width,
        channels=conv.out_channels,
        pool_size=2 if pool else 1,
        stem_channels=x.shape[1] if is_stem else 0,
        stem_padding=padding if is_stem else 0,
        negative_slope=negative_slope,
        epsilon=norm.eps,
        dtype=dtype,
    )
    stem_weight = conv.weight.contiguous() if is_stem else None
    residual = None
    residual_norm: Any = None
    if shortcut is not None:
        residual_conv: Any
        residual_conv, residual_norm = shortcut.projection or (None, None)
        residual = _convolve_to_nhwc(shortcut.x, residual_conv, dtype) if residual_conv else _to_nhwc(shortcut.x)
    residual_affine = (None, None) if residual_norm is None else (residual_norm.weight, residual_norm.bias)
    pooled, statistics_batch, residual_statistics_batch = _TritonBlock.apply(
        launcher, source, stem_weight, conv.bias, norm.weight, norm.bias, residual, *residual_affine
    )
    with torch.no_grad():  # updates the running statistics
        norm(statistics_batch[..., None, None])
        if residual_norm is not None:
            residual_norm(residual_statistics_batch[..., None, None])
    return pooled.permute(0, 3, 1, 2)


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _convolve_to_nhwc(x: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    """Return `conv` of `x` without its bias, which cancels against the batch mean."""
    weight = conv.weight.to(dtype, memory_format=torch.channels_last)
    return _to_nhwc(F.conv2d(x, weight, stride=conv.stride, padding=conv.padding))


@dataclass(frozen=True)
class _KernelLauncher:
    """The shapes and constants of one block, from which it derives each kernel's grid and scalar arguments."""

    episode_count: int
    image_count: int
    height: int  # of the convolution's output
    width: int
    channels: int
    pool_size: int
    stem_channels: int  # the input channels if the kernels compute the convolution, and 0 if they receive its output
    stem_padding: int
    negative_slope: float
    epsilon: float
    dtype: torch.dtype

    @property
    def images_per_episode(self) -> int:
        return self.image_count // self.episode_count

    @property
    def windows_per_episode(self) -> int:
        windows_per_image = math.ceil(self.height / self.pool_size) * math.ceil(self.width / self.pool_size)
        return self.images_per_episode * windows_per_image

    @property
    def block_windows(self) -> int:
        return 64 if self.stem_channels or self.pool_size == 1 else 32

    @property
    def programs_per_episode(self) -> int:
        return min(math.ceil(self.windows_per_episode / self.block_windows), kernels.MAX_PROGRAMS_PER_EPISODE.value)

    def launch_pass(
        self,
        pass_id: Any,
        tensors: tuple[Any, ...],
        output: Tensor | None,
        residual: Tensor | None = None,
        residual_coefficients: Tensor | None = None,
    ) -> None:
        """Run the pass `pass_id` of `conv_block_kernel`, whose first five arguments are `tensors`."""
        block_channels = 32 if self.channels <= 32 else 64
        grid = self.programs_per_episode, self.episode_count, math.ceil(self.channels / block_channels)
        scalars = self.windows_per_episode, self.height, self.width, self.channels, self.negative_slope
        constants = self.pool_size, self.stem_channels, self.stem_padding, self.block_windows, block_channels
        pointers = *tensors, output, residual, residual_coefficients
        kernels.conv_block_kernel[grid](
            *pointers, *scalars, pass_id.value, *constants, num_warps=WARP_COUNT, **LAUNCH_OPTIONS
        )

    def launch_reduction(
        self,
        pass_id: Any,
        tensors: tuple[Any, ...],
        norm_weight: Tensor | None = None,
        norm_bias: Tensor | None = None,
        conv_bias: Tensor | None = None,
    ) -> Tensor:
        """Run the summing pass `pass_id` on `tensors`, then `reduce_statistics_kernel`, and return its output."""
        coefficients = tensors[2]
        partial_sums = coefficients.new_empty(self.episode_count, self.programs_per_episode, 2, self.channels)
        output = coefficients.new_empty(2, self.channels)
        self.launch_pass(pass_id, tensors, partial_sums)

        value_count = self.images_per_episode * self.height * self.width
        grid = (math.ceil(self.channels / REDUCTION_BLOCK_CHANNELS),)
        pointers = partial_sums, coefficients, norm_weight, norm_bias, conv_bias, output
        scalars = self.episode_count, self.programs_per_episode, value_count, self.channels, self.epsilon
        kernels.reduce_statistics_kernel[grid](
            *pointers, *scalars, pass_id.value, REDUCTION_BLOCK_CHANNELS, **LAUNCH_OPTIONS
        )
        return output


class _TritonBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        launcher: _KernelLauncher,
        source: Tensor,
        stem_weight: Any,
        conv_bias: Tensor | None,
        norm_weight: Tensor,
        norm_bias: Tensor,
        residual: Tensor | None,
        residual_norm_weight: Tensor | None,
        residual_norm_bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        pooled_height = launcher.height // launcher.pool_size
        pooled_width = launcher.width // launcher.pool_size
        pooled_shape = launcher.image_count, pooled_height, pooled_width, launcher.channels
        pooled = source.new_empty(pooled_shape, dtype=launcher.dtype)
        argmax_indices = source.new_empty(pooled_shape, dtype=torch.uint8)
        coefficients = norm_weight.new_empty(launcher.episode_count, kernels.COEFFICIENT_ROWS.value, launcher.channels)
        tensors = source, stem_weight, coefficients, pooled, argmax_indices
        residual_coefficients = residual_statistics_batch = None
        with torch.cuda.device_of(source):
            statistics_batch = launcher.launch_reduction(kernels.MOMENTS, tensors, norm_weight, norm_bias, conv_bias)
            if residual_norm_weight is not None:
                residual_coefficients = torch.empty_like(coefficients)
                residual_tensors = residual, None, residual_coefficients, pooled, argmax_indices
                residual_statistics_batch = launcher.launch_reduction(
                    kernels.MOMENTS, residual_tensors, residual_norm_weight, residual_norm_bias
                )
            launcher.launch_pass(kernels.POOL, tensors, None, residual, residual_coefficients)
        ctx.launcher = launcher
        ctx.save_for_backward(source, stem_weight, coefficients, argmax_indices, residual, residual_coefficients)
        statistics_batches = statistics_batch, residual_statistics_batch
        ctx.mark_non_differentiable(*(batch for batch in statistics_batches if batch is not None))
        ctx.set_materialize_grads(False)
        return pooled, *statistics_batches

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        require_first_order()
        launcher = ctx.launcher
        source, stem_weight, coefficients, argmax_indices, residual, residual_coefficients = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_residual = None if residual is None else torch.empty_like(residual)
        grad_residual_weight = grad_residual_bias = None
        if residual_coefficients is not None:  # both addends receive the same gradient, so they share the passes
            tensors = residual, None, residual_coefficients, grad_output, argmax_indices
            grad_residual_bias, grad_residual_weight = launcher.launch_reduction(kernels.AFFINE_GRADIENTS, tensors)
            launcher.launch_pass(kernels.UNPOOL, tensors, grad_residual)

        tensors = source, stem_weight, coefficients, grad_output, argmax_indices
        grad_norm_bias, grad_norm_weight = launcher.launch_reduction(kernels.AFFINE_GRADIENTS, tensors)
        grad_source = grad_stem_weight = None
        if launcher.stem_channels:
            program_count = launcher.episode_count * launcher.programs_per_episode
            partial_gradients = stem_weight.new_empty(program_count, *stem_weight.shape)
            launcher.launch_pass(kernels.UNPOOL, tensors, partial_gradients)
            grad_stem_weight = partial_gradients.sum(0)
        else:
            grad_source = torch.empty_like(source)
            grad_identity = grad_residual if residual_coefficients is None else None
            launcher.launch_pass(kernels.UNPOOL, tensors, grad_source, grad_identity)
        # The convolution's bias cancels against the mean.
        grad_conv_bias = torch.zeros_like(grad_norm_bias) if ctx.needs_input_grad[3] else None
        gradients = grad_source, grad_stem_weight, grad_conv_bias, grad_norm_weight, grad_norm_bias
        return None, *gradients, grad_residual, grad_residual_weight, grad_residual_bias
