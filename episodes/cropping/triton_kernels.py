"""The Triton kernel that resizes crops. Its integer sums equal those of the CPU kernel."""

import triton
import triton.language as tl

from episodes.cropping import filters

WEIGHT_BITS = tl.constexpr(filters.WEIGHT_BITS)
ROUNDING_OFFSET = tl.constexpr(2 ** (filters.WEIGHT_BITS - 1))


@triton.jit(do_not_specialize=["max_taps", "output_image_stride"])
def resample_lines_kernel(
    source: tl.tensor,
    regions: tl.tensor,  # [n, 4]: offset, bytes between lines, number of lines, and pixels in a line
    starts: tl.tensor,  # with the next two, a `FilterTable`
    tap_counts: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    max_taps: int,
    output_image_stride: int,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TRANSPOSE: tl.constexpr,  # whether the output's lines are its columns
    BLOCK_LINES: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
) -> None:
    """Mix each region's lines into SIZE lines of `output` [n, rows, SIZE, CHANNELS]."""
    image = tl.program_id(0).to(tl.int64)
    offset = tl.load(regions + 4 * image)
    stride = tl.load(regions + 4 * image + 1).to(tl.int32)
    length = tl.load(regions + 4 * image + 2).to(tl.int32)
    line_bytes = tl.load(regions + 4 * image + 3).to(tl.int32) * CHANNELS
    if tl.program_id(2) * BLOCK_BYTES < line_bytes:
        line = tl.program_id(1) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[:, None]
        byte = tl.program_id(2) * BLOCK_BYTES + tl.arange(0, BLOCK_BYTES)[None, :]
        is_valid = (line < SIZE) & (byte < line_bytes)
        filter_index = length * SIZE + tl.minimum(line, SIZE - 1)
        start = tl.load(starts + filter_index)
        tap_count = tl.load(tap_counts + length)
        sums = tl.full((BLOCK_LINES, BLOCK_BYTES), ROUNDING_OFFSET, tl.int32)
        tap = 0
        while tap < tap_count:
            weight = tl.load(weights + filter_index * max_taps + tap).to(tl.int32)
            values = tl.load(source + offset + (tl.minimum(start + tap, length - 1) * stride + byte), is_valid, 0)
            sums += weight * values.to(tl.int32)
            tap += 1
        if TRANSPOSE:
            position = (byte // CHANNELS * SIZE + line) * CHANNELS + byte % CHANNELS
        else:
            position = line * (SIZE * CHANNELS) + byte
        clamped = tl.minimum(tl.maximum(sums >> WEIGHT_BITS, 0), 255)
        tl.store(output + image * output_image_stride + position, clamped.to(tl.uint8), is_valid)
