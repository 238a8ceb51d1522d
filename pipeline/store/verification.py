"""Records of files that matched their digests, so that a later process need not hash an unchanged file again."""

import os
import time
from contextlib import suppress
from pathlib import Path

from pipeline.utils.checksums import compute_file_digest, compute_json_digest
from pipeline.utils.filesystem import get_cache_directory

MIN_RECORDED_BYTES = 2**20  # a smaller file is hashed in under a millisecond
# Timestamps are as coarse as 2 s, so a second write to a newer file might leave them unchanged.
MIN_FILE_AGE_SECONDS = 5
# A failing disk changes no metadata, so every file is hashed again after this time.
MAX_RECORD_AGE_SECONDS = 24 * 3600


def matches_digest(path: Path, sha256: str, use_record: bool) -> bool:
    """Return whether the file `path` has the digest `sha256`, and record a match.

    With `use_record`, the file is not hashed if its metadata equal those of a recent record.
    """
    status = path.stat()
    key = _format_key(status, sha256)
    record_path = get_cache_directory() / "verified" / compute_json_digest(str(path.resolve()))[:32]
    if use_record and _has_record(record_path, key):
        return True
    is_recordable = _is_recordable(status)  # before hashing, which takes time
    is_match = compute_file_digest(path) == sha256
    with suppress(OSError):  # without a writable cache directory, every process hashes the file
        if not is_match:
            record_path.unlink(missing_ok=True)
        elif is_recordable:  # a write during the hashing has changed the ctime, so `key` never matches again
            record_path.parent.mkdir(parents=True, exist_ok=True)
            record_path.write_bytes(key)  # a partial record matches no key
    return is_match


def _format_key(status: os.stat_result, sha256: str) -> bytes:
    return f"{sha256} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}\n".encode()


def _has_record(record_path: Path, key: bytes) -> bool:
    try:
        age_seconds = abs(time.time() - record_path.stat().st_mtime)
        return age_seconds < MAX_RECORD_AGE_SECONDS and record_path.read_bytes() == key
    except OSError:
        return False


def _is_recordable(status: os.stat_result) -> bool:
    return (
        os.name == "posix"  # on Windows, the ctime is the creation time
        and status.st_size >= MIN_RECORDED_BYTES
        and time.time() - max(status.st_mtime, status.st_ctime) >= MIN_FILE_AGE_SECONDS
    )
