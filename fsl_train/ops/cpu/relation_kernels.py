"""Numba kernels for the relation module's work on each pair: sum, pool, ReLU, convolution, pool and ReLU.

The second convolution is one Winograd tile of 6x6 outputs, which takes a fifth of the direct form's multiplications.
Arrays are contiguous fp32, and channel counts are multiples of VECTOR_WIDTH. A block is [pairs, 64 points, channels].
"""

from typing import Any

import numpy as np
from numba import njit, prange

from episodes.numba_runtime import compile_kernel
from fsl_train.ops.cpu.constants import FLOAT_BYTES, GEMM_ROWS, VECTOR_WIDTH
from fsl_train.ops.cpu.simd import gemm_microkernel, get_address, make_transform
from fsl_train.ops.cpu.vectors import broadcast_scalar, load_vector, select_maximum, store_vector

INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity
TILE_SIZE = 8
OUTPUT_SIZE = TILE_SIZE - 2
POOLED_SIZE = OUTPUT_SIZE // 2
TERM_SIZE = 2 * TILE_SIZE
POINT_COUNT = TILE_SIZE**2


def build_evaluation_matrix(term_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial of `term_count` coefficients at the eight interpolation points."""
    return np.vstack([np.vander(INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


# These make the input transform integral, and so exact in fp32. The weight transform divides by them.
TRANSFORM_SCALES = np.array([4, -18, -18, 360, 360, 45 / 8, 45 / 8, 4])[:, None]
_transform_inputs = make_transform(np.rint(TRANSFORM_SCALES * np.linalg.inv(build_evaluation_matrix(TILE_SIZE)).T))
_transform_outputs = make_transform(build_evaluation_matrix(OUTPUT_SIZE).T)


@njit
def _compute_addresses(start: int, stride: int) -> Any:
    """Return TILE_SIZE addresses from `start` at `stride`."""
    return (
        start,
        start + stride,
        start + 2 * stride,
        start + 3 * stride,
        start + 4 * stride,
        start + 5 * stride,
        start + 6 * stride,
        start + 7 * stride,
    )


@njit
def _load_tile(class_term: Any, query_term: Any, tile: Any, block_address: int) -> None:
    """Pool and rectify `class_term` + `query_term` into `tile`, and write its transform to `block_address`."""
    channels = class_term.shape[2]
    term_row = TERM_SIZE * channels
    stride = channels * FLOAT_BYTES
    zero = broadcast_scalar(np.float32(0), VECTOR_WIDTH)
    for y in range(TILE_SIZE):
        for x in range(TILE_SIZE):
            for channel in range(0, channels, VECTOR_WIDTH):
                top = 2 * (y * term_row + x * channels) + channel
                maximum = zero
                for offset in (top, top + channels, top + term_row, top + term_row + channels):
                    values = load_vector(class_term, offset, VECTOR_WIDTH)
                    maximum = select_maximum(maximum, values + load_vector(query_term, offset, VECTOR_WIDTH))
                store_vector(tile, (y * TILE_SIZE + x) * channels + channel, maximum)
        row = _compute_addresses(get_address(tile) + y * TILE_SIZE * stride, stride)
        _transform_inputs(row, row, channels)
    sources = _compute_addresses(get_address(tile), TILE_SIZE * stride)
    _transform_inputs(sources, _compute_addresses(block_address, TILE_SIZE * stride), TILE_SIZE * channels)


@njit
def _store_tile(block_address: int, bias: Any, tile: Any, output: Any) -> None:
    """Interpolate the points at `block_address` into `tile`, then pool, add `bias` and rectify into `output`."""
    channels = len(bias)
    tile_row = TILE_SIZE * channels
    stride = channels * FLOAT_BYTES
    zero = broadcast_scalar(np.float32(0), VECTOR_WIDTH)
    targets = _compute_addresses(get_address(tile), TILE_SIZE * stride)
    _transform_outputs(_compute_addresses(block_address, TILE_SIZE * stride), targets, tile_row)
    for y in range(OUTPUT_SIZE):
        row = _compute_addresses(get_address(tile) + y * TILE_SIZE * stride, stride)
        _transform_outputs(row, row, channels)
    for y in range(POOLED_SIZE):
        for x in range(POOLED_SIZE):
            for channel in range(0, channels, VECTOR_WIDTH):
                top = 2 * (y * tile_row + x * channels) + channel
                maximum = load_vector(tile, top, VECTOR_WIDTH)
                for offset in (top + channels, top + tile_row, top + tile_row + channels):
                    maximum = select_maximum(maximum, load_vector(tile, offset, VECTOR_WIDTH))
                values = select_maximum(zero, maximum + load_vector(bias, channel, VECTOR_WIDTH))
                store_vector(output, (y * POOLED_SIZE + x) * channels + channel, values)


@njit
def _multiply_by_weights(block: Any, weights: Any, pair_count: int) -> None:
    """Multiply each point of `pair_count` pairs in `block` by its `weights`, and store it one point earlier."""
    channels = weights.shape[2]
    stride = channels * FLOAT_BYTES
    for point in range(POINT_COUNT):
        for group in range(weights.shape[1]):
            b_address = get_address(weights) + point * weights.strides[0] + group * weights.strides[1]
            b = b_address, VECTOR_WIDTH * FLOAT_BYTES
            for pair in range(0, pair_count, GEMM_ROWS):
                start = get_address(block) + pair * block.strides[0] + point * stride
                output = start + group * VECTOR_WIDTH * FLOAT_BYTES, block.strides[0]
                gemm_microkernel((start + stride, block.strides[0], FLOAT_BYTES), b, output, channels, False)


@compile_kernel
def convolve_pairs(
    class_terms: Any, query_terms: Any, weights: Any, bias: Any, output: Any, blocks: Any, tiles: Any
) -> None:
    """Fill `output` [n, classes, 3, 3, C] for `class_terms` [classes, 16, 16, C] and `query_terms` [n, 16, 16, C].

    The transformed `weights` are [64, C / VECTOR_WIDTH, C, VECTOR_WIDTH].
    `blocks` [threads, a multiple of GEMM_ROWS, 1 + 64, C] and `tiles` [threads, 64, C] are the workspace.
    """
    class_count = len(class_terms)
    total_pairs = len(query_terms) * class_count
    thread_count = len(blocks)
    for thread in prange(thread_count):
        block = blocks[thread]
        tile = tiles[thread]
        start = total_pairs * np.int64(thread) // thread_count
        end = total_pairs * (np.int64(thread) + 1) // thread_count
        for first_pair in range(start, end, len(block)):
            pair_count = min(len(block), int(end) - first_pair)
            for index in range(pair_count):
                query, class_index = divmod(first_pair + index, class_count)
                _load_tile(class_terms[class_index], query_terms[query], tile, get_address(block[index, 1]))
            _multiply_by_weights(block, weights, pair_count)
            for index in range(pair_count):
                query, class_index = divmod(first_pair + index, class_count)
                _store_tile(get_address(block[index]), bias, tile, output[query, class_index])
