"""Numba kernels that fuse batch norm, 2x2 max pool and ReLU, which PyTorch runs as many passes over a feature map.

Feature maps are contiguous [n, height, width, channels] arrays, and bf16 values are converted to fp32 on load. Sums are
accumulated per image, so that no result depends on the thread count. An argmax index identifies a corner of a pooling
window: bit 0 is its column and bit 1 is its row.
"""

from typing import Any

import numba
import numpy as np
from numba import njit, prange
from numba.extending import overload

from episodes.numba_runtime import compile_kernel

INACTIVE_FLAG = 4  # added to an argmax index where the ReLU's input was not positive
NO_CORNER = 4  # equals no corner index, which is 0 to 3


def _decode_float(value: Any) -> Any:
    """Return the array element `value` as a float. Only the Numba overload is implemented."""


def encode_float(value: Any, array: Any) -> Any:
    """Return the float `value` in the storage type of `array`. Only the Numba overload is implemented."""


@overload(_decode_float)
def _overload_decode_float(value: Any) -> Any:
    def decode_bf16(value: Any) -> Any:
        return np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)

    def return_value(value: Any) -> Any:
        return value

    return decode_bf16 if value == numba.uint16 else return_value


@overload(encode_float)
def _overload_encode_float(value: Any, array: Any) -> Any:
    def encode_bf16(value: Any, array: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        is_odd = bits >> np.uint32(16) & np.uint32(1)  # round to nearest, with ties to even
        return np.uint16(np.uint32(bits + np.uint32(0x7FFF) + is_odd) >> np.uint32(16))

    def return_value(value: Any, array: Any) -> Any:
        return value

    return encode_bf16 if array.dtype == numba.uint16 else return_value


@compile_kernel
def accumulate_moments(maps: Any, sums: Any) -> None:
    """Add the values of `maps[n]` to `sums[n, 0]`, and their squares to `sums[n, 1]`."""
    for n in prange(maps.shape[0]):
        for y in range(maps.shape[1]):
            for x in range(maps.shape[2]):
                for c in range(maps.shape[3]):
                    value = _decode_float(maps[n, y, x, c])
                    sums[n, 0, c] += value
                    sums[n, 1, c] += value * value


@njit(inline="always")
def pool_window(
    top_left: Any, top_right: Any, bottom_left: Any, bottom_right: Any, shift: Any, negative_slope: Any
) -> Any:
    """Return leaky_relu(max of the four corners + `shift`, `negative_slope`) and the argmax. The first wins a tie."""
    top = top_right if top_right > top_left else top_left
    bottom = bottom_right if bottom_right > bottom_left else bottom_left
    corner = 2 + (bottom_right > bottom_left) if bottom > top else 0 + (top_right > top_left)
    value = (bottom if bottom > top else top) + shift
    activation = value if value > 0 else value * negative_slope
    return activation, corner + INACTIVE_FLAG * (value <= 0)


@compile_kernel
def scale_and_pool(maps: Any, scale: Any, shift: Any, negative_slopes: Any, pooled: Any, argmax_indices: Any) -> None:
    """Set `pooled` to leaky_relu(max_pool(`maps` * `scale`) + `shift`, `negative_slopes`); fill `argmax_indices`."""
    for n in prange(pooled.shape[0]):
        for y in range(pooled.shape[1]):
            for x in range(pooled.shape[2]):
                for c in range(pooled.shape[3]):
                    top_left = _decode_float(maps[n, 2 * y, 2 * x, c]) * scale[c]
                    top_right = _decode_float(maps[n, 2 * y, 2 * x + 1, c]) * scale[c]
                    bottom_left = _decode_float(maps[n, 2 * y + 1, 2 * x, c]) * scale[c]
                    bottom_right = _decode_float(maps[n, 2 * y + 1, 2 * x + 1, c]) * scale[c]
                    value, argmax = pool_window(
                        top_left, top_right, bottom_left, bottom_right, shift[c], negative_slopes[c]
                    )
                    pooled[n, y, x, c] = encode_float(value, pooled)
                    argmax_indices[n, y, x, c] = argmax


@njit(inline="always")
def backpropagate_relu(grad_output: Any, argmax: Any, negative_slope: Any) -> Any:
    """Return `grad_output` as a float, times `negative_slope` if `argmax` includes INACTIVE_FLAG."""
    return _decode_float(grad_output) * negative_slope if argmax >= INACTIVE_FLAG else _decode_float(grad_output)


@compile_kernel
def accumulate_affine_gradients(
    grad_output: Any, argmax_indices: Any, negative_slopes: Any, maps: Any, sums: Any
) -> None:
    """Add the gradient of `scale_and_pool`'s shift to `sums[n, 0]`, and that of its scale to `sums[n, 1]`."""
    for n in prange(grad_output.shape[0]):
        for y in range(grad_output.shape[1]):
            for x in range(grad_output.shape[2]):
                for c in range(grad_output.shape[3]):
                    argmax = argmax_indices[n, y, x, c]
                    gradient = backpropagate_relu(grad_output[n, y, x, c], argmax, negative_slopes[c])
                    sums[n, 0, c] += gradient
                    top_left = maps[n, 2 * y, 2 * x, c]
                    top_right = maps[n, 2 * y, 2 * x + 1, c]
                    bottom_left = maps[n, 2 * y + 1, 2 * x, c]
                    bottom_right = maps[n, 2 * y + 1, 2 * x + 1, c]
                    top = top_right if argmax & 1 else top_left
                    bottom = bottom_right if argmax & 1 else bottom_left
                    sums[n, 1, c] += gradient * _decode_float(bottom if argmax & 2 else top)


@compile_kernel
def compute_input_gradient(
    grad_output: Any,
    argmax_indices: Any,
    negative_slopes: Any,
    maps: Any,
    scale: Any,
    slope: Any,
    offset: Any,
    grad_maps: Any,
) -> None:
    """Set `grad_maps` to `maps` * `slope` + `offset`, plus the ReLU's input gradient times `scale` at each argmax."""
    pooled_height, pooled_width = grad_output.shape[1:3]
    for n in prange(grad_maps.shape[0]):
        for y in range(grad_maps.shape[1]):
            for x in range(grad_maps.shape[2]):
                # With an odd height or width, the last row or column is in no window.
                is_pooled = y < 2 * pooled_height and x < 2 * pooled_width
                corner = np.uint8(2 * (y % 2) + x % 2 if is_pooled else NO_CORNER)
                row = np.uint64(min(y // 2, pooled_height - 1))
                column = np.uint64(min(x // 2, pooled_width - 1))
                for c in range(grad_maps.shape[3]):
                    argmax = argmax_indices[n, row, column, c]
                    value = backpropagate_relu(grad_output[n, row, column, c], argmax, negative_slopes[c]) * scale[c]
                    value = value if np.uint8(argmax & 3) == corner else np.float32(0)
                    value += _decode_float(maps[n, y, x, c]) * slope[c] + offset[c]
                    grad_maps[n, y, x, c] = encode_float(value, grad_maps)
