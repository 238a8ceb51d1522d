"""Augmentation settings, and the boxes, offsets, matrices and factors that are sampled from them for each image.

All randomness is here. The torch and DALI implementations only apply these parameters.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from episodes.sampler import EpisodeIndices
from pipeline.store import Store
from pipeline.utils.config import BaseConfig

MAX_ASPECT_RATIO = 4 / 3  # of a resized crop, width over height; its inverse is the minimum
MAX_BOX_ATTEMPTS = 10
LUMA_WEIGHTS = (0.2989, 0.587, 0.114)


class Augment(BaseConfig):
    """Augmentation settings, applied in the order crop, flip, affine, jitter. The defaults disable all of them."""

    crop: Literal["none", "pad", "resized"] = "none"
    pad: int = Field(default=8, ge=1, le=1024)  # pixels on each edge
    min_area: float = Field(default=0.08, gt=0, le=1)  # of a resized crop, as a fraction of the image
    crop_from: Literal["pixels", "source"] = "pixels"  # the resized pixels, or the source image in the shard
    jitter: float = Field(default=0, ge=0, le=1)  # scales brightness, contrast and saturation, each by 1 +- this
    flip: bool = False
    mirror_classes: bool = False  # flips all images of a class together, which turns a character into a new class
    rotate: float = Field(default=0, ge=0, le=180)  # degrees
    shift: float = Field(default=0, ge=0, le=1)  # fraction of the image size
    zoom: float = Field(default=0, ge=0, lt=1)  # scales by 1 +- this
    shear: float = Field(default=0, ge=0, lt=90)  # degrees

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.crop_from == "source" and self.crop != "resized":
            raise ValueError('crop_from = "source" needs crop = "resized"')
        if self.flip and self.mirror_classes:
            raise ValueError("mirror_classes has no effect when flip already mirrors single images; disable one")
        return self

    @property
    def has_affine(self) -> bool:
        """Return whether any of `rotate`, `shift`, `zoom` and `shear` is enabled."""
        return any((self.rotate, self.shift, self.zoom, self.shear))


@dataclass(frozen=True, eq=False)
class AugmentationParameters:
    """The sampled parameters of N images. A field is None if its operation is disabled."""

    source_boxes: np.ndarray | None = None  # int32 [N, 4]: left, top, right, bottom in the source image
    boxes: np.ndarray | None = None  # the same, in the resized pixels
    offsets: np.ndarray | None = None  # int32 [N, 2]: the crop's left and top; outside the image is the fill colour
    flips: np.ndarray | None = None  # bool [N]
    matrices: np.ndarray | None = None  # float32 [N, 2, 3]: output (x, y, 1) to input, in pixels from the corner
    factors: np.ndarray | None = None  # float32 [N, 3]: brightness, contrast, saturation

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of the enabled operations, by field name."""
        return {name: values for name, values in vars(self).items() if values is not None}

    def __getitem__(self, index: slice) -> AugmentationParameters:
        return replace(self, **{name: values[index] for name, values in self.get_arrays().items()})


def sample_augmentation_parameters(
    augment: Augment, episodes: EpisodeIndices, store: Store, image_size: int
) -> AugmentationParameters:
    """Sample the parameters of `augment` for the images of `episodes`, in the order of `episodes.rows.ravel()`.

    `store` gives the source images' sizes, and `image_size` is the resized one. Each setting has its own random stream.
    """
    arrays = {}
    if augment.crop_from == "source":
        arrays["source_boxes"] = _sample_boxes(episodes, store.source_sizes[episodes.rows.ravel()], augment.min_area)
    elif augment.crop == "resized":
        arrays["boxes"] = _sample_boxes(episodes, np.full((episodes.rows.size, 2), image_size), augment.min_area)
    elif augment.crop == "pad":
        arrays["offsets"] = _sample_corners(episodes, np.array(2 * augment.pad)) - augment.pad
    if augment.flip:
        arrays["flips"] = episodes.sample_uniform("flip") < 0.5
    elif augment.mirror_classes:
        arrays["flips"] = episodes.sample_uniform("mirror", episodes.labels) < 0.5
    if augment.has_affine:
        arrays["matrices"] = _sample_affine_matrices(episodes, augment, image_size)
    if augment.jitter:
        arrays["factors"] = _sample_jitter_factors(episodes, augment.jitter)
    return AugmentationParameters(**arrays)


