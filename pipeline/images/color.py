"""Colour profiles and transparency: converts any 8-bit image to opaque greyscale or sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageOps

MAX_UNCONVERTED_ERROR = (
    2  # in 8-bit levels. A profile this close to sRGB counts as sRGB, so its file is not re-encoded.
)
MIN_LIGHT_LEVEL = 224
MODE_BY_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def get_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the profile embedded in `image` to sRGB, or None if it needs none."""
    profile = image.info.get("icc_profile")
    return _build_transform(profile) if isinstance(profile, bytes) and profile else None


@lru_cache(maxsize=16)
def _build_transform(profile_bytes: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        mode = MODE_BY_COLOR_SPACE[profile.profile.xcolor_space]
        intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB", intent)
    except OSError, KeyError, ImageCms.PyCMSError:  # image viewers also ignore an invalid profile
        return None
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    probe_colors = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    probe_image = Image.fromarray(probe_colors).convert(mode)
    errors = np.asarray(transform.apply(probe_image), int) - np.asarray(probe_image.convert("RGB"))
    return transform if np.abs(errors).max() > MAX_UNCONVERTED_ERROR else None


def apply_transform(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    """Apply `transform` to `image`, unless it is for another mode, as when a converter has kept a stale profile."""
    return transform.apply(image) if image.mode == transform.input_mode else image


def remove_transparency(image: Image.Image, is_foreground_dark: bool) -> Image.Image:
    """Composite `image` on white or, if all its visible pixels are nearly white, on black.

    If `is_foreground_dark`, a result on black is inverted.
    """
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    visible_mask = alpha.point(lambda opacity: 255 if opacity > 0 else 0)
    histogram = image.convert("L").histogram(visible_mask)
    is_light = any(histogram) and not any(histogram[:MIN_LIGHT_LEVEL]) and alpha.getextrema() != (255, 255)
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    composite = Image.alpha_composite(background, image).convert("RGB")
    return ImageOps.invert(composite) if is_light and is_foreground_dark else composite
