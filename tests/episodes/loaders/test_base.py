"""Tests of the behaviour that all loaders have in common."""

import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import fewshard
from episodes.sampler import ClassBatchSampler
from pipeline.store import Store
from pipeline.utils.errors import FewshardError
from tests.helpers.loaders import (
    AUGMENTS,
    CUDA,
    FULL_AUGMENT,
    assert_pixels_close,
    convert_to_pixel_values,
    create_loader,
    create_sampler,
    load_pixel_values,
    parametrize_loaders,
)
from tests.helpers.stores import RGB


def read_stored_pixels(store, rows):
    """Read `rows` of the pixel array of `store` with the zarr library."""
    return torch.from_numpy(zarr.open_array(store.path / "images.zarr/images", mode="r")[:][rows])


@parametrize_loaders
def test_batch_matches_sampled_episodes(presized_store, name):
    sampler = create_sampler(presized_store)
    episodes = sampler.sample_episodes(5, 3)
    [batch] = create_loader(name, presized_store).batches(sampler, first=5, steps=1, per_step=3)
    expected_pixels = read_stored_pixels(presized_store, episodes.rows)
    assert_pixels_close(convert_to_pixel_values(batch.images, RGB), expected_pixels, max_error=0.001)
    assert batch.images.dtype == torch.float32
    assert batch.images.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)
    assert batch.rows.tolist() == episodes.rows.tolist()
    assert batch.labels.tolist() == episodes.labels.tolist()
    assert batch.classes.tolist() == episodes.classes.tolist()
    assert batch.support.shape == (3, 4, 2, 3, 24, 24)
    assert batch.query.shape == (3, 12, 3, 24, 24)
    assert torch.equal(torch.cat([batch.support.flatten(1, 2), batch.query], 1), batch.images)
    assert (batch.support_labels == torch.arange(4)[:, None]).all()
    assert batch.query_labels.tolist() == episodes.labels[:, 8:].tolist()


@parametrize_loaders
def test_images_yields_rows_in_order_without_augmentation(presized_store, name):
    rows = np.array([90, 3, 3, 47, 72, 0, 95])
    loader = create_loader(name, presized_store, FULL_AUGMENT, splits=["test", "train"])
    batches = list(loader.images(rows, batch=3))
    assert [len(images) for images in batches] == [3, 3, 1]
    actual = convert_to_pixel_values(torch.cat(batches), RGB)
    assert_pixels_close(actual, read_stored_pixels(presized_store, rows), max_error=0.001)


@parametrize_loaders
def test_episodes_are_independent_of_step_size_and_chunk_size(store, name, monkeypatch):
    loader = create_loader(name, store, FULL_AUGMENT)
    for sampler in (create_sampler(store), ClassBatchSampler(store, ["train"], 20, 0)):
        [expected] = loader.batches(sampler, first=0, steps=1, per_step=12)
        with monkeypatch.context() as patch:
            patch.setattr("episodes.loaders.base.CHUNK_IMAGES", 130)
            batches = list(loader.batches(sampler, first=2, steps=5, per_step=2))
        images = torch.cat([batch.images for batch in batches])
        torch.testing.assert_close(images, expected.images[2:], atol=1e-5, rtol=0)
        assert torch.equal(torch.cat([batch.labels for batch in batches]), expected.labels[2:])


@pytest.mark.gpu
@parametrize_loaders
@pytest.mark.parametrize("augment_name", AUGMENTS)
def test_cuda_matches_cpu(store, name, augment_name):
    actual = load_pixel_values(name, store, AUGMENTS[augment_name], device=CUDA)
    expected = load_pixel_values("zarr", store, AUGMENTS[augment_name])
    if name == "dali":
        assert_pixels_close(actual, expected, max_error=24, mean_error=1.5)
    else:
        assert_pixels_close(actual, expected, max_error=0.1, mean_error=0.01)


def test_autocast_does_not_affect_augmentation(store):
    with torch.autocast("cpu", torch.bfloat16):
        actual = load_pixel_values("zarr", store, FULL_AUGMENT)
    assert torch.equal(actual, load_pixel_values("zarr", store, FULL_AUGMENT))


@parametrize_loaders
def test_open_loader_rejects_corrupt_file(store, tmp_path, name):
    store_directory = shutil.copytree(store.path, tmp_path / "copy")
    path = store_directory / ("images.zarr/images/c/0/0/0/0" if name == "zarr" else "shards/train-000000.tar")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(FewshardError, match="has changed"):
        create_loader(name, Store(store_directory))


@parametrize_loaders
def test_background_errors_propagate_and_close_stops_threads(store, grey_store, name):
    loader = create_loader(name, store)
    initial_threads = set(threading.enumerate())
    with pytest.raises(FewshardError, match="opened for train"):
        next(loader.batches(create_sampler(store, ["val"]), first=0, steps=9, per_step=1))
    with pytest.raises(FewshardError, match="rows -1, 48, 1000"):
        next(loader.images(np.array([-1, 0, 48, 1000]), batch=2))
    with pytest.raises(FewshardError, match="differs from the loader's store"):
        next(loader.batches(create_sampler(grey_store), first=0, steps=1, per_step=1))
    assert list(loader.batches(create_sampler(store), first=0, steps=0, per_step=1)) == []

    batches = loader.batches(create_sampler(store), first=0, steps=10**9, per_step=1)
    next(batches)
    assert set(threading.enumerate()) - initial_threads
    batches.close()
    assert not set(threading.enumerate()) - initial_threads


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@parametrize_loaders
def test_process_exits_on_sigint_with_open_generators(store, name):
    code = f"""
import signal
import torch
from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.sampler import ClassBatchSampler
from pipeline.store import Store

signal.signal(signal.SIGINT, signal.default_int_handler)
store = Store({str(store.path)!r})
loader = open_loader({name!r}, store, ["train"], store.preprocessing, Augment(), torch.device("cpu"))
idle_batches = loader.batches(ClassBatchSampler(store, ["train"], 8, 0), 0, 10**9, 1)
active_batches = loader.batches(ClassBatchSampler(store, ["train"], 8, 0), 0, 10**9, 1)
next(idle_batches)
next(active_batches)
print("ready", flush=True)
for batch in active_batches:
    pass
"""
    project_root = Path(fewshard.__file__).parent
    with subprocess.Popen([sys.executable, "-c", code], cwd=project_root, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=30) == -signal.SIGINT
        finally:
            process.kill()
