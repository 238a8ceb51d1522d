"""Tests of stores and episode files that are opened by URL, against a web server on loopback."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fewshard
from pipeline.utils.errors import FewshardError
from tests.helpers.faults import compute_digests
from tests.helpers.stores import make_store


@pytest.fixture
def store_url(store, web):
    fewshard.push(store, web.root / "blobs")
    return f"{web.url}/blobs"


@pytest.mark.parametrize("status", ["403", "404", "410"])
def test_withdrawn_store_is_not_served_from_the_cache(store, web, store_url, status):
    fewshard.open_store(store_url)
    web.faults = ["503", status]
    assert fewshard.open_store(store_url).fingerprint == store.fingerprint
    with pytest.raises(FewshardError, match=status):
        fewshard.open_store(store_url)


def test_cache_fetches_only_required_files_and_then_works_offline(store, web, store_url, capsys):
    fewshard.freeze(store, out=web.root / "test.npz", way=2, shot=1, query=1)
    episodes_url = f"{web.url}/test.npz"
    checkpoint = fewshard.train(store_url, method="protonet", steps=2).checkpoint
    expected = fewshard.evaluate(checkpoint, frozen=episodes_url).accuracies
    fetched_paths = [path for path, *_ in web.requests if not path.endswith(("manifest.json", "test.npz"))]
    assert fetched_paths == ["/blobs/images.zarr/images/c/0/0/0/0", "/blobs/digests.bin"]

    next(Path("cache").rglob("c/0/0/0/0")).write_bytes(b"corrupt")
    assert fewshard.evaluate(checkpoint, frozen=episodes_url).accuracies == expected

    web.shutdown()
    web.server_close()
    assert fewshard.evaluate(checkpoint, frozen=episodes_url).accuracies == expected
    assert "Using the cached copy" in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(fewshard.open_store(store_url))).fingerprint == store.fingerprint


def test_new_store_at_an_old_url_is_cached_separately(store, web):
    for published_store in (store, make_store(Path("other"), seed=1)):
        shutil.rmtree(web.root / "blobs", ignore_errors=True)
        fewshard.push(published_store, web.root / "blobs")
        cached_store = fewshard.open_store(f"{web.url}/blobs")
        cached_store.verify()
        assert compute_digests(cached_store.path) == compute_digests(published_store.path)


def test_processes_share_the_cache_and_fetch_each_file_once(store, web, store_url):
    command = [sys.executable, Path(fewshard.__file__).with_name("cli.py"), "verify", store_url]
    processes = [subprocess.Popen(command) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    fetched_names = [path.removeprefix("/blobs/") for path, *_ in web.requests if "manifest" not in path]
    assert sorted(fetched_names) == sorted(store.manifest.files)
