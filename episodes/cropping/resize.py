"""Resizes regions of column-major images, on the device that holds them."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from episodes.augmentation.transforms import copy_to_device
from episodes.cropping.filters import build_filter_table
from episodes.cropping.pyramid import pack_crop, select_levels
from pipeline.images.preprocessing import Preprocessing

TRITON_BLOCK_LINES = 16
TRITON_BLOCK_BYTES = 128


def resize_on_cpu(pixels: np.ndarray, regions: np.ndarray, preprocessing: Preprocessing, parallel: bool) -> np.ndarray:
    """Return `regions` [n, 4] of the flat `pixels` as uint8 [n, size, size, C] of `preprocessing`.

    With `parallel` it runs on torch's threads, and otherwise on the calling thread.
    """
    from episodes.cropping.cpu_kernels import resize_regions
    from episodes.numba_runtime import launch_kernel

    size = preprocessing.size
    table = build_filter_table(preprocessing.resample, size, _get_table_length(regions))
    output = np.empty((len(regions), size, size * preprocessing.channels), np.uint8)
    if parallel:
        launch_kernel(resize_regions, pixels, regions, *table, output)
    else:
        resize_regions.serial(pixels, regions, *table, output)
    return output.reshape(len(regions), size, size, -1)


def resize_image_crops(images: Iterable[Image.Image], boxes: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Return the bytes that the pyramids of `images` would give for `boxes` and `preprocessing`, on this thread."""
    levels, level_boxes = select_levels(boxes, preprocessing)
    crops = list(map(pack_crop, images, levels.tolist(), level_boxes.tolist(), strict=True))
    widths, heights = (level_boxes[:, 2:] - level_boxes[:, :2]).T
    column_strides = heights * preprocessing.channels
    byte_counts = widths * column_strides
    regions = np.stack([byte_counts.cumsum() - byte_counts, column_strides, widths, heights], axis=1)
    return resize_on_cpu(np.frombuffer(b"".join(crops), np.uint8), regions, preprocessing, parallel=False)


def resize_with_triton(pixels: Tensor, regions: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """Return what `resize_on_cpu` does for `pixels`, `regions` and `preprocessing`, on the device of `pixels`."""
    from episodes.cropping.triton_kernels import resample_lines_kernel

    size = preprocessing.size
    channels = preprocessing.channels
    heights = regions[:, 3]
    table = _upload_filter_table(preprocessing.resample, size, _get_table_length(regions), pixels.device)
    rows = pixels.new_empty(len(regions), int(heights.max()), size, channels)
    output = pixels.new_empty(len(regions), size, size, channels)
    row_regions = np.column_stack(
        np.broadcast_arrays(np.arange(len(regions)) * rows.stride(0), rows.stride(1), heights, size)
    )
    first_regions, second_regions = copy_to_device(np.stack([regions, row_regions]), pixels.device)
    with torch.cuda.device_of(pixels):
        for source, pass_regions, target in ((pixels, first_regions, rows), (rows, second_regions, output)):
            line_bytes = target.shape[1] * channels
            grid = len(regions), math.ceil(size / TRITON_BLOCK_LINES), math.ceil(line_bytes / TRITON_BLOCK_BYTES)
            resample_lines_kernel[grid](
                source,
                pass_regions,
                *table,
                target,
                table[-1].shape[-1],
                target.stride(0),
                SIZE=size,
                CHANNELS=channels,
                TRANSPOSE=target is rows,
                BLOCK_LINES=TRITON_BLOCK_LINES,
                BLOCK_BYTES=TRITON_BLOCK_BYTES,
            )
    return output


def _get_table_length(regions: np.ndarray) -> int:
    # A power of two, so that few tables are ever built.
    return 1 << int(regions[:, 2:].max()).bit_length()


@lru_cache(maxsize=4)
def _upload_filter_table(resample: str, size: int, max_length: int, device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(array).to(device) for array in build_filter_table(resample, size, max_length)]
