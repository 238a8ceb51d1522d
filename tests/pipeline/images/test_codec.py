"""Tests of decoding, orienting, resizing and re-encoding."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

import fewshard
from pipeline.images.codec import decode_pixels, read_image, read_rotations
from pipeline.images.formats import DECODE_ERRORS
from pipeline.utils.errors import FewshardError
from tests.helpers.image_files import (
    PADDED_RGB,
    PHOTO,
    SQUASHED_RGB,
    compute_mean_error,
    decode_rgb,
    open_encoded_image,
)
from tests.helpers.layouts import encode_image, generate_photo

GREY_PHOTO = PHOTO.convert("L")
WHITE_IMAGE = Image.new("RGB", (4, 4), "white")
# Each file's bytes, and the image that it must decode to.
FILE_VARIANTS = {
    "tiff": (encode_image(PHOTO, "TIFF"), PHOTO),
    "bmp": (encode_image(PHOTO, "BMP"), PHOTO),
    "webp": (encode_image(PHOTO, "WEBP", lossless=True), PHOTO),
    "gif": (encode_image(GREY_PHOTO, "GIF"), GREY_PHOTO),
    "palette": (encode_image(PHOTO.quantize()), PHOTO.quantize()),
    "progressive": (encode_image(PHOTO, "JPEG", progressive=True, quality=100, subsampling=0), PHOTO),
    "avif": (encode_image(PHOTO, "AVIF", quality=100, subsampling="4:4:4"), PHOTO),
    "heic": (encode_image(PHOTO, "HEIF", quality=-1, chroma=444), PHOTO),
    "floats": (encode_image(Image.fromarray(np.asarray(GREY_PHOTO, np.float32) / 255), "TIFF"), GREY_PHOTO),
    "grey and alpha": (encode_image(GREY_PHOTO.convert("LA")), GREY_PHOTO),
    "one bit": (encode_image(GREY_PHOTO.convert("1")), GREY_PHOTO.convert("1")),
    "sixteen bit": (encode_image(Image.fromarray(np.asarray(GREY_PHOTO, np.uint16) * 257)), GREY_PHOTO),
    "cmyk": (encode_image(PHOTO.convert("CMYK"), "JPEG", quality=100), PHOTO),
    "transparent": (encode_image(Image.new("RGBA", (4, 4))), WHITE_IMAGE),
    "colour key": (encode_image(Image.new("RGB", (4, 4)), transparency=(0, 0, 0)), WHITE_IMAGE),
}
LOSSY_VARIANTS = ("cmyk", "progressive", "avif", "heic")


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(("image_format", "extension"), [("JPEG", "jpg"), ("PNG", "png")])
@pytest.mark.parametrize("source_image", [PHOTO, GREY_PHOTO])
def test_8_bit_jpeg_or_png_is_not_reencoded(source_image, image_format, extension):
    data = encode_image(source_image, image_format)
    image = read_image(data, SQUASHED_RGB)
    assert (image.encoded, image.extension, image.width, image.height) == (data, extension, 40, 30)
    expected = open_encoded_image(data).convert("RGB").resize((16, 16), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(image.pixels, expected)


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_other_files_are_converted_to_8_bit_grey_or_rgb(variant):
    data, expected = FILE_VARIANTS[variant]
    image = read_image(data, SQUASHED_RGB)
    assert open_encoded_image(image.encoded).mode in ("L", "RGB")
    tolerance = 1 if variant in LOSSY_VARIANTS else 0
    assert compute_mean_error(decode_rgb(image.encoded), expected.convert("RGB")) <= tolerance


def test_loaders_agree_on_every_file_variant():
    pytest.importorskip("nvidia.dali")
    for class_directory in ("train/a", "train/b", "val/c"):
        Path("variants", class_directory).mkdir(parents=True)
        for variant, (data, _) in FILE_VARIANTS.items():
            Path("variants", class_directory, f"{variant}.jpg").write_bytes(data)
    store = fewshard.prepare("folder", "variants", size=24, keep_duplicates=True)
    options = {"way": 2, "shot": 1, "query": len(FILE_VARIANTS) - 1, "steps": 1}
    expected = next(fewshard.episodes(store, loader="zarr", **options))
    for loader in ("webdataset", "dali"):
        batch = next(fewshard.episodes(store, loader=loader, **options))
        assert (batch.images - expected.images).abs().mean(dim=(2, 3, 4)).max() < 0.03  # under 2 levels of 255


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(image_format, orientation):
    data = encode_image(PHOTO, image_format, exif=create_exif(orientation))
    image = read_image(data, SQUASHED_RGB)
    np.testing.assert_array_equal(decode_rgb(image.encoded), ImageOps.exif_transpose(open_encoded_image(data)))
    assert open_encoded_image(image.encoded).getexif().get(ExifTags.Base.Orientation, 1) == 1


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "WEBP"])
def test_portrait_orientation_is_applied_once_in_phone_formats(image_format):
    data = encode_image(PHOTO, image_format, exif=create_exif(6).tobytes(), quality=95)
    image = read_image(data, SQUASHED_RGB)
    assert compute_mean_error(decode_rgb(image.encoded), np.rot90(PHOTO, -1)) < 8


def test_malformed_exif_tag_is_ignored():
    exif = create_exif(6)
    exif[ExifTags.Base.Make] = "abc"
    malformed_exif = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a")  # the text becomes the XResolution tag
    image = read_image(encode_image(PHOTO, "JPEG", exif=malformed_exif), SQUASHED_RGB)
    assert decode_rgb(image.encoded).shape == (40, 30, 3)


def test_rotations_are_anticlockwise_and_at_full_resolution():
    data = encode_image(generate_photo("large", (200, 160)), "JPEG")
    for rotation_count, image in enumerate(read_rotations(data, SQUASHED_RGB, [0, 90, 180, 270])):
        np.testing.assert_array_equal(decode_rgb(image.encoded), np.rot90(open_encoded_image(data), rotation_count))


def test_large_image_is_downscaled_for_the_shard():
    source_image = generate_photo("huge", (3000, 2100))
    jpeg_data = encode_image(source_image, "JPEG")
    from_jpeg = read_image(jpeg_data, SQUASHED_RGB)
    from_bmp = read_image(encode_image(source_image, "BMP"), SQUASHED_RGB)
    for image in (from_jpeg, from_bmp):
        assert (image.extension, image.width, image.height) == ("jpg", 1500, 1050)
    assert compute_mean_error(from_jpeg.pixels, source_image.resize((16, 16), Image.Resampling.LANCZOS)) < 1
    np.testing.assert_array_equal(decode_pixels(from_jpeg.encoded, SQUASHED_RGB), from_jpeg.pixels)
    assert read_image(jpeg_data, SQUASHED_RGB.replace(resize=1100)).height == 2100  # never below `resize`


def test_small_image_is_not_upscaled_for_the_shard():
    image = read_image(encode_image(generate_photo("small", (5, 3)), "BMP"), SQUASHED_RGB)
    assert decode_rgb(image.encoded).shape == (3, 5, 3)
    assert image.pixels.shape == (16, 16, 3)


@pytest.mark.parametrize("size", [(90, 60), (61, 97), (50, 50)])
def test_crop_fit_matches_torchvision(size):
    from torchvision.transforms import InterpolationMode, functional

    source_image = generate_photo("crop", size)
    expected = functional.center_crop(functional.resize(source_image, 24, InterpolationMode.BILINEAR), 16)
    preprocessing = SQUASHED_RGB.replace(resize=24, fit="crop", resample="bilinear")
    pixels = read_image(encode_image(source_image), preprocessing).pixels
    np.testing.assert_allclose(pixels.astype(float), expected, atol=1)


@pytest.mark.parametrize("size", [(90, 30), (40, 120), (24, 24), (600, 1)])
def test_pad_fit_matches_pillow(size):
    source_image = generate_photo("oblong", size)
    pixels = read_image(encode_image(source_image), PADDED_RGB).pixels
    if min(size) == 1:  # Pillow would round the height to 0
        assert (pixels != PADDED_RGB.fill_color).any(axis=(1, 2)).sum() == 1
    else:
        expected = ImageOps.pad(source_image, (24, 24), Image.Resampling.LANCZOS, PADDED_RGB.fill_color)
        assert np.array_equal(pixels, expected)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    image_format=st.sampled_from(["JPEG", "PNG", "BMP"]),
    rotation=st.sampled_from([0, 90]),
    box=st.sampled_from([None, (0, 0, 280.4, 290)]),
    fit=st.sampled_from(["squash", "crop"]),
    resample=st.sampled_from(["nearest", "lanczos"]),
)
def test_row_equals_its_resized_shard_sample(size, image_format, rotation, box, fit, resample):
    preprocessing = SQUASHED_RGB.replace(fit=fit, resample=resample)
    image = read_image(encode_image(generate_photo("any", size), image_format), preprocessing, rotation, box)
    assert decode_rgb(image.encoded).shape == (image.height, image.width, 3)
    np.testing.assert_array_equal(decode_pixels(image.encoded, preprocessing), image.pixels)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "HEIF"])
def test_truncated_file_is_rejected(image_format):
    data = encode_image(PHOTO, image_format)
    for length in range(0, len(data) - 40, 37):
        with pytest.raises(DECODE_ERRORS):
            read_image(data[:length], SQUASHED_RGB)


def test_box_outside_the_image_is_rejected():
    with pytest.raises(ValueError, match="outside the 40 x 30 image"):
        read_image(encode_image(PHOTO), SQUASHED_RGB, box=(50, 0, 60, 10))


def test_resize_below_size_is_rejected():
    with pytest.raises(FewshardError, match="cannot be below size"):
        SQUASHED_RGB.replace(resize=8)
