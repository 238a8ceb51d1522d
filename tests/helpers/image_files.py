"""Sample images and files for the tests of decoding."""

import io

import numpy as np
import pillow_heif
from PIL import Image

from pipeline.images.preprocessing import Preprocessing
from tests.helpers.layouts import generate_photo
from tests.helpers.stores import RGB

pillow_heif.register_heif_opener()  # so that the tests can write HEIF files

SQUASHED_RGB = Preprocessing(size=16, resize=16, channels=3, mean=(0, 0, 0), std=(1, 1, 1))
PADDED_RGB = RGB.replace(color_profiles=True, fit="pad")  # the defaults for a user's own images
PHOTO = generate_photo("photo", (40, 30))
IMAGE_NAMES = [f"{class_name}/{index}" for class_name in "abcdef" for index in range(4)]


def open_encoded_image(data):
    """Open the file `data` with Pillow alone."""
    return Image.open(io.BytesIO(data))


def decode_rgb(data):
    """Decode the file `data` with Pillow alone, to uint8 [height, width, 3]."""
    return np.asarray(open_encoded_image(data).convert("RGB"))


def compute_mean_error(actual, expected):
    """Return the mean absolute difference between the images `actual` and `expected`, in levels."""
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()
