"""Tests of `push` and `pull` against a directory, and against a web server and an S3 server on loopback."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fewshard
from pipeline.remote import open_remote
from pipeline.remote.base import PermanentTransferError
from pipeline.utils.errors import FewshardError
from tests.helpers.faults import compute_digests
from tests.helpers.s3_server import SECRET
from tests.helpers.stores import make_store, rewrite_manifest

EPISODE_SHAPE = {"way": 2, "shot": 1, "query": 1}


@pytest.fixture(params=["directory", "s3", "web"])
def urls(request, tmp_path):
    """An unused location, as the address to push to and the address to pull from."""
    if request.param == "web":
        web = request.getfixturevalue("web")
        return f"{web.root}/team/blobs", f"{web.url}/team/blobs"
    root = request.getfixturevalue("bucket") if request.param == "s3" else (tmp_path / "network mount").as_uri()
    return f"{root}/team/blobs", f"{root}/team/blobs"


def assert_pull_matches(url, store):
    assert compute_digests(Path(fewshard.pull(url).target)) == compute_digests(store.path)


def test_round_trip_preserves_bytes_and_repeating_it_copies_nothing(store, urls, cli):
    push_url, pull_url = urls
    assert json.loads(cli("push", store.path, push_url, "--json")[1])["files"] == len(store.manifest.files)
    assert store.fingerprint in cli("pull", pull_url)[1]
    assert compute_digests(Path("stores/blobs")) == compute_digests(store.path)
    assert os.listdir("stores") == ["blobs"]
    assert fewshard.push(store, push_url).files == 0
    assert fewshard.pull(pull_url).files == 0


@pytest.mark.parametrize("with_images", [False, True])
def test_round_trip_of_frozen_episodes(store, urls, with_images):
    push_url, pull_url = urls
    checkpoint = fewshard.train(store, method="protonet", steps=1).checkpoint
    frozen = fewshard.freeze(store, out="original", episodes=9, with_images=with_images, **EPISODE_SHAPE)
    fewshard.push(frozen.path, push_url)
    fewshard.pull(pull_url, "copy")
    assert compute_digests(Path("copy")) == compute_digests(Path("original"))
    expected = fewshard.evaluate(checkpoint, **EPISODE_SHAPE).accuracies[:9]
    assert fewshard.evaluate(checkpoint, frozen=pull_url).accuracies == expected


def test_push_and_pull_never_replace_other_content(store, urls):
    push_url, pull_url = urls
    other_store = make_store(Path("other"), seed=1)
    fewshard.push(store, push_url)
    with pytest.raises(FewshardError, match="another store"):
        fewshard.push(other_store, push_url)
    with pytest.raises(FewshardError, match="other files"):
        fewshard.push(other_store, f"{push_url}/shards")
    for has_manifest in (True, False):
        if not has_manifest:
            (other_store.path / "manifest.json").unlink()
        expected = compute_digests(other_store.path)
        with pytest.raises(FewshardError, match="not a copy of this store"):
            fewshard.pull(pull_url, other_store.path)
        assert compute_digests(other_store.path) == expected
    assert fewshard.pull(pull_url).fingerprint == store.fingerprint


def test_interrupted_push_is_invisible_blocks_other_stores_and_resumes(store, urls, monkeypatch):
    push_url, pull_url = urls
    remote_type = type(open_remote(push_url))
    original_upload = remote_type.upload_file

    def fail_on_val_shard(remote, name, *arguments):
        if name.endswith("val-000000.tar"):
            raise PermanentTransferError("connection lost")
        original_upload(remote, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(FewshardError, match=r"val-000000\.tar.*connection lost"):
        patch.setattr(remote_type, "upload_file", fail_on_val_shard)
        fewshard.push(store, push_url)
    with pytest.raises(FewshardError, match=r"no readable manifest\.json"):
        fewshard.pull(pull_url)
    with pytest.raises(FewshardError, match="unfinished push"):
        fewshard.push(make_store(Path("other"), seed=1), push_url)
    assert 0 < fewshard.push(store, push_url).files < len(store.manifest.files) / 2
    assert_pull_matches(pull_url, store)


@pytest.mark.parametrize("limitation", ["ignores conditions", "rejects conditions", "denies deletion"])
def test_push_works_and_replaces_nothing_on_a_limited_service(store, bucket, s3_server, monkeypatch, limitation):
    monkeypatch.setattr(s3_server.app, "limitation", limitation)
    first_path = fewshard.freeze(store, out="0.npz", seed=0, **EPISODE_SHAPE).path
    second_path = fewshard.freeze(store, out="1.npz", seed=1, **EPISODE_SHAPE).path
    file_url = f"{bucket}/e.npz"
    assert fewshard.push(first_path, file_url).files == 1
    assert fewshard.push(first_path, file_url).files == 0
    with pytest.raises(FewshardError, match="another file"):
        fewshard.push(second_path, file_url)
    assert Path(fewshard.pull(file_url).target).read_bytes() == first_path.read_bytes()

    store_url = f"{bucket}/blobs"
    fewshard.push(store, store_url)
    assert fewshard.push(store, store_url).files == 0
    assert_pull_matches(store_url, store)


@pytest.mark.parametrize("is_same_store", [True, False])
@pytest.mark.parametrize("backend", ["directory", "s3", "ignores conditions"])
def test_concurrent_pushes_publish_exactly_one_store(store, bucket, s3_server, monkeypatch, backend, is_same_store):
    monkeypatch.setattr(s3_server.app, "limitation", backend)
    monkeypatch.setattr("pipeline.remote.s3.READ_BACK_SECONDS", 0.5)
    stores = [store, store if is_same_store else make_store(Path("other"), seed=1)]
    targets = [f"remote{index}" for index in range(10)] if backend == "directory" else [f"{bucket}/blobs"]
    for target in targets:
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(fewshard.push, source, target) for source in stores]
        pushed_stores = [source for source, future in zip(stores, futures, strict=True) if not future.exception()]
        assert len(pushed_stores) == (2 if is_same_store else 1)
        assert_pull_matches(target, pushed_stores[0])


def test_corrupt_store_is_neither_pushed_nor_pulled(store):
    fewshard.push(store, "remote")
    Path("remote/shards/val-000000.tar").write_bytes(bytes(store.manifest.files["shards/val-000000.tar"].size))
    for command in (fewshard.push, fewshard.pull):
        with pytest.raises(FewshardError, match=r"val-000000\.tar"):
            command("remote", "copy")
    assert not Path("copy").exists()
    assert fewshard.push(store, "remote").files == 1
    assert fewshard.pull("remote", "copy").files < len(store.manifest.files) / 2


def test_credentials_are_sent_but_never_printed_or_saved(store, web, bucket, cli):
    fewshard.push(store, web.root / "blobs")
    host = web.url.removeprefix("http://")
    web_url = f"http://someone:{SECRET}@{host}/blobs?token={SECRET}"
    results = [cli("push", store.path, f"{bucket}/blobs")]
    for url in (web_url, f"{bucket}/blobs"):
        results.append(cli("train", "--store", url, "--steps", 2))
        results.append(cli("eval", "--ckpt", "best.pt"))
    results.append(cli("pull", web_url))
    assert [exit_code for exit_code, *_ in results] == [0] * 6
    request_path, _, authorization = web.requests[0]
    assert request_path.endswith(f"?token={SECRET}")
    assert authorization.startswith("Basic ")

    invalid_urls = [
        web_url.replace("/blobs", "/no such"),
        bucket.replace("//", f"//key:{SECRET}@") + "/a",
        f"http://127.0.0.1:{SECRET}/b@{host}/c",  # the password's unescaped slash makes it parse as a port
    ]
    for url in invalid_urls:
        results.append(cli("pull", url))
        assert results[-1][0] == 1
    assert SECRET not in str(results)
    for path in Path().glob("*/**/*"):
        if path.is_file():
            assert SECRET.encode() not in path.read_bytes() + bytes(path)


def test_read_only_store_is_not_modified(store):
    store_path = Path(shutil.copytree(store.path, "read-only/store"))
    paths = [store_path.parent, *store_path.parent.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    expected_times = [path.stat().st_mtime_ns for path in paths]  # root ignores the permissions
    fewshard.evaluate(fewshard.train(store_path, steps=2).checkpoint, loader="webdataset")
    fewshard.push(store_path, "remote")
    assert [path.stat().st_mtime_ns for path in paths] == expected_times


@pytest.mark.parametrize(
    "name", ["../out", "{tmp_path}/out", "a/../../out", "a\\..\\out", "out\n", "pipe:ls", "manifest.json"]
)
def test_pull_rejects_unsafe_path_in_manifest(store, tmp_path, name):
    name = name.format(tmp_path=tmp_path)
    source = Path(shutil.copytree(store.path, "remote"))
    rewrite_manifest(source, lambda fields: fields["files"].update({name: fields["files"]["origins.json"]}))
    with pytest.raises(FewshardError, match="Cannot use"):
        fewshard.pull(source, "a/b")
    assert not Path("a").exists()


def test_pull_does_not_write_through_a_symbolic_link(store):
    fewshard.pull(store.path, "copy")
    shutil.rmtree("copy/shards")
    Path("outside").mkdir()
    Path("copy/shards").symlink_to(Path("outside").resolve())
    with pytest.raises(FewshardError, match="through a symbolic link"):
        fewshard.pull(store.path, "copy")
    assert not os.listdir("outside")
