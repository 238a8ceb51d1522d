"""Tests that rotating an image as an array gives the same pixels as rotating and resizing it with Pillow."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pipeline.images.codec import decode_pixels, read_image, read_rotations
from pipeline.images.containers import is_intact_png
from pipeline.images.preprocessing import Preprocessing
from pipeline.images.rotations import can_rotate_as_array
from tests.helpers.layouts import encode_image, generate_drawing

ROTATIONS = [0, 90, 180, 270]
DRAWINGS = Preprocessing(size=28, resize=28, channels=1, mean=(1.0,), std=(-1.0,))


def test_omniglot_is_rotated_as_an_array():
    assert can_rotate_as_array(Image.new("L", (105, 105)), DRAWINGS)


@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("shape", "size", "resize"),
    [((105, 105), 28, 28), ((64, 64), 63, 63), ((28, 28), 28, 28), ((105, 105), 28, 32), ((40, 30), 28, 28)],
)
def test_rotations_match_pillow(shape, size, resize, resample):
    preprocessing = DRAWINGS.replace(size=size, resize=resize, resample=resample)
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for source_image in (Image.fromarray(noise), Image.fromarray(noise > 127)):  # the second overshoots 0 and 255
        images = read_rotations(encode_image(source_image, "PNG"), preprocessing, ROTATIONS)
        for rotation, image in zip(ROTATIONS, images, strict=True):
            expected_image = source_image.convert("L").rotate(rotation, expand=True)
            assert is_intact_png(image.encoded)
            assert (image.width, image.height) == expected_image.size
            np.testing.assert_array_equal(imagecodecs.png_decode(image.encoded), expected_image)
            np.testing.assert_array_equal(image.pixels, decode_pixels(image.encoded, preprocessing))


def test_encoded_bytes_are_independent_of_the_other_rotations():
    data = encode_image(generate_drawing("character"), "PNG")
    expected = [read_image(data, DRAWINGS, rotation).encoded for rotation in ROTATIONS]
    assert [image.encoded for image in read_rotations(data, DRAWINGS, ROTATIONS)] == expected
