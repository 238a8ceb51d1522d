"""A store that covers the edge cases of the format."""

import shutil

import pytest
from PIL import Image

from pipeline.prepare import prepare
from pipeline.store import Store, shards, writer
from tests.helpers.layouts import generate_photo, save_image, write_class_directories

SIZE = 16


@pytest.fixture(scope="session")
def chunked_store_path(tmp_path_factory):
    """A store with several chunks and shards, both encodings, uneven classes, and a short, all-zero last chunk."""
    root = tmp_path_factory.mktemp("store")
    source = write_class_directories(root / "pets", ["train/cat", "train/dog", "val/eel", "test/fox"], 4)
    save_image(generate_photo("jpeg", (30, 40)), source / "train/cat/extra.jpg")
    for index in range(5):
        save_image(Image.new("RGB", (9, 9)), source / f"test/night/{index}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "CHUNK_BYTES", 5 * SIZE * SIZE * 3)
        patch.setattr(shards, "SHARD_BYTES", 8000)
        return prepare("folder", [source], root / "store", size=SIZE, fit="squash", keep_duplicates=True).path


@pytest.fixture
def store(chunked_store_path):
    """A copy that the test may modify. It overrides the shared store in this directory."""
    return Store(shutil.copytree(chunked_store_path, "stores/pets"))
