"""Tests that a store's files are verified against its manifest."""

import re
from pathlib import Path

import pytest

from pipeline.store import Store
from pipeline.store.readers import PixelReader, SampleReader
from pipeline.utils.errors import FewshardError
from tests.helpers.layouts import read_directory_contents


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-2])


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file, Path.unlink])
def test_verify_names_any_corrupt_file(store, corrupt_file):
    store.verify()
    for name, data in read_directory_contents(store.path).items():
        corrupt_file(store.path / name)
        with pytest.raises(FewshardError, match=re.escape(name)):
            Store(store.path).verify()
        (store.path / name).write_bytes(data)


def test_missing_all_zero_chunk_is_rejected_on_opening(store):
    chunk_path = store.path / "images.zarr/images/c/4/0/0/0"
    assert not any(chunk_path.read_bytes())
    chunk_path.unlink()
    with pytest.raises(FewshardError, match="c/4/0/0/0 is missing"):
        Store(store.path)


@pytest.mark.parametrize(
    ("reader_type", "name"),
    [
        (PixelReader, "images.zarr/images/c/0/0/0/0"),
        (SampleReader, "shards/train-000001.tar"),
        (SampleReader, "shards/train-000000.idx"),
    ],
)
def test_file_is_hashed_before_its_first_use(store, reader_type, name):
    flip_bit(store.path / name)
    reader_type(store, ["test"])
    with pytest.raises(FewshardError, match=f"{name} has changed"):
        reader_type(store, ["train"])
