"""Digests of files and JSON values, and the checksum comment of zip archives.

That comment is the SHA-256 of all the bytes before it. Standard zip readers ignore it.
"""

import hashlib
import io
import json
from pathlib import Path
from typing import Any, NamedTuple

CHECKSUM_PREFIX = b"sha256:"
CHECKSUM_BYTES = len(CHECKSUM_PREFIX) + 64
END_RECORD_SIGNATURE = b"PK\5\6"
END_RECORD_BYTES = 22  # a zip's end-of-central-directory record, without a comment


class FileChecksum(NamedTuple):
    """The expected size and hexadecimal digest of a file."""

    size: int
    digest: str
    algorithm: str = "sha256"

    def matches(self, path: Path) -> bool:
        """Return whether `path` is a file with this size and digest."""
        return (
            path.is_file()
            and get_file_size(path) == self.size
            and compute_file_digest(path, self.algorithm) == self.digest
        )


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0


def compute_file_digest(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of the file `path` under the hashlib `algorithm`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def compute_json_digest(value: Any) -> str:
    """Return the SHA-256 of `value` as compact JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def append_checksum(archive: io.BytesIO) -> bytes:
    """Append the checksum comment to the zip `archive`, in place since it may hold gigabytes, and return its bytes."""
    archive.seek(-2, io.SEEK_END)  # a zip with no comment ends in the comment's length
    archive.write(CHECKSUM_BYTES.to_bytes(2, "little"))
    digest = hashlib.sha256(archive.getbuffer()).hexdigest()
    archive.write(CHECKSUM_PREFIX + digest.encode())
    return archive.getvalue()


def has_checksum(data: bytes) -> bool:
    """Return whether `data` ends in anything but a bare end record, which includes a truncated or corrupt checksum."""
    return not (data[-END_RECORD_BYTES:].startswith(END_RECORD_SIGNATURE) and data.endswith(b"\0\0"))


def is_checksum_valid(data: bytes) -> bool:
    """Return whether `data` ends in the checksum of its preceding bytes."""
    digest = hashlib.sha256(memoryview(data)[:-CHECKSUM_BYTES]).hexdigest()
    return data[-CHECKSUM_BYTES:] == CHECKSUM_PREFIX + digest.encode()
