"""Downloads, against an HTTP server on loopback that injects faults."""

import dataclasses
import gzip
import hashlib
import random
import socket
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from pipeline.prepare import prepare
from pipeline.remote import open_remote, transfer
from pipeline.remote.store_files import read_document
from pipeline.sources import DATASETS
from pipeline.sources.download import Download, fetch_downloads
from pipeline.utils.errors import FewshardError
from tests.helpers import layouts
from tests.helpers.servers import start_web_server

BODY = random.Random(0).randbytes(10_000)
CACHE_PATH = Path("cache/downloads/file.bin")


@pytest.fixture
def server(web, monkeypatch):
    (web.root / "file.bin").write_bytes(BODY)
    monkeypatch.setenv("FEWSHARD_MIRROR", web.url)
    return web


def get_request_offsets(server):
    return [offset for _, offset, _ in server.requests]


def fetch_test_file(server, *paths):
    urls = tuple(f"{server.url}/{path}" for path in paths or ["file.bin"])
    download = Download(urls, len(BODY), "sha256", hashlib.sha256(BODY).hexdigest())
    (path,) = fetch_downloads((download,), Path("data"))
    return path.read_bytes()


@pytest.mark.parametrize("sends_length", [True, False])
@pytest.mark.parametrize(
    ("faults", "expected_offsets"),
    [
        ([], [0]),
        (["drop"] * 5, [0, 1500, 3000, 4500, 6000, 7500]),
        (["drop", "no range"], [0, 1500]),
        (["503", "500"], [0, 0, 0]),
        (["drop", "502"], [0, 1500, 1500]),
        (["reset", "reset"], [0, 0, 0]),
        (["drop", *["short range"] * 4], [0, 1500, 3000, 4500, 6000, 7500]),
        (["drop", "early range"], [0, 1500]),
        (["gzip"], [0]),
        (["drop", "gzip", "gzip"], [0, 1500, 0]),
    ],
)
def test_download_retries_and_resumes_after_faults(server, faults, expected_offsets, sends_length):
    server.faults = list(faults)
    server.sends_length = sends_length
    assert fetch_test_file(server) == BODY
    assert get_request_offsets(server) == expected_offsets


@pytest.mark.parametrize("is_date", [False, True])
def test_download_waits_for_retry_after(server, is_date):
    start_time = time.monotonic()
    retry_after = formatdate(time.time() + 2, usegmt=True) if is_date else 1
    server.faults = [f"429:{retry_after}"]
    assert fetch_test_file(server) == BODY
    assert time.monotonic() - start_time >= 1


def test_retry_after_over_limit_fails_with_its_value(server):
    server.faults = ["429:86400"]
    with pytest.raises(FewshardError, match=r"429.*86,400 s"):
        fetch_test_file(server)
    assert get_request_offsets(server) == [0]


def test_connection_refused_error_is_retried(monkeypatch):
    monkeypatch.setattr(transfer, "RETRY_SECONDS", 0.5)
    Path("file.bin").write_bytes(BODY)
    with start_web_server(Path()) as server, socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        remote = open_remote(f"http://127.0.0.1:{listener.getsockname()[1]}")

        def serve_once():
            listener.listen()
            server.process_request(*listener.accept())

        timer = threading.Timer(0.3, serve_once)
        timer.daemon = True
        timer.start()
        assert read_document(remote, "file.bin") == BODY


@pytest.mark.parametrize("faults", [["gzip"], ["drop", "short range", "early range"], ["drop", "no range"]])
def test_file_of_unknown_size_is_read_completely(server, faults):
    server.faults = list(faults)
    assert read_document(open_remote(server.url), "file.bin") == BODY


def test_gzip_file_with_content_encoding_header_is_not_decoded(server):
    archive = gzip.compress(BODY)
    (server.root / "data.tgz").write_bytes(archive)
    server.faults = ["labelled gzip"]
    assert read_document(open_remote(server.url), "data.tgz") == archive


def test_credentials_follow_only_same_origin_redirects(server):
    remote = open_remote(server.url.replace("//", "//user:password@"))
    with start_web_server(server.root) as other_server:
        server.faults = ["302:/moved", f"302:{other_server.url}/file.bin"]
        assert read_document(remote, "old") == BODY
    assert [header for *_, header in server.requests] == ["Basic dXNlcjpwYXNzd29yZA=="] * 2
    assert [header for *_, header in other_server.requests] == [None]


