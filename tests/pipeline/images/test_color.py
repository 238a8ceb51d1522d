"""Tests of colour profiles and transparency."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pipeline.images.codec import read_image
from tests.helpers.image_files import PADDED_RGB, compute_mean_error
from tests.helpers.layouts import encode_image, generate_photo
from tests.helpers.stores import GREY, RGB

D65 = (0.3127, 0.3290)
SRGB_PRIMARIES = [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)]
P3_PRIMARIES = [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)]


def compute_rgb_to_xyz_matrix(primaries):
    columns = np.array([[x, y, 1 - x - y] for x, y in primaries]).T
    return columns * np.linalg.solve(columns, np.array([*D65, 1 - sum(D65)]) / D65[1])


def encode_in_p3(image, image_format, **options):
    """Convert the sRGB `image` to P3 by the standards' equations, and encode it with a profile of gamma 2.2."""
    values = np.asarray(image) / 255
    linear_values = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    matrix = np.linalg.solve(compute_rgb_to_xyz_matrix(P3_PRIMARIES), compute_rgb_to_xyz_matrix(SRGB_PRIMARIES))
    p3_pixels = np.rint(255 * (linear_values @ matrix.T).clip(0, 1) ** (1 / 2.2)).astype(np.uint8)
    primaries = [coordinate for primary in P3_PRIMARIES for coordinate in primary]
    profile = imagecodecs.cms_profile("rgb", whitepoint=D65, primaries=primaries, gamma=2.2)
    return encode_image(Image.fromarray(p3_pixels), image_format, icc_profile=profile, **options)


@pytest.mark.parametrize(
    ("image_format", "options"), [("PNG", {}), ("TIFF", {}), ("JPEG", {"quality": 100, "subsampling": 0})]
)
def test_profile_is_applied_only_if_color_profiles_is_set(image_format, options):
    image = generate_photo("colours", (24, 24))
    data = encode_in_p3(image, image_format, **options)
    assert compute_mean_error(read_image(data, PADDED_RGB).pixels, image) < 1.5
    assert compute_mean_error(read_image(data, RGB).pixels, image) > 5


@pytest.mark.parametrize("profile", [imagecodecs.cms_profile("srgb"), b"invalid"], ids=["sRGB", "invalid"])
def test_file_that_needs_no_conversion_is_not_reencoded(profile):
    data = encode_image(generate_photo("colours"), "JPEG", icc_profile=profile)
    assert read_image(data, PADDED_RGB).encoded == data


@pytest.mark.parametrize(
    ("stroke_level", "preprocessing", "expected"),
    [(255, PADDED_RGB, [0, 255]), (255, GREY, [255, 0]), (0, PADDED_RGB, [255, 0])],
)
def test_strokes_on_transparent_background_stay_visible(stroke_level, preprocessing, expected):
    pixels = np.full((24, 24, 4), stroke_level, np.uint8)
    pixels[:12, :, 3] = 0
    pixels[12:, :, 3] = 255
    image = read_image(encode_image(Image.fromarray(pixels)), preprocessing)
    assert image.pixels[[0, -1], 0, 0].tolist() == expected
