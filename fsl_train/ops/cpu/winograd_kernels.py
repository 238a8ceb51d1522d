"""Numba kernels for Winograd's convolution. Each thread runs every stage on a block of tiles while it is in cache.

Feature maps are contiguous fp32 arrays [n, height, width, channels], and channels is a multiple of VECTOR_WIDTH. A
block is [36, tiles, channels], and `grid` is the row and column count of one image's tiles. Strides are in bytes.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from episodes.numba_runtime import compile_kernel
from fsl_train.ops.cpu.constants import FLOAT_BYTES, GEMM_ROWS, VECTOR_WIDTH
from fsl_train.ops.cpu.simd import gemm_microkernel, get_address, make_transform

INTERPOLATION_POINTS = (0, 1, -1, 2, -2)  # and infinity

# Scratch rows 0 to 35 hold a tile between the transforms along its two axes.
ZERO_ROW = 36  # read for an out-of-bounds pixel
DISCARD_ROW = 37  # written for an out-of-bounds pixel
SCRATCH_ROWS = 38


def build_evaluation_matrix(term_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial of `term_count` coefficients at the six interpolation points.

    The value at infinity is the leading coefficient.
    """
    return np.vstack([np.vander(INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


# These make the input transform integral, and so exact in fp32. The weight transform divides by them.
TRANSFORM_SCALES = np.array([4, -6, -6, 24, 24, 1])[:, None]
_transform_inputs = make_transform(np.rint(TRANSFORM_SCALES * np.linalg.inv(build_evaluation_matrix(6)).T))
_transform_outputs = make_transform(build_evaluation_matrix(4).T)
_transform_gradients = make_transform(build_evaluation_matrix(4))


@njit
def _compute_addresses(start: int, stride: int, low: int = 0, high: int = 6, fallback: int = 0) -> Any:
    """Return six addresses from `start` at `stride`. Those with an index outside [`low`, `high`) are `fallback`."""

    def compute_address(index: int) -> int:
        return start + index * stride if low <= index < high else fallback

    return (
        compute_address(0),
        compute_address(1),
        compute_address(2),
        compute_address(3),
        compute_address(4),
        compute_address(5),
    )


@njit
def _locate_tile(maps: Any, tile_index: int, grid: Any, padding: int) -> Any:
    """Return the address, row and column in `maps` of the top left pixel of `tile_index`, which may be padding."""
    image = tile_index // (grid[0] * grid[1])
    row = tile_index // grid[1] % grid[0]
    column = tile_index % grid[1]
    top = 4 * row - padding
    left = 4 * column - padding
    return get_address(maps) + image * maps.strides[0] + top * maps.strides[1] + left * maps.strides[2], top, left


@njit
def _load_tiles(
    maps: Any, first_tile: int, tile_count: int, grid: Any, padding: int, tile_size: int, block: Any, scratch: Any
) -> None:
    """Transform `tile_count` tiles of `maps` into `block`. `tile_size` is 6 for inputs and 4 for output gradients."""
    _, height, width, channels = maps.shape
    scratch_address = get_address(scratch)
    zero_address = get_address(scratch[ZERO_ROW])
    scratch_stride = scratch.strides[0]
    point_stride = block.strides[0]
    for tile in range(tile_count):
        origin, top, left = _locate_tile(maps, first_tile + tile, grid, padding)
        for x in range(tile_size):
            bottom = height - top if 0 <= left + x < width else 0
            sources = _compute_addresses(origin + x * maps.strides[2], maps.strides[1], -top, bottom, zero_address)
            targets = _compute_addresses(scratch_address + x * scratch_stride, 6 * scratch_stride)
            if tile_size == 6:
                _transform_inputs(sources, targets, channels)
            else:
                _transform_gradients(sources, targets, channels)
        for y in range(6):
            sources = _compute_addresses(scratch_address + 6 * y * scratch_stride, scratch_stride)
            targets = _compute_addresses(
                get_address(block) + 6 * y * point_stride + tile * block.strides[1], point_stride
            )
            if tile_size == 6:
                _transform_inputs(sources, targets, channels)
            else:
                _transform_gradients(sources, targets, channels)


@njit
def _store_tiles(block: Any, first_tile: int, tile_count: int, grid: Any, maps: Any, scratch: Any) -> None:
    """Interpolate `tile_count` tiles of `block` into the output `maps`."""
    _, height, width, channels = maps.shape
    scratch_address = get_address(scratch)
    discard_address = get_address(scratch[DISCARD_ROW])
    scratch_stride = scratch.strides[0]
    point_stride = block.strides[0]
    for tile in range(tile_count):
        origin, top, left = _locate_tile(maps, first_tile + tile, grid, 0)
        for x in range(6):
            sources = _compute_addresses(
                get_address(block) + x * point_stride + tile * block.strides[1], 6 * point_stride
            )
            targets = _compute_addresses(scratch_address + x * scratch_stride, 6 * scratch_stride)
            _transform_outputs(sources, targets, channels)
        for y in range(min(4, height - top)):
            sources = _compute_addresses(scratch_address + 6 * y * scratch_stride, scratch_stride)
            row_address = origin + y * maps.strides[1]
            targets = _compute_addresses(row_address, maps.strides[2], 0, width - left, discard_address)
            _transform_outputs(sources, targets, channels)


@compile_kernel
def convolve_maps(
    maps: Any, weights: Any, padding: Any, output: Any, input_blocks: Any, output_blocks: Any, scratch: Any
) -> None:
    """Fill `output` with the convolution of `maps` and the transformed `weights`.

    `weights` is [36, out_channels / VECTOR_WIDTH, in_channels, VECTOR_WIDTH].
    `input_blocks`, `output_blocks` and `scratch` are the workspace, with one entry per thread.
    """
    rows = (output.shape[1] + 3) // 4
    columns = (output.shape[2] + 3) // 4
    total_tiles = len(maps) * rows * columns
    thread_count = len(input_blocks)
    block_size = input_blocks.shape[2] - 1
    for thread in prange(thread_count):
        input_block = input_blocks[thread]
        output_block = output_blocks[thread]
        start = total_tiles * np.int64(thread) // thread_count
        end = total_tiles * (np.int64(thread) + 1) // thread_count
        for first_tile in range(start, end, block_size):
            tile_count = min(block_size, end - first_tile)
            _load_tiles(maps, first_tile, tile_count, (rows, columns), padding, 6, input_block, scratch[thread])
            _multiply_by_weights(input_block, weights, tile_count, output_block)
            _store_tiles(output_block, first_tile, tile_count, (rows, columns), output, scratch[thread])


@njit
def _multiply_by_weights(input_block: Any, weights: Any, tile_count: int, output_block: Any) -> None:
    for point in range(36):
        for group in range(weights.shape[1]):
            b_address = get_address(weights) + point * weights.strides[0] + group * weights.strides[1]
            b = b_address, VECTOR_WIDTH * FLOAT_BYTES
            for tile in range(0, tile_count, GEMM_ROWS):
                a_address = get_address(input_block) + point * input_block.strides[0] + tile * input_block.strides[1]
                a = a_address, input_block.strides[1], FLOAT_BYTES
                start = get_address(output_block) + point * output_block.strides[0] + tile * output_block.strides[1]
                output = start + group * VECTOR_WIDTH * FLOAT_BYTES, output_block.strides[1]
                gemm_microkernel(a, b, output, weights.shape[2], False)


@compile_kernel
def compute_weight_gradient(
    maps: Any, grad_output: Any, padding: Any, sums: Any, input_blocks: Any, output_blocks: Any, scratch: Any
) -> None:
    """Fill `sums` with each thread's partial gradient of the transformed weights, from `maps` and `grad_output`.

    `sums` is [threads, 36, out_channels / VECTOR_WIDTH, in_channels rounded up to GEMM_ROWS, VECTOR_WIDTH].
    """
    rows = (grad_output.shape[1] + 3) // 4
    columns = (grad_output.shape[2] + 3) // 4
    total_tiles = len(maps) * rows * columns
    thread_count = len(input_blocks)
    block_size = input_blocks.shape[2] - 1
    for thread in prange(thread_count):
        input_block = input_blocks[thread]
        gradient_block = output_blocks[thread]
        start = total_tiles * np.int64(thread) // thread_count
        end = total_tiles * (np.int64(thread) + 1) // thread_count
        for first_tile in range(start, max(end, start + 1), block_size):  # a thread with no tiles still writes zeros
            tile_count = min(block_size, end - first_tile)
            _load_tiles(maps, first_tile, tile_count, (rows, columns), padding, 6, input_block, scratch[thread])
            _load_tiles(grad_output, first_tile, tile_count, (rows, columns), 0, 4, gradient_block, scratch[thread])
            _sum_outer_products(input_block, gradient_block, tile_count, sums[thread], first_tile > start)


@njit
def _sum_outer_products(input_block: Any, gradient_block: Any, tile_count: int, sums: Any, accumulate: bool) -> None:
    for point in range(36):
        for group in range(sums.shape[1]):
            b_address = get_address(gradient_block) + point * gradient_block.strides[0]
            b = b_address + group * VECTOR_WIDTH * FLOAT_BYTES, gradient_block.strides[1]
            for channel in range(0, sums.shape[2], GEMM_ROWS):
                a_address = get_address(input_block) + point * input_block.strides[0] + channel * FLOAT_BYTES
                a = a_address, FLOAT_BYTES, input_block.strides[1]
                start = get_address(sums) + point * sums.strides[0] + group * sums.strides[1]
                output = start + channel * VECTOR_WIDTH * FLOAT_BYTES, VECTOR_WIDTH * FLOAT_BYTES
                gemm_microkernel(a, b, output, tile_count, accumulate)
