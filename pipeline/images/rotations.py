"""Resizes the four rotations of a small square greyscale image by matrix products, to exactly Pillow's pixels."""

from functools import lru_cache

import numpy as np
from PIL import Image

from pipeline.images.preprocessing import Preprocessing, Resample

MAX_SOURCE_SIZE = 256  # the products are dense, so Pillow is faster on a large image
PRECISION_BITS = 22  # of Pillow's fixed-point filter weights for 8-bit images


def can_rotate_as_array(image: Image.Image, preprocessing: Preprocessing) -> bool:
    """Return whether `resize_rotations` supports the pixels of `image` with `preprocessing`."""
    return (
        image.mode == "L"
        and preprocessing.channels == 1
        and preprocessing.size == preprocessing.resize <= image.width == image.height <= MAX_SOURCE_SIZE
        and _compute_weights(image.width, preprocessing.size, preprocessing.resample) is not None
    )


def resize_rotations(pixels: np.ndarray, preprocessing: Preprocessing) -> dict[int, np.ndarray]:
    """Resize `pixels` by `preprocessing` to uint8 [size, size, 1], at each multiple of 90 degrees anticlockwise."""
    weights = _compute_weights(len(pixels), preprocessing.size, preprocessing.resample)
    assert weights is not None
    return _apply_weights(pixels, weights)


@lru_cache(maxsize=16)
def _compute_weights(source_size: int, size: int, resample: Resample) -> np.ndarray | None:
    """Return the weights [source_size, size] of `resample`, or None if they do not reproduce the installed Pillow."""
    method = Image.Resampling[resample.upper()]
    # Resizing the rows of a scaled identity matrix yields the weights, rounded as they are for 8-bit images.
    identity = Image.fromarray(np.eye(source_size, dtype=np.int32) << PRECISION_BITS)
    weights = np.asarray(identity.resize((size, source_size), method)) / 2**PRECISION_BITS
    if not np.array_equal(weights, weights[::-1, ::-1]):  # such as those of "nearest", which breaks ties to one side
        return None
    probe = np.random.RandomState(0).randint(0, 256, (source_size, source_size)).astype(np.uint8)
    for rotation, pixels in _apply_weights(probe, weights).items():
        if pixels.tobytes() != Image.fromarray(probe).rotate(rotation).resize((size, size), method).tobytes():
            return None
    return weights


def _apply_weights(pixels: np.ndarray, weights: np.ndarray) -> dict[int, np.ndarray]:
    """Resize each rotation of `pixels` by the symmetric `weights`. Every sum is exact in float64."""
    values = pixels.astype(np.float64)
    # Pillow rounds between its horizontal and vertical passes, so a transposition does not commute with resizing.
    rows = _round_to_8_bit(np.array([values @ weights, values.T @ weights]))
    upright, transposed = _round_to_8_bit(weights.T @ rows).astype(np.uint8)[..., None]
    # A flip does commute, since the weights are symmetric.
    return {
        0: upright,
        90: transposed[::-1].copy(),
        180: upright[::-1, ::-1].copy(),
        270: transposed[:, ::-1].copy(),
    }


def _round_to_8_bit(values: np.ndarray) -> np.ndarray:
    """Round `values` half up and clip them to 0..255, in place."""
    values += 0.5
    return np.floor(values, out=values).clip(0, 255, out=values)
