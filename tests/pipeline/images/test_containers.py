"""Tests of JPEG and PNG files with a malformed structure."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import fewshard
from pipeline.images.codec import read_image
from pipeline.store.manifest import SPLITS
from tests.helpers.image_files import IMAGE_NAMES, PADDED_RGB
from tests.helpers.layouts import encode_image, generate_photo, save_image
from tests.helpers.stores import RGB


def insert_stray_jpeg_bytes(data):
    offset = data.index(b"\xff\xc4")
    return data[:offset] + b"\x00\x01\xff\x00" + data[offset:]


def remove_jpeg_end_marker(data):
    return data[:-2]


def remove_png_end_chunk(data):
    return data[:-12]


def corrupt_png_checksum(data):
    return data[:-13] + bytes([data[-13] ^ 1]) + data[-12:]


CORRUPTIONS = {
    "0.png": remove_png_end_chunk,
    "1.jpg": insert_stray_jpeg_bytes,
    "2.png": corrupt_png_checksum,
    "3.jpg": remove_jpeg_end_marker,
}


@pytest.mark.parametrize("resample", ["lanczos", "bilinear"])
def test_loaders_agree_on_repaired_files(resample):
    pytest.importorskip("nvidia.dali")
    for index, name in enumerate(IMAGE_NAMES):
        suffix = "jpg" if index % 2 else "png"
        save_image(generate_photo(name, (20 + 3 * index, 95 - 3 * index)), Path("clean", f"{name}.{suffix}"))
    shutil.copytree("clean", "malformed")
    for directory in Path("malformed").iterdir():
        for file_name, corrupt_data in CORRUPTIONS.items():
            path = directory / file_name
            path.write_bytes(corrupt_data(path.read_bytes()))

    store = fewshard.prepare("folder", "malformed", size=24, resample=resample)
    assert store.fingerprint == fewshard.prepare("folder", "clean", size=24, resample=resample).fingerprint
    options = {"way": 2, "shot": 1, "query": 3, "steps": 1, "augment": {"flip": True}}
    for split in SPLITS:
        expected = next(fewshard.episodes(store, split, loader="zarr", **options))
        for loader in ("webdataset", "dali"):
            batch = next(fewshard.episodes(store, split, loader=loader, **options))
            errors = (batch.images - expected.images).abs() * 255 * max(RGB.std)  # in 8-bit levels
            assert errors.mean() < 0.3
            assert errors.max() < 12


@pytest.mark.parametrize("is_progressive", [False, True])
def test_jpeg_that_lacks_more_than_its_end_marker_is_rejected(is_progressive):
    data = encode_image(Image.effect_noise((32, 32), 60), "JPEG", progressive=is_progressive)
    for missing_bytes in (1, 2):
        assert read_image(data[:-missing_bytes], PADDED_RGB).encoded == data
    for missing_bytes in range(5, 40):
        with pytest.raises(ValueError, match="truncated"):
            read_image(data[:-missing_bytes], PADDED_RGB)
