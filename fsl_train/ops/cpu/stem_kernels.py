"""Numba kernels for a network's first block, on fp32 images [n, height, width, in_channels].

A strip is a buffer of three image rows in column-major order, so the 3x3 patch of each output is contiguous, ordered by
column, row and channel. Sums are accumulated per image, so that no result depends on the thread count. Strides and
offsets are in bytes.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from episodes.numba_runtime import compile_kernel
from fsl_train.ops.cpu.bn_pool_kernels import backpropagate_relu, encode_float, pool_window
from fsl_train.ops.cpu.constants import FLOAT_BYTES, GEMM_ROWS, PADDED_PATCH_SIZE, VECTOR_WIDTH
from fsl_train.ops.cpu.simd import gemm_microkernel, get_address, sum_weighted_patches


@njit
def _allocate_strips(images: Any) -> Any:
    """Return two zeroed strips for `images`, with space for the padding and for reads past the last patch."""
    strip_length = 3 * images.shape[3] * (images.shape[2] + 2 + GEMM_ROWS) + PADDED_PATCH_SIZE
    return np.zeros((2, strip_length), np.float32)


@njit
def _load_strip(images: Any, n: int, y: int, padding: int, strips: Any, strip_index: int) -> None:
    """Fill `strips[strip_index]` with the rows of `images[n]` that the convolution's output row `y` reads."""
    _, height, width, in_channels = images.shape
    for kernel_row in range(3):
        image_row = y + kernel_row - padding
        in_bounds = 0 <= image_row < height
        clamped_row = np.uint64(min(max(image_row, 0), height - 1))
        for channel in range(in_channels):
            start = (3 * padding + kernel_row) * in_channels + channel
            for x in range(width):
                value = images[n, clamped_row, x, channel] if in_bounds else 0
                strips[strip_index, np.uint64(start + 3 * in_channels * x)] = value


@njit
def _load_window_strips(images: Any, n: int, y: int, padding: int, strips: Any) -> None:
    """Fill both `strips` with the rows of `images[n]` that the pooled row `y` reads."""
    for window_row in range(2):
        _load_strip(images, n, 2 * y + window_row, padding, strips, window_row)


@compile_kernel
def accumulate_patch_products(images: Any, padding: Any, sums: Any) -> None:
    """Add the outer product of each patch of `images[n]` with itself to `sums[n]`, on and above the diagonal."""
    patch_size = 9 * images.shape[3]
    patch_stride = 3 * images.shape[3] * FLOAT_BYTES
    output_height = images.shape[1] + 2 * padding - 2
    output_width = images.shape[2] + 2 * padding - 2
    for n in prange(len(images)):
        strips = _allocate_strips(images)
        row_sums = np.zeros((PADDED_PATCH_SIZE, PADDED_PATCH_SIZE), np.float32)
        for y in range(output_height):
            _load_strip(images, np.int64(n), y, padding, strips, 0)
            for left in range(0, patch_size, VECTOR_WIDTH):
                for top in range(0, min(patch_size, left + VECTOR_WIDTH), GEMM_ROWS):
                    a = get_address(strips) + top * FLOAT_BYTES, FLOAT_BYTES, patch_stride
                    b = get_address(strips) + left * FLOAT_BYTES, patch_stride
                    output_address = get_address(row_sums) + (top * PADDED_PATCH_SIZE + left) * FLOAT_BYTES
                    gemm_microkernel(a, b, (output_address, PADDED_PATCH_SIZE * FLOAT_BYTES), output_width, False)
            for i in range(patch_size):
                for j in range(PADDED_PATCH_SIZE):
                    sums[n, i, j] += row_sums[i, j]


