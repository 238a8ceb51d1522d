"""Tests that a verification record skips the hashing only of an unchanged file."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from pipeline.store import Store, verification
from pipeline.utils.errors import FewshardError

CHUNK_NAME = "images.zarr/images/c/0/0/0/0"


@pytest.fixture
def compute_digest(monkeypatch):
    """Record files of any size and age, and return a mock that counts the hashed files."""
    monkeypatch.setattr(verification, "MIN_RECORDED_BYTES", 0)
    monkeypatch.setattr(verification, "MIN_FILE_AGE_SECONDS", -1)
    mock = Mock(wraps=verification.compute_file_digest)
    monkeypatch.setattr(verification, "compute_file_digest", mock)
    return mock


def verify_chunk(store):
    Store(store.path).get_verified_path(CHUNK_NAME)


def test_unchanged_file_is_hashed_once(store, compute_digest):
    verify_chunk(store)
    verify_chunk(store)
    assert compute_digest.call_count == 1


@pytest.mark.parametrize(("limit", "value"), [("MIN_FILE_AGE_SECONDS", 3e9), ("MAX_RECORD_AGE_SECONDS", 0)])
def test_new_file_or_expired_record_is_hashed_again(store, compute_digest, monkeypatch, limit, value):
    monkeypatch.setattr(verification, limit, value)
    verify_chunk(store)
    verify_chunk(store)
    assert compute_digest.call_count == 2


def test_write_that_restores_size_and_mtime_is_detected(store, compute_digest):
    verify_chunk(store)
    path = store.path / CHUNK_NAME
    status = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the fixture disables the guard against coarse timestamps
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(FewshardError, match="has changed"):
        verify_chunk(store)


def test_verify_hashes_recorded_files_and_deletes_wrong_records(store, compute_digest):
    store.verify()
    compute_digest.return_value = "a digest that changed with no write"
    with pytest.raises(FewshardError, match="has changed"):
        store.verify()
    with pytest.raises(FewshardError, match="has changed"):
        verify_chunk(store)


def test_unwritable_cache_directory_is_ignored(store, compute_digest, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("FEWSHARD_CACHE", "file")
    verify_chunk(store)
    verify_chunk(store)
    assert compute_digest.call_count == 2
