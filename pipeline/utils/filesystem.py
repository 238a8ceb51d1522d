"""Atomic creation of files and directories, locks, checks of output paths, and the cache directory."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs
from filelock import FileLock, Timeout

from pipeline.utils.errors import FewshardError


class OutputExistsError(FewshardError):
    """The output path already exists."""


def get_partial_path(path: Path) -> Path:
    """Return the hidden sibling of `path` that holds its content until that is complete."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that is synced and renamed to `path` if the block succeeds."""
    partial_path = get_partial_path(path)
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def create_file_exclusively(path: Path) -> Iterator[BinaryIO]:
    """Open `path` as `open_atomically` does, but never replace a file, even one that another process is writing."""
    with lock_path(path):
        require_unused_path(path)
        with open_atomically(path) as file:
            yield file


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, through `open_atomically`."""
    with open_atomically(path) as file:
        file.write(text.encode())


def require_unused_path(path: Path) -> None:
    """Raise OutputExistsError if `path` exists."""
    if path.exists():
        raise OutputExistsError(f"{path} already exists. Choose another --out.")


def require_disk_space(required_bytes: int, directory: Path) -> None:
    """Raise unless the disk of `directory`, which need not exist yet, has `required_bytes` free."""
    existing_path = next(path for path in (directory, *directory.resolve().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_path).free
    if required_bytes > free_bytes:
        raise FewshardError(
            f"About {required_bytes / 1e6:,.0f} MB is required, and the disk of {directory} has "
            f"{free_bytes / 1e6:,.0f} MB free. Free some space, or choose a path on another disk."
        )


def get_unique_path(requested_path: Path) -> Path:
    """Return `requested_path`, or the first of its variants name-2, name-3 and so on that does not exist."""
    path = requested_path
    counter = 1
    while path.exists():
        counter += 1
        path = requested_path.with_stem(f"{requested_path.stem}-{counter}")
    return path


@contextmanager
def hold_lock(lock_file: Path, target: Path, wait: bool = False) -> Iterator[None]:
    """Hold `lock_file` while writing `target`. If another process holds it, block if `wait` is set, or else raise.

    The operating system releases the lock if the process dies.
    """
    try:
        lock = FileLock(lock_file).acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise FewshardError(f"Another command is writing {target}. Wait for it, or choose another --out.") from None
    with lock:
        yield


@contextmanager
def lock_path(target: Path, wait: bool = False) -> Iterator[None]:
    """Lock `target` through a hidden sibling file that is deleted afterwards. `wait` is as in `hold_lock`."""
    target = target.resolve()
    lock_file = target.with_name(f".{target.name}.lock")
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with hold_lock(lock_file, target, wait):
        try:
            yield
        finally:
            lock_file.unlink(missing_ok=True)  # filelock discards a lock on a file that has been unlinked


@contextmanager
def create_directory_atomically(
    target: Path, replace: bool = False, resumable: bool = False
) -> Iterator[tuple[Path, Path]]:
    """Yield a content directory and a scratch directory. The first is renamed to `target` if the block succeeds.

    With `replace`, an existing `target` is deleted. With `resumable`, a failed block's content is kept for a retry.
    """
    target = target.resolve()
    staging_directory = get_partial_path(target)
    content_directory = staging_directory / "content"
    scratch_directory = staging_directory / "scratch"
    backup_directory = scratch_directory / "replaced"
    staging_directory.mkdir(parents=True, exist_ok=True)

    def restore_backup() -> None:
        """Undo a replacement that was interrupted between its two renames."""
        if backup_directory.exists() and not target.exists():
            backup_directory.rename(target)

    with hold_lock(staging_directory / "lock", target):
        try:
            restore_backup()
            for directory in (content_directory, scratch_directory):
                if not resumable:
                    shutil.rmtree(directory, ignore_errors=True)  # left by a killed process
                directory.mkdir(exist_ok=True)
            yield content_directory, scratch_directory
            if replace and target.exists():
                target.rename(backup_directory)
            content_directory.rename(target)
        finally:
            restore_backup()
            if not (resumable and content_directory.exists()):
                shutil.rmtree(staging_directory, ignore_errors=True)


def list_paths(paths: str | Path | Iterable[str | Path]) -> list[str | Path]:
    """Return `paths` as a list. A single string is one path, not a sequence of characters."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def get_cache_directory() -> Path:
    """Return $FEWSHARD_CACHE, or by default the platform's cache directory for this user."""
    return Path(os.environ.get("FEWSHARD_CACHE") or platformdirs.user_cache_dir("fewshard"))
