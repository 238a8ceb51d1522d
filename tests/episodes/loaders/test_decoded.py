"""Tests of decoding the shards once: where the images are kept, and that no location changes a batch."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from episodes.loaders import disk_cache, tar
from pipeline.utils.filesystem import get_cache_directory
from tests.helpers.loaders import (
    CPU,
    CUDA,
    FULL_AUGMENT,
    SOURCE_CROP,
    TAR_LOADERS,
    create_loader,
    create_sampler,
)
from tests.helpers.stores import GREY, RGB, make_store

SOURCE_AUGMENT = SOURCE_CROP.replace(flip=True, jitter=0.4)
DEVICES = [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def photo_store(tmp_path_factory):
    """Return a store whose larger images have several levels."""
    return make_store(tmp_path_factory.mktemp("photos"), size_range=(20, 260))


def load_images(store, name="webdataset", augment=SOURCE_AUGMENT, steps=4, **options):
    """Return the loader's description after `steps` episodes, and their images."""
    loader = create_loader(name, store, augment, **options)
    images = torch.cat([batch.images for batch in loader.batches(create_sampler(store), 0, steps, 1)])
    return loader.description, images.cpu()


def list_cache_files():
    return sorted(get_cache_directory().glob("decoded/*"))


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("name", TAR_LOADERS)
@pytest.mark.parametrize("augment", [SOURCE_AUGMENT, FULL_AUGMENT], ids=["source", "pixels"])
@pytest.mark.parametrize("preprocessing", [RGB, GREY.replace(fit="pad")], ids=["rgb", "grey"])
def test_decoded_images_give_the_streamed_batches(photo_store, monkeypatch, name, augment, preprocessing, device):
    options = {"preprocessing": preprocessing, "device": device}
    description, actual = load_images(photo_store, name, augment, **options)
    assert description == f"{name}, decoded once, {'memory-mapped' if device == CPU else 'resident on cuda'}"
    monkeypatch.setattr(tar, "MIN_READS_PER_IMAGE", math.inf)
    description, expected = load_images(photo_store, name, augment, **options)
    assert "decoding on" in description
    assert torch.equal(actual, expected)


def test_a_short_run_streams_and_its_resumed_end_does_not(photo_store):
    assert "decoding on" in load_images(photo_store, steps=3)[0]  # 60 reads of 48 images
    assert not list_cache_files()
    loader = create_loader("webdataset", photo_store, SOURCE_AUGMENT)
    loader.batches(create_sampler(photo_store), first=3, steps=1, per_step=1)
    assert "decoded once" in loader.description


def test_repeated_passes_over_rows_decode_once(photo_store):
    loader = create_loader("webdataset", photo_store)
    passes = [torch.cat(list(loader.images(loader.rows[::-1], 7))) for _ in range(2)]
    assert "decoded once" in loader.description
    assert torch.equal(*passes)


def test_unaugmented_rows_are_unaffected_by_decoded_source_images(photo_store):
    loader = create_loader("webdataset", photo_store, SOURCE_AUGMENT)
    loader.batches(create_sampler(photo_store), 0, 10, 1)
    rows = np.array([5, 0, 47])
    assert torch.equal(next(loader.images(rows, 3)), next(create_loader("zarr", photo_store).images(rows, 3)))


def test_simultaneous_and_later_loaders_share_one_decoding(photo_store, monkeypatch):
    calls = []
    generate_chunks = tar.TarLoader._generate_chunks
    monkeypatch.setattr(tar.TarLoader, "_generate_chunks", lambda *args: calls.append(1) or generate_chunks(*args))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: load_images(photo_store)[1], range(3)))
    load_images(photo_store, preprocessing=RGB.replace(size=16, resize=16, resample="bicubic"))
    assert len(calls) == len(list_cache_files()) == 1
    assert all(torch.equal(images, results[0]) for images in results)


def test_other_shards_splits_or_pixels_get_another_file(photo_store, store):
    load_images(photo_store)
    load_images(store)
    load_images(photo_store, steps=6, splits=["train", "val"])
    load_images(photo_store, preprocessing=GREY)
    for resample in ("lanczos", "bilinear"):
        load_images(photo_store, augment=FULL_AUGMENT, preprocessing=RGB.replace(resample=resample))
    assert len(list_cache_files()) == 6


@pytest.mark.parametrize("corrupt", [lambda data: data[:-5], lambda data: data[:9] + bytes([data[9] ^ 1]) + data[10:]])
def test_a_corrupt_file_is_decoded_again(photo_store, corrupt):
    _, expected = load_images(photo_store)
    [path] = list_cache_files()
    content = path.read_bytes()
    path.write_bytes(corrupt(content))
    assert torch.equal(load_images(photo_store)[1], expected)
    assert path.read_bytes() == content


def test_an_interrupted_decoding_leaves_no_file(photo_store, monkeypatch):
    def generate_chunks(*_):
        yield b"pixels"
        raise KeyboardInterrupt

    monkeypatch.setattr(tar.TarLoader, "_generate_chunks", generate_chunks)
    with pytest.raises(KeyboardInterrupt):
        load_images(photo_store)
    assert not list_cache_files()


def test_without_room_the_images_stay_in_memory_or_are_streamed(photo_store, monkeypatch, tmp_path):
    _, expected = load_images(photo_store)
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEWSHARD_CACHE", str(tmp_path / "file" / "cache"))
    results = [load_images(photo_store)]
    monkeypatch.setenv("FEWSHARD_CACHE", str(tmp_path / "full"))
    monkeypatch.setattr(disk_cache, "MAX_DISK_FRACTION", 0)
    results.append(load_images(photo_store))
    monkeypatch.setattr(disk_cache, "MAX_MEMORY_FRACTION", 0)
    results.append(load_images(photo_store))
    assert [text.rpartition(", ")[2] for text, _ in results] == ["in memory", "in memory", "decoding on the CPU"]
    assert all(torch.equal(images, expected) for _, images in results)


@pytest.mark.parametrize("augment", [SOURCE_AUGMENT, FULL_AUGMENT], ids=["source", "pixels"])
def test_uploaded_images_give_the_same_batch(photo_store, augment):
    pytest.importorskip("triton")
    loader = create_loader("webdataset", photo_store, augment, device=CUDA if torch.cuda.is_available() else CPU)
    loader._cache_on_device = False
    sampler = create_sampler(photo_store)
    [expected] = loader.batches(sampler, 9, 1, 1)
    loader.decoded_images.upload_pixels()
    [actual] = loader.batches(sampler, 9, 1, 1)
    assert torch.equal(actual.images, expected.images)
