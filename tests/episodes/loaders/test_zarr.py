"""Tests of the zarr loader."""

import torch

from tests.helpers.loaders import FULL_AUGMENT, create_loader, create_sampler


def test_device_cache_matches_memory_mapped_pixels(store, monkeypatch):
    monkeypatch.setattr("episodes.loaders.decoded.UPLOAD_CHUNK_BYTES", 10_000)
    splits = ["train", "test"]
    mapped_loader = create_loader("zarr", store, FULL_AUGMENT, splits=splits)
    cached_loader = create_loader("zarr", store, FULL_AUGMENT, splits=splits)
    cached_loader.decoded_images.upload_pixels()
    sampler = create_sampler(store, splits)
    [actual] = cached_loader.batches(sampler, first=0, steps=1, per_step=9)
    [expected] = mapped_loader.batches(sampler, first=0, steps=1, per_step=9)
    assert torch.equal(actual.images, expected.images)
    assert cached_loader.decoded_images.is_uploaded
    assert mapped_loader.description == "zarr, memory-mapped"
