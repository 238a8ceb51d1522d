"""Selects and runs the implementation of a convolution, and of a convolution block.

The kernel modules are imported inside functions, because Numba and Triton are slow to import.
"""

import math
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from episodes.cuda_runtime import is_triton_available
from fsl_train.ops.batch_norm import find_batch_norms, fold_running_statistics
from fsl_train.ops.cpu.constants import VECTOR_WIDTH
from fsl_train.ops.reference_mode import is_reference_mode
from fsl_train.ops.shortcut import Shortcut

MIN_FUSED_ELEMENTS = 2**16  # so that inference on a small input does not load Numba
MIN_WINOGRAD_MULTIPLICATIONS = 2**27  # so that a small convolution does not load Numba
MIN_WINOGRAD_TILES_PER_THREAD = 32  # amortises reading the transformed weights, which are four times as large
# Winograd's multiplications over a direct convolution's. A small feature map leaves much of its 4x4 tiles empty.
MAX_WINOGRAD_COST_RATIO = 0.6


class BlockImplementation(Enum):
    """An implementation of convolution, batch norm, activation and max pool."""

    REFERENCE = auto()  # one torch operation per layer, with batch statistics
    FOLDED = auto()  # torch operations, with the running statistics folded into the convolution
    CPU_STEM = auto()  # one Numba kernel for all layers, on an input of at most three channels
    CPU_BN_POOL = auto()  # `conv2d`, then Numba kernels for the other layers
    TRITON = auto()  # GPU kernels that process all episodes in one pass


def select_block_implementation(
    x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, pool: bool, episode_count: int | None = None
) -> BlockImplementation:
    """Return the implementation that `conv_bn_act_pool` runs for the same `x`, layers, `pool` and `episode_count`."""
    if episode_count is not None and can_fuse_episodes(x, norm):
        return BlockImplementation.TRITON
    if not is_reference_mode() and pool and x.is_cpu and (norm.training or _is_large_inference(x)):
        return BlockImplementation.CPU_STEM if _supports_stem(x, conv) else BlockImplementation.CPU_BN_POOL
    return BlockImplementation.REFERENCE if norm.training else BlockImplementation.FOLDED


def conv_bn_act_pool(
    x: Tensor,
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    pool: bool,
    negative_slope: float | None = 0.0,
    episode_count: int | None = None,
) -> Tensor:
    """Apply the 3x3, stride-1 `conv`, then `norm`, a leaky ReLU and, if `pool`, a 2x2 max pool to `x` [n, C, H, W].

    A `negative_slope` of None omits the activation. With `episode_count`, `x` is that many episodes of equal size,
    and in training mode each is normalised with its own batch statistics.
    """
    implementation = select_block_implementation(x, conv, norm, pool, episode_count)
    kernel_slope = _get_kernel_slope(negative_slope)
    padding = int(conv.padding[0])

    if implementation is BlockImplementation.TRITON:
        assert episode_count is not None
        return run_fused_block(x, conv, norm, pool, negative_slope, episode_count)
    if norm.training and episode_count is not None:  # the other implementations process one episode per call
        episodes = x.chunk(episode_count)
        return torch.cat([conv_bn_act_pool(episode, conv, norm, pool, negative_slope) for episode in episodes])
    if implementation is BlockImplementation.CPU_STEM:
        from fsl_train.ops.cpu.stem import run_stem_block

        return run_stem_block(x, conv, norm, kernel_slope)
    if implementation is BlockImplementation.CPU_BN_POOL:
        from fsl_train.ops.cpu.bn_pool import normalize_and_pool

        return normalize_and_pool(conv2d(x, conv.weight, padding=padding), conv.bias, norm, kernel_slope)

    if implementation is BlockImplementation.FOLDED:
        scale, shift = fold_running_statistics(norm, conv.bias)
        x = conv2d(x, conv.weight * scale[:, None, None, None], shift, padding)
    else:
        x = norm(conv(x))
    if pool:  # max pool commutes with the activation, so pooling first saves three quarters of the activation's work
        x = F.max_pool2d(x, 2)
    return _apply_activation(x, negative_slope)


def can_fuse_episodes(x: Tensor, module: nn.Module) -> bool:
    """Return whether `run_fused_block` can apply the batch norms of `module` on the device of `x`."""
    if is_reference_mode() or not all(norm.training for norm in find_batch_norms(module)):
        return False
    return is_triton_available(x.device)


def run_fused_block(
    x: Tensor,
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    pool: bool,
    negative_slope: float | None,
    episode_count: int,
    shortcut: Shortcut | None = None,
) -> Tensor:
    """Run `conv_bn_act_pool` with the GPU kernels, which requires `can_fuse_episodes`.

    `conv` may have any kernel size and stride. The output of `shortcut` is added to that of `norm`.
    """
    from fsl_train.ops.cuda.conv_block import run_triton_block

    return run_triton_block(x, conv, norm, pool, _get_kernel_slope(negative_slope), episode_count, shortcut=shortcut)


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1) -> Tensor:
    """Convolve `x` with `weight` at stride 1 and `padding`, and add `bias`. Use Winograd's algorithm if faster."""
    if not (_supports_winograd(x, weight, padding) and _is_winograd_faster(x, weight, padding)):
        return F.conv2d(x, weight, bias, padding=padding)
    from fsl_train.ops.cpu.winograd import WinogradConv2d

    output = WinogradConv2d.apply(x, weight, padding)
    return output if bias is None else output.add_(bias[:, None, None])


def _get_kernel_slope(negative_slope: float | None) -> float:
    return 1.0 if negative_slope is None else negative_slope  # a slope of 1 is the identity


def _apply_activation(x: Tensor, negative_slope: float | None) -> Tensor:
    if negative_slope is None:
        return x
    return F.leaky_relu(x, negative_slope) if negative_slope else x.relu()


def _is_large_inference(x: Tensor) -> bool:
    # Gradients must be disabled: the kernels have no second derivative, which `hessian` takes in evaluation mode.
    return not torch.is_grad_enabled() and x.numel() >= MIN_FUSED_ELEMENTS


def _supports_stem(x: Tensor, conv: nn.Conv2d) -> bool:
    return (
        x.shape[1] == conv.in_channels <= 3
        and conv.out_channels % VECTOR_WIDTH == 0
        and min(x.shape[2:]) >= 4 - 2 * int(conv.padding[0])  # at least one pooling window
        and x.dtype == torch.float32
        and not x.requires_grad
    )


def _supports_winograd(x: Tensor, weight: Tensor, padding: int) -> bool:
    if is_reference_mode() or torch.is_autocast_enabled("cpu"):  # bf16 is too imprecise for the interpolation
        return False
    return (
        all(tensor.is_cpu and tensor.dtype == torch.float32 and tensor.dim() == 4 for tensor in (x, weight))
        and weight.shape[1:] == (x.shape[1], 3, 3)
        and all(channels % VECTOR_WIDTH == 0 for channels in weight.shape[:2])
        and padding in (0, 1)
    )


def _is_winograd_faster(x: Tensor, weight: Tensor, padding: int) -> bool:
    output_sizes = [max(0, size + 2 * padding - 2) for size in x.shape[2:]]
    pixel_count = len(x) * math.prod(output_sizes)
    tile_count = len(x) * math.prod(math.ceil(size / 4) for size in output_sizes)
    return (
        pixel_count * weight.numel() >= MIN_WINOGRAD_MULTIPLICATIONS
        and tile_count >= MIN_WINOGRAD_TILES_PER_THREAD * torch.get_num_threads()
        and 36 * tile_count <= MAX_WINOGRAD_COST_RATIO * 9 * pixel_count
    )
