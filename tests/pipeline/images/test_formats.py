"""Tests of the supported formats and the size limits."""

import struct
import sys
import zlib
from pathlib import Path

import pytest
from PIL import Image

from pipeline.images import formats
from pipeline.images.codec import read_image
from tests.helpers.image_files import PHOTO, SQUASHED_RGB
from tests.helpers.layouts import encode_image
from tests.helpers.subprocesses import run_python

HEIC_DATA = encode_image(PHOTO, "HEIF", quality=-1, chroma=444)


def encode_empty_png(width, height):
    """Return a PNG that declares RGBA pixels and contains none, so that decoding it would raise a different error."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def test_eps_is_not_opened():
    with pytest.raises(Image.UnidentifiedImageError):
        read_image(encode_image(PHOTO, "EPS"), SQUASHED_RGB)


def test_image_over_max_pixels_is_rejected(monkeypatch):
    monkeypatch.setattr(formats, "MAX_PIXELS", 1000)
    with pytest.raises(ValueError, match="over the limit"):
        read_image(encode_image(PHOTO), SQUASHED_RGB)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(15_800, 15_800), (100_000_000, 1), (1, 70_000)])
def test_oversized_png_is_rejected_from_its_header(size):
    with pytest.raises(ValueError, match="over the limit"):
        read_image(encode_empty_png(*size), SQUASHED_RGB)


def test_jpeg_over_pillow_limit_is_read_and_the_limit_is_restored(monkeypatch):
    data = encode_image(PHOTO, "JPEG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(data, SQUASHED_RGB).encoded == data
    assert Image.MAX_IMAGE_PIXELS == 100


def test_import_and_decoding_change_no_pillow_setting():
    Path("photo.heic").write_bytes(HEIC_DATA)
    script = """
import pathlib, warnings
from PIL import Image

def get_settings():
    return Image.MAX_IMAGE_PIXELS, set(Image.OPEN), [entry for entry in warnings.filters if "PIL" in str(entry)]

Image.init()
expected = get_settings()
import pipeline.prepare
from pipeline.images.formats import open_image
assert open_image(pathlib.Path("photo.heic").read_bytes()).size == (40, 30)
assert get_settings() == expected
"""
    assert run_python(script) == 0


def test_heic_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match=r"\.\[heif\]"):
        read_image(HEIC_DATA, SQUASHED_RGB)