def test_next_call_resumes_failed_download(server):
    server.faults = ["drop", "503", "503", "503"]
    with pytest.raises(FewshardError, match="503"):
        fetch_test_file(server)
    assert not CACHE_PATH.exists()
    assert fetch_test_file(server) == BODY
    assert get_request_offsets(server)[4:] == [1500]


@pytest.mark.parametrize(
    ("fault", "message"), [("html", "error page"), ("page", "error page"), ("corrupt", "checksum"), ("404", "404")]
)
def test_invalid_content_is_rejected_without_retry_or_caching(server, fault, message):
    server.faults = [fault]
    with pytest.raises(FewshardError, match=message):
        fetch_test_file(server)
    assert get_request_offsets(server) == [0]
    assert not any(layouts.read_directory_contents(Path("cache")).values())


def test_error_page_of_unknown_length_does_not_corrupt_next_download(server):
    server.faults = ["page"] * 4
    server.sends_length = False
    with pytest.raises(FewshardError):
        fetch_test_file(server)
    assert not CACHE_PATH.exists()
    assert fetch_test_file(server) == BODY


def test_cached_file_is_reused_unless_corrupt(server):
    assert fetch_test_file(server) == fetch_test_file(server) == BODY
    assert len(get_request_offsets(server)) == 1
    CACHE_PATH.write_bytes(BODY[::-1])
    assert fetch_test_file(server) == BODY
    assert len(get_request_offsets(server)) == 2


def test_download_falls_back_to_second_url(server, monkeypatch):
    monkeypatch.delenv("FEWSHARD_MIRROR")
    assert fetch_test_file(server, "gone/file.bin", "file.bin") == BODY


def test_mirror_may_be_local_directory(server, monkeypatch, tmp_path):
    Path("file.bin").write_bytes(BODY)
    monkeypatch.setenv("FEWSHARD_MIRROR", tmp_path.as_uri())
    assert fetch_test_file(server) == BODY
    assert not get_request_offsets(server)


@pytest.mark.parametrize("name", ["omniglot", "miniimagenet", "cub"])
def test_unreachable_server_fails_before_timeout_and_lists_urls_and_directory(name, monkeypatch, tmp_path):
    monkeypatch.setattr(transfer, "RETRY_SECONDS", 0)
    with socket.socket() as unused_socket:  # bound but not listening, so connections fail
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FEWSHARD_MIRROR", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        start_time = time.monotonic()
        with pytest.raises(FewshardError, match="refused") as error_info:
            prepare(name)
    assert time.monotonic() - start_time < transfer.TIMEOUT_SECONDS
    urls = [download.urls[0] for download in DATASETS[name].downloads]
    for expected in (str(tmp_path / "data"), "--source", *urls):
        assert expected in str(error_info.value)


def test_error_names_invalid_mirror(monkeypatch):
    monkeypatch.setenv("FEWSHARD_MIRROR", "downloads")
    with pytest.raises(FewshardError, match=r"downloads/CUB_200_2011\.tgz failed"):
        prepare("cub")


def test_prepare_logs_terms_before_downloading_pickles(server, monkeypatch, capsys):
    source = layouts.write_miniimagenet(Path("mini"))
    layouts.write_cache_pickles(source, server.root)
    dataset = DATASETS["miniimagenet"]
    test_downloads = []
    for download in dataset.downloads:
        data = (server.root / download.name).read_bytes()
        test_downloads.append(dataclasses.replace(download, size=len(data), digest=hashlib.md5(data).hexdigest()))
    monkeypatch.setattr(dataset, "downloads", tuple(test_downloads))
    store = prepare("miniimagenet")
    stderr = capsys.readouterr().err
    assert stderr.index("non-commercial") < stderr.index("Downloading")
    assert store.fingerprint == prepare("miniimagenet", [source], Path("from-directory")).fingerprint


def test_local_data_directory_is_used_instead_of_download(server):
    layouts.write_archive(layouts.write_cub(Path("CUB_200_2011")), Path("data/CUB_200_2011.tgz"))
    layouts.write_omniglot(Path("data"))
    layouts.write_miniimagenet(Path("data/mini-imagenet"))
    assert [len(prepare(name).classes) for name in ("cub", "omniglot", "miniimagenet")] == [5, 28, 5]
    assert not get_request_offsets(server)
