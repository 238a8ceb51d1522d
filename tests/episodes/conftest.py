"""Stores for the tests of the episodes package, beside the shared `store`."""

import shutil

import pytest

import fewshard
from tests.helpers.stores import GREY, RGB, make_store


@pytest.fixture(scope="session")
def presized_store(tmp_path_factory):
    """Return a store whose source images already have the preprocessing's size."""
    return make_store(tmp_path_factory.mktemp("presized"), size_range=(RGB.size, RGB.size))


@pytest.fixture(scope="session")
def grey_store(tmp_path_factory):
    """Return a single-channel store of the same source images as `store`."""
    return make_store(tmp_path_factory.mktemp("grey"), preprocessing=GREY)


@pytest.fixture
def default_store(store):
    """Return a copy of `store` under stores/, which commands use by default and which a test may delete."""
    return fewshard.open_store(shutil.copytree(store.path, "stores/default"))


@pytest.fixture
def small_shards(monkeypatch):
    """Make a few episodes span several shards."""
    monkeypatch.setattr("pipeline.store.shards.SHARD_BYTES", 150_000)
