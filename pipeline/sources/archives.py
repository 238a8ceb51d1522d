"""Lists directories and archives as one flat sequence of files.

No archive member is written under its own name. Compressed members are copied into one spool file and read back by
offset, which rules out path traversal.
"""

import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression.zstd import ZstdError
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.text import decode_file_name

ARCHIVE_PATTERN = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, ZstdError, OSError)
# Thumbnails, deleted files and snapshots that macOS, Windows and network storage keep beside the user's files.
SYSTEM_DIRECTORIES = (
    r"__MACOSX|@eaDir|@__thumb|[#@]recycle|#snapshot|@Recently-Snapshot|~snapshot|\$RECYCLE\.BIN|RECYCLER|lost\+found"
    r"|System Volume Information"
)
HIDDEN_PATTERN = re.compile(rf"(^|/)(\.[^/]*[^./][^/]*|{SYSTEM_DIRECTORIES})(/|$)", re.IGNORECASE)
MAX_FILE_BYTES = 2**31
COPY_BLOCK_BYTES = 2**16
MAX_NESTING = 4  # archives inside archives
MAX_DIRECTORY_DEPTH = 100
MAX_EXPANSION_RATIO = 200  # of an archive's extracted size to its own size
MIN_EXPANSION_LIMIT_BYTES = 2**30  # bytes that an archive may expand to before MAX_EXPANSION_RATIO applies


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file of a source: a range of bytes in a file on disk."""

    path: str  # as shown to the user, with archives as directories
    disk_path: str  # the file on disk that contains the bytes; empty if a listed file does not exist
    offset: int
    size: int

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return self.path.rpartition("/")[2]

    @property
    def directories(self) -> tuple[str, ...]:
        """The directories above the file, outermost first. An archive counts as a directory named after its stem."""
        return _split_directory_path(self.path.rpartition("/")[0])

    @property
    def is_standalone(self) -> bool:
        """Whether it is a file of its own on disk, and not an archive member."""
        return self.offset == 0 and decode_file_name(os.path.basename(self.disk_path)) == self.name

    def read(self) -> bytes:
        """Return the file's content."""
        with open(self.disk_path, "rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.size)

    def open(self) -> IO[bytes]:
        """Open the file's content as a seekable binary stream."""
        return io.BufferedReader(_ByteRangeReader(self), 2**16)


def read_file(file: SourceFile) -> bytes:
    """Return the content of `file`. Raise ValueError if it is missing, empty or larger than MAX_FILE_BYTES."""
    if not file.disk_path:
        raise ValueError("no such file")
    if not file.size:
        raise ValueError("empty, or a link that cannot be followed")
    if file.size > MAX_FILE_BYTES:
        raise ValueError(f"over the limit of {MAX_FILE_BYTES:,} bytes")
    return file.read()


def format_paths(files: Iterable[SourceFile]) -> str:
    """Join the first three paths of `files` for a message, and say how many were omitted."""
    return format_truncated_list((file.path for file in files), 3)


@lru_cache(maxsize=256)
def _split_directory_path(path: str) -> tuple[str, ...]:
    return tuple(ARCHIVE_PATTERN.sub("", name) for name in path.split("/")) if path else ()


class _ByteRangeReader(io.RawIOBase):
    """Reads the byte range of one `SourceFile`."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.position = 0
        self.stream = io.FileIO(file.disk_path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.file.size}
        self.position = max(0, origins[whence] + offset)
        return self.position

    def readinto(self, buffer: Any) -> int:
        self.stream.seek(self.file.offset + self.position)
        remaining_bytes = max(0, self.file.size - self.position)
        byte_count = self.stream.readinto(memoryview(buffer)[:remaining_bytes])
        self.position += byte_count
        return byte_count

    def close(self) -> None:
        self.stream.close()
        super().close()


class Spool:
    """An append-only temporary file for content that cannot be read in place, such as compressed members."""

    def __init__(self, path: Path) -> None:
        self.path = str(path)
        self.file = path.open("wb")
        self._size = 0

    def add_file(self, path: str, content: IO[bytes]) -> SourceFile:
        """Append `content`, and return it as a file that is shown to the user as `path`."""
        offset = self._size
        while block := content.read(COPY_BLOCK_BYTES):
            self._size += self.file.write(block)
        self.file.flush()  # a nested archive is read back immediately
        return SourceFile(path, self.path, offset, self._size - offset)

    def close(self) -> None:
        """Close the spool for writing. Its files stay readable."""
        self.file.close()


@dataclass
class FileFinder:
    """Lists the files of a source, including the members of its archives."""

    spool: Spool
    includes_file: Callable[[str], bool]  # whether to list the file at a path
    includes_archive: Callable[[str], bool]  # whether to open the archive at a path
    ignored_file_count: int = field(default=0, init=False)
    _remaining_bytes: int = field(default=0, init=False)  # that the current outermost archive may still expand to

    def iterate_files(self, source: Path) -> Iterator[SourceFile]:
        """Yield the included files of `source`, which is a directory, an archive or a single file."""
        name = decode_file_name(os.path.basename(os.path.abspath(source)))
        if source.is_dir():
            yield from self._walk_directory(str(source), name, frozenset())
        else:
            yield from self._expand_disk_file(SourceFile(name, str(source), 0, source.stat().st_size))

    def _walk_directory(self, directory: str, display_path: str, ancestors: frozenset[str]) -> Iterator[SourceFile]:
        real_path = os.path.realpath(directory)
        if real_path in ancestors:  # a cycle of symbolic links
            return
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            prefix = "/".join(display_path.split("/")[:3])
            raise FewshardError(
                f"{prefix} contains directories nested over {MAX_DIRECTORY_DEPTH} deep, which is the limit."
            )
        with os.scandir(directory) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            path = f"{display_path}/{decode_file_name(entry.name)}"
            size = _get_file_size(entry)
            is_visible = not HIDDEN_PATTERN.search(entry.name)
            if is_visible and size is None and os.path.isdir(entry):
                yield from self._walk_directory(entry.path, path, ancestors | {real_path})
            elif is_visible and self._is_included(path):
                # A broken link stays listed, so that it is reported as unreadable.
                yield from self._expand_disk_file(SourceFile(path, entry.path, 0, size or 0))
            else:
                self.ignored_file_count += 1

    def _is_included(self, path: str) -> bool:
        return self.includes_archive(path) if ARCHIVE_PATTERN.search(path) else self.includes_file(path)

    def _expand_disk_file(self, file: SourceFile) -> Iterator[SourceFile]:
        self._remaining_bytes = _compute_expansion_limit(file.size)
        yield from self._expand_file(file, 0)

    def _expand_file(self, file: SourceFile, depth: int) -> Iterator[SourceFile]:
        """Yield `file` or, if it is an archive, its members. `depth` is the number of archives that contain it."""
        if not ARCHIVE_PATTERN.search(file.path):
            yield file
            return
        if depth == MAX_NESTING:
            raise FewshardError(f"{file.path} is inside {MAX_NESTING} archives, which is the limit. Extract it first.")
        iterate_members = self._iterate_zip if file.path.lower().endswith(".zip") else self._iterate_tar
        try:
            with file.open() as stream:
                for member in iterate_members(file, stream):
                    yield from self._expand_file(member, depth + 1)
        except ARCHIVE_ERRORS as error:
            if isinstance(error, OSError) and error.errno:  # a file system error, not a corrupt archive
                raise
            cause = str(error).partition("\n")[0].rstrip(":")
            raise FewshardError(f"{file.path} is corrupt or truncated ({cause}). Download it again.") from None

    def _iterate_zip(self, file: SourceFile, stream: IO[bytes]) -> Iterator[SourceFile]:
        try:  # macOS writes UTF-8 names without setting the UTF-8 flag
            archive = zipfile.ZipFile(stream, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            raise FewshardError(f"The member names in {file.path} are not UTF-8. Extract it first.") from None
        with archive:
            if sum(member.file_size for member in archive.infolist()) > self._remaining_bytes:
                raise _create_expansion_error(file)
            for member in archive.infolist():
                path = None if member.is_dir() else self._register_member(file, member.filename, member.file_size)
                if not path:
                    continue
                try:
                    content = archive.open(member)
                except RuntimeError as error:  # encrypted, or a compression method that Python lacks
                    raise FewshardError(f"Cannot read {path}: {error}. Extract {file.path} first.") from None
                with content:
                    yield self.spool.add_file(path, content)

    def _iterate_tar(self, file: SourceFile, stream: IO[bytes]) -> Iterator[SourceFile]:
        with tarfile.open(fileobj=stream, encoding="utf-8") as archive:
            is_compressed = archive.fileobj is not stream
            regular_files: dict[str, SourceFile] = {}  # by member name, for hard links
            for member in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                # The bytes read so far reveal a decompression bomb long before its end.
                if member.offset > _compute_expansion_limit(stream.tell()):
                    raise _create_expansion_error(file)
                path = None if member.isdir() else self._register_member(file, member.name, member.size)
                if not path:
                    continue
                if member.islnk() and (target := regular_files.get(member.linkname)):
                    yield SourceFile(path, target.disk_path, target.offset, target.size)
                elif not member.isfile():
                    yield SourceFile(path, file.disk_path, 0, 0)  # a link: reported as unreadable, never followed
                else:
                    content = archive.extractfile(member) if is_compressed or member.issparse() else None
                    in_place = SourceFile(path, file.disk_path, file.offset + member.offset_data, member.size)
                    regular_files[member.name] = self.spool.add_file(path, content) if content else in_place
                    yield regular_files[member.name]
            # Reading to the end verifies a compressed stream's checksum. tarfile treats a truncated header as the end.
            if not archive.fileobj.read(2**20) and archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
                raise EOFError("no end-of-archive marker")

    def _register_member(self, archive: SourceFile, name: str, size: int) -> str | None:
        """Count the member's `size` towards the expansion limit. Return its path if it is included."""
        self._remaining_bytes -= size + tarfile.BLOCKSIZE
        if self._remaining_bytes < 0:
            raise _create_expansion_error(archive)
        name = name.replace("\\", "/").removeprefix("./")
        path = f"{archive.path}/{name}"
        if not HIDDEN_PATTERN.search(name) and self._is_included(path):
            return path
        self.ignored_file_count += 1
        return None


def _get_file_size(entry: os.DirEntry[str]) -> int | None:
    try:
        return entry.stat().st_size if entry.is_file() else None
    except OSError:  # a link to itself
        return None


def _compute_expansion_limit(archive_bytes: int) -> int:
    return max(MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION_RATIO * archive_bytes)


def _create_expansion_error(archive: SourceFile) -> FewshardError:
    return FewshardError(
        f"{archive.path} expands to over {MAX_EXPANSION_RATIO} times its size. If that is expected, extract it first."
    )
