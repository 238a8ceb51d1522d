"""Image pyramids: each source image, then copies of half the size, so that a large crop reads few pixels.

Every level is stored column by column. Both resizing passes then read contiguous bytes, horizontal first as in Pillow.
"""

import numpy as np
from PIL import Image

from pipeline.images.preprocessing import Preprocessing

MIN_LEVEL_SIZE = 16  # pixels on the shorter side
MIN_REDUCTION = 1.5  # a crop is read at no less than this times its output size; nearer 1, the copies would alias


class PyramidLayout:
    """Where the levels of images of `sizes` [N, 2], as (width, height), lie in one flat array of `channels`."""

    def __init__(self, sizes: np.ndarray, channels: int) -> None:
        self._sizes = sizes.astype(np.int64)
        self._channels = channels
        max_levels = get_max_levels(self._sizes.min(1))
        levels = np.arange(max_levels.max() + 1)
        level_pixels = _reduce_lengths(self._sizes[:, None], levels[:, None]).prod(2)
        level_bytes = np.where(levels <= max_levels[:, None], level_pixels * channels, 0)
        self._offsets = level_bytes.cumsum().reshape(level_bytes.shape) - level_bytes
        self.byte_count = int(level_bytes.sum())

    def locate_crops(self, indices: np.ndarray, boxes: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
        """Return the regions [n, 4] of `boxes` in the images at `indices`: offset, column stride, width and height."""
        sizes = self._sizes[indices]
        levels, level_boxes = select_levels(boxes, preprocessing)
        left, top, right, bottom = level_boxes.T
        column_strides = _reduce_lengths(sizes[:, 1], levels) * self._channels
        offsets = self._offsets[indices, levels] + left * column_strides + top * self._channels
        return np.stack([offsets, column_strides, right - left, bottom - top], axis=1)


def get_max_levels(lengths: np.ndarray, min_length: int = MIN_LEVEL_SIZE) -> np.ndarray:
    """Return how often each of `lengths` can be halved and stay at least `min_length`."""
    return np.log2(np.maximum(1, lengths // min_length)).astype(np.int64)


def select_levels(boxes: np.ndarray, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray]:
    """Return the level to read for each of `boxes` [n, 4], and the boxes at those levels, for `preprocessing`."""
    shorter_sides = (boxes[:, 2:] - boxes[:, :2]).min(1)
    levels = get_max_levels(shorter_sides, max(int(MIN_REDUCTION * preprocessing.size), MIN_LEVEL_SIZE))
    if preprocessing.resample == "nearest":
        levels[:] = 0
    return levels, np.rint(boxes / 2 ** levels[:, None]).astype(np.int64)


def pack_pyramid(image: Image.Image) -> bytes:
    """Return all levels of `image`, as `PyramidLayout` lays them out."""
    levels = [image.transpose(Image.Transpose.TRANSPOSE)]
    for _ in range(get_max_levels(np.array(min(image.size)))):
        levels.append(levels[-1].reduce(2))
    return b"".join(level.tobytes() for level in levels)


def pack_crop(image: Image.Image, level: int, level_box: list[int]) -> bytes:
    """Return the bytes of `level_box` at `level` of the pyramid of `image`, without building the rest."""
    left, top, right, bottom = (edge << level for edge in level_box)
    crop = image.crop((left, top, min(right, image.width), min(bottom, image.height)))
    for _ in range(level):
        crop = crop.reduce(2)
    return crop.transpose(Image.Transpose.TRANSPOSE).tobytes()


def _reduce_lengths(lengths: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return -(-lengths >> levels)  # rounded up, as by Pillow's `reduce`
