"""Numba kernels for the two most expensive augmentations. Each finishes an image while it is in the CPU cache."""

from typing import Any

import numpy as np
from numba import njit, prange

from episodes.numba_runtime import compile_kernel

MAX_PIXEL_VALUE = np.float32(255)


@njit(inline="always")
def _find_source_pixels(output_index: int, start: int, end: int, size: int) -> tuple[int, int, Any]:
    """Return the two source indices around the centre of pixel `output_index`, and the second one's weight.

    The source range from `start` to `end` is resized to `size` pixels.
    """
    position = min(max(start + (output_index + 0.5) * (end - start) / size - 0.5, start), end - 1)
    low = int(position)
    high = min(low + 1, end - 1)
    return low, high, np.float32(position - low)


@njit(inline="always")
def _resize_row(row: Any, low_offsets: Any, high_offsets: Any, weights: Any, channels: int, output: Any) -> None:
    """Fill `output` by interpolating between the pixels of `row` at `low_offsets` and `high_offsets`."""
    for x in range(len(weights)):
        low = np.uint64(low_offsets[x])
        high = np.uint64(high_offsets[x])
        weight = weights[x]
        for c in range(np.uint64(channels)):
            output[np.uint64(x * channels) + c] = row[low + c] + (row[high + c] - row[low + c]) * weight


@compile_kernel
def resize_crops(pixels: Any, boxes: Any, flips: Any, output: Any) -> None:
    """Resize `boxes` [n, 4] of `pixels` bilinearly into `output`, mirroring the images where `flips` [n] is true.

    `pixels` and `output` are [n, size, size * channels].
    """
    image_count, size, row_length = pixels.shape
    channels = row_length // size
    for n in prange(image_count):
        left, top, right, bottom = boxes[n]
        low_offsets = np.empty(size, np.uint32)
        high_offsets = np.empty(size, np.uint32)
        weights = np.empty(size, np.float32)
        for x in range(size):
            column = size - 1 - x if flips[n] else x
            low, high, weights[x] = _find_source_pixels(column, left, right, size)
            low_offsets[x] = low * channels
            high_offsets[x] = high * channels

        # Horizontal pass.
        row = np.empty(row_length, np.float32)
        resized_rows = np.empty((size, row_length), np.float32)
        for y in range(top, bottom):
            for i in range(row_length):
                row[i] = pixels[n, y, i]
            if channels == 3:  # a constant channel count lets the compiler unroll the loop over channels
                _resize_row(row, low_offsets, high_offsets, weights, 3, resized_rows[y])
            else:
                _resize_row(row, low_offsets, high_offsets, weights, 1, resized_rows[y])

        # Vertical pass.
        for y in range(size):
            low, high, weight = _find_source_pixels(y, top, bottom, size)
            upper_row = resized_rows[low]
            lower_row = resized_rows[high]
            output_row = output[n, y]
            for i in range(row_length):
                output_row[i] = upper_row[i] + (lower_row[i] - upper_row[i]) * weight


@njit(inline="always")
def _blend_value(value: Any, pivot: Any, factor: Any) -> Any:
    """Scale the distance of `value` from `pivot` by `factor`, and clamp the result to the pixel range."""
    return min(max(pivot + (value - pivot) * factor, np.float32(0)), MAX_PIXEL_VALUE)


@compile_kernel
def jitter_colors(images: Any, factors: Any, luma_weights: Any) -> None:
    """Apply brightness, contrast and saturation `factors` [n, 3] in place to `images` [n, size, size * channels].

    `luma_weights` [size * channels] holds the channel weights, repeated for one row.
    """
    image_count, size, row_length = images.shape
    for n in prange(image_count):
        brightness, contrast, saturation = factors[n]
        luma_sums = np.zeros(row_length, np.float32)
        for y in range(size):
            row = images[n, y]
            for i in range(row_length):
                row[i] = min(row[i] * brightness, MAX_PIXEL_VALUE)
                luma_sums[i] += row[i] * luma_weights[i]

        mean_luma = np.float32(luma_sums.sum() / size**2)
        values = images[n].reshape(-1)
        for i in range(size * row_length):
            values[i] = _blend_value(values[i], mean_luma, contrast)

        if row_length > size:  # saturation has no effect on a single channel
            red_weight = luma_weights[0]
            green_weight = luma_weights[1]
            blue_weight = luma_weights[2]
            for i in range(size * size):
                red = values[3 * i]
                green = values[3 * i + 1]
                blue = values[3 * i + 2]
                luma = red * red_weight + green * green_weight + blue * blue_weight
                values[3 * i] = _blend_value(red, luma, saturation)
                values[3 * i + 1] = _blend_value(green, luma, saturation)
                values[3 * i + 2] = _blend_value(blue, luma, saturation)


@compile_kernel
def flip_images(pixels: Any, flips: Any, output: Any) -> None:
    """Copy `pixels` [n, size, size * channels] to `output`, mirroring those that `flips` marks."""
    image_count, size, row_length = pixels.shape
    for n in prange(image_count):
        for y in range(size):
            row = pixels[n, y]
            output_row = output[n, y]
            if not flips[n]:
                for i in range(row_length):
                    output_row[i] = row[i]
            elif row_length == size:
                for x in range(size):
                    output_row[x] = row[np.uint64(size - 1 - x)]
            else:
                for x in range(size):
                    for channel in range(3):
                        output_row[3 * x + channel] = row[np.uint64(3 * (size - 1 - x) + channel)]
