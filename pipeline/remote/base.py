"""The interfaces that every remote backend implements, and the errors that a transfer raises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from pipeline.utils.checksums import FileChecksum


class Response(NamedTuple):
    """The content of a remote file from the byte offset `start`."""

    start: int  # 0 from a server that ignores ranges
    length: int | None  # of the file from `start` on. The blocks may end earlier.
    blocks: Iterator[bytes]


class RetryableTransferError(Exception):
    """A transient failure. A retry may succeed, after the `retry_after` seconds that the server requested."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class PermanentTransferError(Exception):
    """A failure that a retry would not fix."""


class MissingFileError(PermanentTransferError):
    """The file does not exist."""


class AccessDeniedError(PermanentTransferError):
    """The server was reached, and responded that the file is forbidden or gone."""


class NotFoundError(MissingFileError, AccessDeniedError):
    """The server responded with status 404."""


TRANSFER_ERRORS = (RetryableTransferError, PermanentTransferError)


class Remote(ABC):
    """The files under one location. The file name "" is the location itself. Methods raise `TRANSFER_ERRORS`."""

    location: str  # without credentials, so that it may be printed and saved

    @abstractmethod
    def open(self, name: str, offset: int) -> AbstractContextManager[Response]:
        """Open the file `name` for reading from byte `offset`. The response may start earlier."""

    @property
    def name(self) -> str:
        """The last component of `location`."""
        return self.location.rstrip("/").rpartition("/")[2]


class WritableRemote(Remote):
    """A remote that `push` can write to."""

    @abstractmethod
    def is_empty(self) -> bool:
        """Return whether the location contains no files."""

    @abstractmethod
    def has_file(self, name: str, checksum: FileChecksum) -> bool:
        """Return whether the file `name` exists and matches `checksum`."""

    @abstractmethod
    def upload_file(self, name: str, path: Path, checksum: FileChecksum, advance: Callable[[float], None]) -> None:
        """Copy `path`, which has `checksum`, to `name` atomically. `advance` receives the progress in megabytes."""

    @abstractmethod
    def create_file(self, name: str, data: bytes) -> bool:
        """Write `data` to `name` unless it exists. Of concurrent writers of different `data`, only one gets True."""

    @abstractmethod
    def delete_file(self, name: str) -> None:
        """Delete the file `name` if it exists."""
