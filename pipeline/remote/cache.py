"""Stores and episode files opened by URL. Files are fetched on demand into a cache, which then works offline."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.remote import open_remote
from pipeline.remote.base import TRANSFER_ERRORS, AccessDeniedError, Remote
from pipeline.remote.store_files import fetch_files, get_safe_name, read_document
from pipeline.remote.transfer import MAX_ATTEMPTS
from pipeline.store import Store
from pipeline.store.manifest import MANIFEST_FILE, Manifest
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import get_cache_directory, lock_path, open_atomically


class RemoteUnavailableError(FewshardError):
    """A remote file cannot be read, and no cached copy may be used instead."""


class CachedStore(Store):
    """The store at `url`. Each file is fetched into the cache before its first use."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._remote = open_remote(url)
        manifest_url = f"{self._remote.location}/{MANIFEST_FILE}"
        manifest_bytes = read_cached_document(
            self._remote, MANIFEST_FILE, lambda data: Manifest.from_bytes(data, manifest_url)
        )
        # Keyed by content, so that a new store at an old URL never shares files with the old store.
        directory = get_cache_directory() / "stores" / _compute_cache_key(manifest_bytes) / get_safe_name(self._remote)
        _write_if_changed(directory / MANIFEST_FILE, manifest_bytes)
        super().__init__(directory)
        self.location = self._remote.location

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CachedStore, (self._url,)  # a sweep's worker opens its own connection

    def get_verified_paths(self, names: Iterable[str]) -> list[Path]:
        """Return the cached paths of the files `names`, after fetching those that are missing or corrupt."""
        names = list(names)
        unverified_names = [name for name in names if name not in self._verified_names]
        errors = map_ahead(self._find_content_error, unverified_names)
        if invalid_names := [name for name, error in zip(unverified_names, errors, strict=True) if error]:
            fetch_files(self._remote, self.manifest, invalid_names, self.path)
        self._verified_names.update(names)
        return super().get_verified_paths(names)

    def _check_array_sizes(self) -> None:
        """Skip the check, since the arrays are fetched on demand."""


def get_document_cache_path(remote: Remote, name: str) -> Path:
    """Return the path of the cached copy of the file `name` of `remote`."""
    return get_cache_directory() / "addresses" / _compute_cache_key(f"{remote.location}/{name}".encode())


def read_cached_document(remote: Remote, name: str, validate: Callable[[bytes], object]) -> bytes:
    """Return the file `name` of `remote`, or its cached copy if `remote` is unreachable.

    `validate` must raise on corrupt content, which is then not cached.
    """
    path = get_document_cache_path(remote, name)
    try:
        data = read_document(remote, name, 1 if path.exists() else MAX_ATTEMPTS)
    except TRANSFER_ERRORS as error:
        url = f"{remote.location}/{name}".rstrip("/")
        message = f"Could not read {url}: {error}."
        if isinstance(error, AccessDeniedError) or not path.exists():
            raise RemoteUnavailableError(f"{message} Check the address, the network and your credentials.") from None
        logger.warning(f"{message} Using the cached copy.")
        data = path.read_bytes()
    validate(data)
    _write_if_changed(path, data)
    return data


def _compute_cache_key(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _write_if_changed(path: Path, data: bytes) -> None:
    if not path.is_file() or path.read_bytes() != data:
        with lock_path(path, wait=True), open_atomically(path) as file:
            file.write(data)
