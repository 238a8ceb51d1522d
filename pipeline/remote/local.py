"""A remote in the local filesystem, such as a shared network mount."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pipeline.remote.base import MissingFileError, Response, WritableRemote
from pipeline.remote.transfer import BLOCK_BYTES, fetch_file
from pipeline.utils.checksums import FileChecksum
from pipeline.utils.filesystem import lock_path, open_atomically


class LocalRemote(WritableRemote):
    """The files under the directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.location = str(self.root)

    @contextmanager
    def open(self, name: str, offset: int) -> Iterator[Response]:
        """Open the file `name` for reading from byte `offset`."""
        path = self.root / name
        if not path.is_file():
            raise MissingFileError("there is no such file")
        with path.open("rb") as file:
            file.seek(offset)
            blocks = iter(partial(file.read, BLOCK_BYTES), b"")
            yield Response(offset, path.stat().st_size - offset, blocks)

    def is_empty(self) -> bool:
        """Return whether the directory is missing or contains only hidden files."""
        return not self.root.exists() or all(path.name.startswith(".") for path in self.root.iterdir())

    def has_file(self, name: str, checksum: FileChecksum) -> bool:
        """Return whether the content of the file `name` matches `checksum`."""
        return checksum.matches(self.root / name)

    def upload_file(self, name: str, path: Path, checksum: FileChecksum, advance: Callable[[float], None]) -> None:
        """Copy `path` to `name` unless that already matches `checksum`, and report megabytes to `advance`."""
        with lock_path(self.root / name, wait=True):  # another push of the same store may be writing it
            if not self.has_file(name, checksum):
                fetch_file(partial(LocalRemote(path).open, ""), self.root / name, checksum, advance)

    def create_file(self, name: str, data: bytes) -> bool:
        """Write `data` to `name` under a lock. Return False if the file already exists."""
        path = self.root / name
        with lock_path(path, wait=True):
            if path.exists():
                return False
            with open_atomically(path) as file:
                file.write(data)
        return True

    def delete_file(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        (self.root / name).unlink(missing_ok=True)
