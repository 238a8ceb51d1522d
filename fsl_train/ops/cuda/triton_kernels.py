"""Triton kernels for a convolution block in training mode: batch norm with per-episode statistics, max pool and ReLU.

Feature maps are [episodes x images, height, width, channels]. The feature map of a first block (a stem) is never
materialised: each pass recomputes it from the images. Every sum has a fixed order, so runs are bitwise reproducible.
"""

import triton
import triton.language as tl

MOMENTS, POOL, AFFINE_GRADIENTS, UNPOOL = map(tl.constexpr, range(4))  # two forward and two backward passes
SCALE, SHIFT, MEAN, INVERSE_STD, SLOPE, OFFSET = map(tl.constexpr, range(6))  # an episode's rows of `coefficients`
COEFFICIENT_ROWS = tl.constexpr(6)
INACTIVE_FLAG = tl.constexpr(4)  # added to a window's argmax index where the ReLU's input was not positive
PADDED_PATCH_SIZE = tl.constexpr(32)  # a 3x3 patch of up to three channels, rounded up to a power of two
MAX_PROGRAMS_PER_EPISODE = tl.constexpr(512)


@triton.jit(do_not_specialize=["window_count", "height", "width"])
def conv_block_kernel(
    source: tl.tensor,  # the convolution's output, or with STEM_CHANNELS the images
    stem_weight: tl.tensor,  # with STEM_CHANNELS, the convolution's weight
    coefficients: tl.tensor,  # [episodes, COEFFICIENT_ROWS, channels]
    pooled: tl.tensor,  # the block's output, or in the backward passes its gradient
    argmax_indices: tl.tensor,
    output: tl.tensor,
    residual: tl.tensor,  # or None. It has the shape of the convolution's output.
    residual_coefficients: tl.tensor,  # or None, if `residual` has no batch norm
    window_count: int,  # per episode, including the partial windows of an odd height or width
    height: int,
    width: int,
    channels: int,
    negative_slope: float,
    PASS: tl.constexpr,
    POOL_SIZE: tl.constexpr,
    STEM_CHANNELS: tl.constexpr,
    STEM_PADDING: tl.constexpr,
    BLOCK_WINDOWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Run the pass `PASS` over the pooling windows of `source`, on a grid of (programs, episodes, channel blocks).

    MOMENTS and AFFINE_GRADIENTS write each program's two partial sums to `output`. POOL writes `pooled` and
    `argmax_indices`. UNPOOL writes the gradient of `source` to `output`, or with `STEM_CHANNELS` each program's partial
    gradient of `stem_weight`.

    POOL adds `residual` before the max pool. UNPOOL writes the gradient of that addend to `residual`.
    """
    episode = tl.program_id(1)
    channel = tl.program_id(2) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    program = episode * tl.num_programs(0) + tl.program_id(0)
    dtype: tl.constexpr = pooled.dtype.element_ty
    channel_mask = channel < channels
    episode_coefficients = coefficients + episode * COEFFICIENT_ROWS * channels + channel
    window_rows = tl.cdiv(height, POOL_SIZE)
    window_columns = tl.cdiv(width, POOL_SIZE)
    if PASS != MOMENTS:
        scale = tl.load(episode_coefficients + SCALE * channels, channel_mask)
        shift = tl.load(episode_coefficients + SHIFT * channels, channel_mask)
        mean = tl.load(episode_coefficients + MEAN * channels, channel_mask)
    if residual_coefficients is not None:
        residual_rows = residual_coefficients + episode * COEFFICIENT_ROWS * channels + channel
        residual_scale = tl.load(residual_rows + SCALE * channels, channel_mask)
        shift += tl.load(residual_rows + SHIFT * channels, channel_mask)
    if PASS == UNPOOL:
        slope = tl.load(episode_coefficients + SLOPE * channels, channel_mask)
        offset = tl.load(episode_coefficients + OFFSET * channels, channel_mask)
    if STEM_CHANNELS:
        tap = tl.arange(0, PADDED_PATCH_SIZE)  # in the memory order of the image
        weight_offsets = channel * 9 * STEM_CHANNELS + (tap % STEM_CHANNELS * 9 + tap // STEM_CHANNELS)[:, None]
        weight_mask = channel_mask & (tap < 9 * STEM_CHANNELS)[:, None]
        weights = tl.load(stem_weight + weight_offsets, weight_mask, 0).to(dtype)
    # MOMENTS sums the values and their squares. AFFINE_GRADIENTS sums the gradient and gradient * (value - mean).
    first_sum = tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.float32)
    second_sum = tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.float32)
    grad_weight = tl.zeros((BLOCK_CHANNELS, PADDED_PATCH_SIZE), tl.float32)

    start = tl.program_id(0) * BLOCK_WINDOWS
    while start < window_count:
        window = start + tl.arange(0, BLOCK_WINDOWS)[:, None]
        global_row = (episode * window_count + window) // window_columns
        image = global_row // window_rows
        row = global_row % window_rows
        column = window % window_columns
        if POOL_SIZE == 1:  # a window is a pixel, so the compiler can drop the divisions above
            pooled_mask = (window < window_count) & channel_mask
            pooled_pixel = episode * window_count + window
        else:
            is_whole_window = (row < height // POOL_SIZE) & (column < width // POOL_SIZE)
            pooled_mask = (window < window_count) & is_whole_window & channel_mask
            pooled_pixel = (image * (height // POOL_SIZE) + row) * (width // POOL_SIZE) + column
        pooled_offsets = pooled_pixel.to(tl.int64) * channels + channel
        if PASS >= AFFINE_GRADIENTS:
            argmax = tl.load(argmax_indices + pooled_offsets, pooled_mask, 0)
            grad_output = tl.load(pooled + pooled_offsets, pooled_mask, 0).to(tl.float32)
            gradient = grad_output * tl.where(argmax >= INACTIVE_FLAG, negative_slope, 1.0)
            argmax = argmax & (INACTIVE_FLAG - 1)

        for corner in tl.static_range(POOL_SIZE * POOL_SIZE):
            y = row * POOL_SIZE + corner // POOL_SIZE
            x = column * POOL_SIZE + corner % POOL_SIZE
            if POOL_SIZE == 1:
                pixel_mask = window < window_count
                map_offsets = pooled_offsets
            else:
                pixel_mask = (window < window_count) & (y < height) & (x < width)
                map_offsets = ((image * height + y) * width + x).to(tl.int64) * channels + channel
            if STEM_CHANNELS:
                patches = _load_patches(source, image, y, x, pixel_mask, height, width, STEM_CHANNELS, STEM_PADDING)
                patches = patches.to(dtype)
                values = tl.dot(patches, weights, input_precision="tf32x3")
            else:
                values = tl.load(source + map_offsets, pixel_mask & channel_mask, 0).to(tl.float32)

            if PASS == MOMENTS:
                first_sum += values
                second_sum += values * values
            elif PASS == POOL:
                values = values * scale + shift
                if residual is not None:
                    addend = tl.load(residual + map_offsets, pixel_mask & channel_mask, 0).to(tl.float32)
                    if residual_coefficients is not None:
                        addend *= residual_scale
                    values += addend
                if corner == 0:
                    maximum = values
                    argmax = tl.zeros((BLOCK_WINDOWS, BLOCK_CHANNELS), tl.int32)
                else:
                    is_greater = values > maximum
                    maximum = tl.where(is_greater, values, maximum)
                    argmax = tl.where(is_greater, corner, argmax)
            elif PASS == AFFINE_GRADIENTS:
                second_sum += tl.where(argmax == corner, gradient * (values - mean), 0.0)
            else:
                direct_gradient = tl.where(argmax == corner, gradient * scale, 0.0)
                grad_map = (direct_gradient + slope * (values - mean) + offset).to(dtype)
                if STEM_CHANNELS:
                    grad_weight = tl.dot(tl.trans(grad_map), patches, grad_weight, input_precision="tf32x3")
                else:
                    tl.store(output + map_offsets, grad_map, pixel_mask & channel_mask)
                if residual is not None:
                    grad_addend = tl.where(argmax == corner, gradient, 0.0)
                    tl.store(residual + map_offsets, grad_addend, pixel_mask & channel_mask)

        if PASS == POOL:
            tl.store(pooled + pooled_offsets, tl.where(maximum > 0, maximum, maximum * negative_slope), pooled_mask)
            tl.store(
                argmax_indices + pooled_offsets, tl.where(maximum > 0, argmax, argmax + INACTIVE_FLAG), pooled_mask
            )
        elif PASS == AFFINE_GRADIENTS:
            first_sum += gradient
        start += tl.num_programs(0) * BLOCK_WINDOWS

    if PASS == MOMENTS or PASS == AFFINE_GRADIENTS:  # noqa: SIM109
        tl.store(output + 2 * program * channels + channel, tl.sum(first_sum, 0)[None, :], channel_mask)
        tl.store(output + (2 * program + 1) * channels + channel, tl.sum(second_sum, 0)[None, :], channel_mask)
    elif PASS == UNPOOL and STEM_CHANNELS:
        tl.store(output + program * channels * 9 * STEM_CHANNELS + weight_offsets, tl.trans(grad_weight), weight_mask)


@triton.jit
def _load_patches(
    images: tl.tensor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    pixel_mask: tl.tensor,
    height: int,  # of the convolution's output
    width: int,
    IN_CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
) -> tl.tensor:
    """Return the patches [windows, PADDED_PATCH_SIZE] of the outputs (`image`, `y`, `x`), or 0 outside `pixel_mask`."""
    tap = tl.arange(0, PADDED_PATCH_SIZE)[None, :]
    image_height = height + 2 - 2 * PADDING
    row_length = (width + 2 - 2 * PADDING) * IN_CHANNELS
    row_offset = tap // (3 * IN_CHANNELS) - PADDING
    element_offset = tap % (3 * IN_CHANNELS) - PADDING * IN_CHANNELS
    row = y + row_offset
    element = x * IN_CHANNELS + element_offset  # the index within an image row
    origin = (image * image_height + y).to(tl.int64) * row_length + x * IN_CHANNELS
    mask = pixel_mask & (tap < 9 * IN_CHANNELS) & (row >= 0) & (row < image_height)
    mask = mask & (element >= 0) & (element < row_length)
    return tl.load(images + origin + (row_offset * row_length + element_offset), mask, 0)


@triton.jit(do_not_specialize=["episode_count", "program_count", "value_count"])
def reduce_statistics_kernel(
    partial_sums: tl.tensor,  # [episodes, programs, 2, channels]
    coefficients: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    conv_bias: tl.tensor,  # or None
    output: tl.tensor,  # [2, channels]
    episode_count: int,
    program_count: int,  # per episode
    value_count: int,  # per episode and channel
    channels: int,
    epsilon: float,
    PASS: tl.constexpr,  # the pass that wrote `partial_sums`
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Reduce `partial_sums` over the programs, and fill the rows of `coefficients` that the next pass needs.

    After MOMENTS, `output` is a batch of two values with the episodes' average mean and unbiased variance, as in
    `fold_batch_statistics`. After AFFINE_GRADIENTS, it is the gradients of `norm_bias` and `norm_weight`.
    """
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    program = tl.arange(0, MAX_PROGRAMS_PER_EPISODE)[:, None]
    channel_mask = channel < channels
    totals = tl.zeros((2, BLOCK_CHANNELS), tl.float32)
    episode = 0
    output_row = tl.arange(0, 2)[:, None]
    while episode < episode_count:
        episode_sums = partial_sums + 2 * (episode * program_count + program) * channels + channel
        sums_mask = (program < program_count) & channel_mask
        first_sum = tl.sum(tl.load(episode_sums, sums_mask, 0).to(tl.float64), 0)
        second_sum = tl.sum(tl.load(episode_sums + channels, sums_mask, 0).to(tl.float64), 0)
        episode_coefficients = coefficients + episode * COEFFICIENT_ROWS * channels + channel
        if PASS == MOMENTS:
            mean_fp64 = first_sum / value_count
            mean = mean_fp64.to(tl.float32)
            variance = tl.maximum(second_sum / value_count - mean_fp64 * mean_fp64, 0).to(tl.float32)
            inverse_std = 1 / tl.sqrt(variance + epsilon)
            scale = tl.load(norm_weight + channel, channel_mask) * inverse_std
            tl.store(episode_coefficients + SCALE * channels, scale, channel_mask)
            shift = tl.load(norm_bias + channel, channel_mask) - mean * scale
            tl.store(episode_coefficients + SHIFT * channels, shift, channel_mask)
            tl.store(episode_coefficients + MEAN * channels, mean, channel_mask)
            tl.store(episode_coefficients + INVERSE_STD * channels, inverse_std, channel_mask)
            totals += tl.where(output_row == 0, mean, variance * value_count / (value_count - 1))
        else:
            scale = tl.load(episode_coefficients + SCALE * channels, channel_mask)
            inverse_std = tl.load(episode_coefficients + INVERSE_STD * channels, channel_mask)
            grad_bias = first_sum.to(tl.float32)
            grad_weight = second_sum.to(tl.float32) * inverse_std
            slope = -scale * grad_weight * inverse_std / value_count
            tl.store(episode_coefficients + SLOPE * channels, slope, channel_mask)
            tl.store(episode_coefficients + OFFSET * channels, -scale * grad_bias / value_count, channel_mask)
            totals += tl.where(output_row == 0, grad_bias, grad_weight)
        episode += 1
    if PASS == MOMENTS:
        center, unbiased_variance = tl.split(tl.trans(totals / episode_count))
        if conv_bias is not None:
            center += tl.load(conv_bias + channel, channel_mask)
        totals = center + (2 * output_row - 1) * tl.sqrt(unbiased_variance / 2)
    tl.store(output + output_row * channels + channel, totals, channel_mask)