def _sample_symmetric(episodes: EpisodeIndices, purpose: str, limit: float) -> np.ndarray:
    """Return one uniform value in [-`limit`, `limit`) per image."""
    return (2 * episodes.sample_uniform(purpose) - 1) * limit


def _sample_corners(episodes: EpisodeIndices, max_offsets: np.ndarray) -> np.ndarray:
    """Return one integer (left, top) per image, from 0 to `max_offsets` inclusive."""
    fractions = np.stack([episodes.sample_uniform("left"), episodes.sample_uniform("top")], axis=1)
    return (fractions * (max_offsets + 1)).astype(np.int32)


def _sample_boxes(episodes: EpisodeIndices, image_sizes: np.ndarray, min_area: float) -> np.ndarray:
    """Return Inception-style crop boxes for images of `image_sizes` [N, 2], as (width, height).

    Each box is the first attempt that fits in its image. If none fits, it is a centre crop.
    """
    box_sizes = np.minimum(image_sizes, np.rint(image_sizes[:, ::-1] * MAX_ASPECT_RATIO))
    image_areas = image_sizes.prod(axis=1)
    is_sampled = np.zeros(len(image_sizes), bool)
    for attempt in range(MAX_BOX_ATTEMPTS):
        areas = image_areas * (min_area + (1 - min_area) * episodes.sample_uniform(f"area {attempt}"))
        aspect_ratios = np.exp(_sample_symmetric(episodes, f"aspect {attempt}", math.log(MAX_ASPECT_RATIO)))
        candidate_sizes = np.rint(np.sqrt(np.stack([areas * aspect_ratios, areas / aspect_ratios], axis=1)))
        is_accepted = ~is_sampled & ((candidate_sizes >= 1) & (candidate_sizes <= image_sizes)).all(axis=1)
        box_sizes[is_accepted] = candidate_sizes[is_accepted]
        is_sampled |= is_accepted
        if is_sampled.all():
            break
    max_offsets = image_sizes - box_sizes
    corners = np.where(is_sampled[:, None], _sample_corners(episodes, max_offsets), max_offsets // 2)
    return np.hstack([corners, corners + box_sizes]).astype(np.int32)


def _sample_affine_matrices(episodes: EpisodeIndices, augment: Augment, image_size: int) -> np.ndarray:
    """Return the inverse of: shear along x, scale and rotate clockwise about the centre, then translate."""
    angle = np.radians(_sample_symmetric(episodes, "rotate", augment.rotate))
    shear = np.tan(np.radians(_sample_symmetric(episodes, "shear", augment.shear)))
    scale = 1 + _sample_symmetric(episodes, "zoom", augment.zoom)
    center = image_size / 2
    shifted_x = center + _sample_symmetric(episodes, "shift x", augment.shift * image_size)
    shifted_y = center + _sample_symmetric(episodes, "shift y", augment.shift * image_size)
    cos = np.cos(angle) / scale
    sin = np.sin(angle) / scale
    linear_rows = [(cos - shear * sin, sin + shear * cos), (-sin, cos)]
    matrix_rows = [(a, b, center - a * shifted_x - b * shifted_y) for a, b in linear_rows]
    return np.ascontiguousarray(np.transpose(matrix_rows, (2, 0, 1)), np.float32)


def _sample_jitter_factors(episodes: EpisodeIndices, strength: float) -> np.ndarray:
    """Return brightness, contrast and saturation factors within 1 +- `strength`, as [N, 3]."""
    deltas = [_sample_symmetric(episodes, purpose, strength) for purpose in ("brightness", "contrast", "saturation")]
    return (1 + np.stack(deltas, axis=1)).astype(np.float32)
