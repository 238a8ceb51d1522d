"""The Numba kernel that resizes crops."""

from typing import Any

import numpy as np
from numba import njit, prange
from numpy.lib.stride_tricks import as_strided

from episodes.cropping.filters import TAP_MULTIPLE, WEIGHT_BITS
from episodes.numba_runtime import compile_kernel

WORD_BYTES = 4


@njit
def _resample_lines(source: Any, stride: int, length: int, table: Any, sums: Any, output: Any) -> None:
    """Mix `length` lines, `stride` bytes apart in `source`, into the lines of `output` [size, line bytes]."""
    starts, tap_counts, weights = table
    size, line_bytes = output.shape
    for index in range(size):
        for i in range(line_bytes):
            sums[i] = 2 ** (WEIGHT_BITS - 1)
        for tap in range(0, tap_counts[length], TAP_MULTIPLE):
            line = starts[length, index] + tap
            a = source[min(line, length - 1) * stride :]
            b = source[min(line + 1, length - 1) * stride :]
            c = source[min(line + 2, length - 1) * stride :]
            d = source[min(line + 3, length - 1) * stride :]
            weight_a, weight_b, weight_c, weight_d = weights[length, index, tap : tap + TAP_MULTIPLE]
            for i in range(line_bytes):
                sums[i] += np.int32(a[i] * weight_a + b[i] * weight_b + c[i] * weight_c + d[i] * weight_d)
        output_line = output[index]
        for i in range(line_bytes):
            output_line[i] = min(max(np.int32(sums[i] >> WEIGHT_BITS), np.int32(0)), np.int32(255))


@njit
def _transpose_pixels(columns: Any, rows: Any, size: int, height: int, channels: int) -> None:
    """Copy each pixel as one 32-bit word, whose spare bytes the next pixel overwrites. Both arrays are padded."""
    source = as_strided(columns[:WORD_BYTES].view(np.uint32), (height, size), (channels, height * channels))
    target = as_strided(rows[:WORD_BYTES].view(np.uint32), (height, size), (size * channels, channels))
    for y in range(height):
        for x in range(size):
            target[y, x] = source[y, x]


@compile_kernel
def resize_regions(pixels: Any, regions: Any, starts: Any, tap_counts: Any, weights: Any, output: Any) -> None:
    """Resize `regions` of the flat `pixels` into `output` [n, size, size * channels], with a `FilterTable`'s arrays."""
    image_count, size, row_bytes = output.shape
    channels = row_bytes // size
    for image in prange(image_count):
        offset, column_stride, width, height = regions[image]
        table = (starts, tap_counts, weights)
        sums = np.empty(max(size, height) * channels, np.int32)
        columns = np.empty(height * row_bytes + WORD_BYTES, np.uint8)
        rows = np.empty_like(columns)
        _resample_lines(pixels[offset:], column_stride, width, table, sums, columns[:-WORD_BYTES].reshape(size, -1))
        _transpose_pixels(columns, rows, size, height, channels)
        _resample_lines(rows, row_bytes, height, table, sums, output[image])