@compile_kernel
def convolve_and_pool(
    images: Any, padding: Any, weights: Any, shift: Any, negative_slopes: Any, pooled: Any, argmax_indices: Any
) -> None:
    """Convolve `images` with `weights` [patch size, channels], and pool into `pooled` and `argmax_indices`."""
    _, pooled_height, pooled_width, channels = pooled.shape
    patch_stride = 3 * images.shape[3] * FLOAT_BYTES
    pixel_stride = channels * FLOAT_BYTES
    for n in prange(len(images)):
        strips = _allocate_strips(images)
        tile = np.empty((2, GEMM_ROWS, channels), np.float32)  # the convolution's output for GEMM_ROWS / 2 windows
        for y in range(pooled_height):
            _load_window_strips(images, np.int64(n), y, padding, strips)
            for first_window in range(0, pooled_width, GEMM_ROWS // 2):
                for window_row in range(2):
                    strip_address = get_address(strips) + window_row * strips.strides[0]
                    a = strip_address + 2 * first_window * patch_stride, patch_stride, FLOAT_BYTES
                    for channel_offset in range(0, pixel_stride, VECTOR_WIDTH * FLOAT_BYTES):
                        b = get_address(weights) + channel_offset, pixel_stride
                        output = get_address(tile) + window_row * tile.strides[0] + channel_offset, pixel_stride
                        gemm_microkernel(a, b, output, len(weights), False)
                for window in range(min(GEMM_ROWS // 2, pooled_width - first_window)):
                    x = np.uint64(first_window + window)
                    for c in range(channels):
                        top_left = tile[0, 2 * window, c]
                        top_right = tile[0, 2 * window + 1, c]
                        bottom_left = tile[1, 2 * window, c]
                        bottom_right = tile[1, 2 * window + 1, c]
                        value, argmax = pool_window(
                            top_left, top_right, bottom_left, bottom_right, shift[c], negative_slopes[c]
                        )
                        pooled[n, y, x, c] = encode_float(value, pooled)
                        argmax_indices[n, y, x, c] = argmax


@compile_kernel
def accumulate_gradients(
    images: Any,
    padding: Any,
    grad_output: Any,
    argmax_indices: Any,
    negative_slopes: Any,
    grad_weights: Any,
    grad_shift: Any,
) -> None:
    """Add each image's gradients to `grad_weights` [n, channels, PADDED_PATCH_SIZE] and `grad_shift` [n, channels].

    Of each pooling window, only the patch that `argmax_indices` selects contributes.
    """
    _, pooled_height, pooled_width, channels = grad_output.shape
    patch_stride = 3 * images.shape[3] * FLOAT_BYTES
    pixel_stride = channels * FLOAT_BYTES
    for n in prange(len(images)):
        strips = _allocate_strips(images)
        row_sums = np.empty((channels, PADDED_PATCH_SIZE), np.float32)
        gradients = np.empty((pooled_width, channels), np.float32)
        patch_offsets = np.empty((pooled_width, channels), np.int32)
        for y in range(pooled_height):
            _load_window_strips(images, np.int64(n), y, padding, strips)
            for x in range(pooled_width):
                left_offset = np.int32(2 * x * patch_stride)
                right_offset = np.int32((2 * x + 1) * patch_stride)
                bottom_offset = np.int32(strips.strides[0])
                for c in range(channels):
                    argmax = argmax_indices[n, y, x, c]
                    gradient = backpropagate_relu(grad_output[n, y, x, c], argmax, negative_slopes[c])
                    gradients[x, c] = gradient
                    column_offset = right_offset if argmax & 1 else left_offset
                    row_offset = bottom_offset if argmax & 2 else np.int32(0)
                    patch_offsets[x, c] = column_offset + row_offset
                    grad_shift[n, c] += gradient
            for c in range(channels):
                offsets = get_address(patch_offsets) + c * FLOAT_BYTES
                weights = get_address(gradients) + c * FLOAT_BYTES
                output = get_address(row_sums) + c * PADDED_PATCH_SIZE * FLOAT_BYTES
                sum_weighted_patches(get_address(strips), offsets, weights, pixel_stride, pooled_width, output)
            for c in range(channels):
                for index in range(PADDED_PATCH_SIZE):
                    grad_weights[n, c, index] += row_sums[c, index]
