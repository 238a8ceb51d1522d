"""The push and pull commands, for a store, a directory of episode shards or an episode file."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.locate import STORES_DIRECTORY, open_store
from pipeline.remote import open_remote
from pipeline.remote.base import MissingFileError, PermanentTransferError, Remote, WritableRemote
from pipeline.remote.store_files import (
    TRANSFER_THREADS,
    explain_transfer_errors,
    fetch_files,
    get_safe_name,
    read_document,
    transfer_files,
)
from pipeline.store import Store
from pipeline.store.manifest import MANIFEST_FILE, Manifest
from pipeline.utils.checksums import is_checksum_valid
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import create_directory_atomically, create_file_exclusively, lock_path, open_atomically

LOCK_FILE = "push-in-progress.json"  # contains the manifest of an unfinished push


@dataclass(frozen=True)
class TransferResult:
    """The result of `push` or `pull`."""

    source: str
    target: str
    fingerprint: str | None  # the store's; None for an episode file
    files: int  # only those that had to be copied
    bytes: int


def push(store: str | Path | Store, url: str | Path) -> TransferResult:
    """Copy `store`, which may also be episode shards or an episode file, to the directory or S3 address `url`.

    An interrupted push resumes. Different content at `url` is never replaced.
    """
    remote = open_remote(url)
    if not isinstance(remote, WritableRemote):
        raise FewshardError("A web server is read-only. Push to the directory or bucket that it serves.")
    with explain_transfer_errors(f"push to {remote.location}"):
        if not isinstance(store, Store) and Path(store).is_file():
            return _push_file(Path(store), remote)
        return _push_store(open_store(store), remote)


def pull(url: str | Path, out: str | Path | None = None) -> TransferResult:
    """Copy the store, episode shards or episode file at `url` to `out`, or repair an earlier copy there."""
    remote = open_remote(url)
    target = None if out is None else Path(out)
    with explain_transfer_errors(f"pull {remote.location}"):
        try:
            manifest_bytes = read_document(remote, MANIFEST_FILE)
        except PermanentTransferError as manifest_error:
            with suppress(PermanentTransferError):
                return _pull_file(remote, target or Path(get_safe_name(remote)))
            raise PermanentTransferError(
                f"it has no readable {MANIFEST_FILE} ({manifest_error}), and is not an episode file"
            ) from None
        return _pull_store(remote, manifest_bytes, target)


def _push_store(store: Store, remote: WritableRemote) -> TransferResult:
    store.verify()
    manifest = store.manifest
    manifest_bytes = (store.path / MANIFEST_FILE).read_bytes()
    _lock_remote(remote, manifest_bytes)

    def is_uploaded(name: str) -> bool:
        return remote.has_file(name, manifest.files[name].checksum)

    def upload_file(name: str, advance: Callable[[float], None]) -> None:
        with explain_transfer_errors(f"push {name} to {remote.location}"):
            remote.upload_file(name, store.path / name, manifest.files[name].checksum, advance)

    names = _find_missing_files(manifest, is_uploaded, TRANSFER_THREADS)
    transfer_files("push", manifest, names, upload_file)
    if not remote.create_file(MANIFEST_FILE, manifest_bytes):  # last, so that no reader sees an incomplete store
        _check_remote_manifest(remote, MANIFEST_FILE, manifest_bytes)
    _unlock_remote(remote)
    byte_count = manifest.count_bytes(names)
    return TransferResult(store.location, remote.location, manifest.fingerprint, len(names), byte_count)


def _lock_remote(remote: WritableRemote, manifest_bytes: bytes) -> None:
    """Reserve `remote` for the store of `manifest_bytes`. Raise unless it is empty or already belongs to that store."""
    is_empty = remote.is_empty()  # first, or the lock file of a concurrent push would count as an unrelated file
    # The manifest is read twice, since a concurrent push replaces its lock file by the manifest when it finishes.
    if any(_check_remote_manifest(remote, name, manifest_bytes) for name in (MANIFEST_FILE, LOCK_FILE, MANIFEST_FILE)):
        return
    if not is_empty:
        raise FewshardError(f"{remote.location} contains other files. Push the store to an empty location.")
    if not remote.create_file(LOCK_FILE, manifest_bytes):
        _check_remote_manifest(remote, LOCK_FILE, manifest_bytes)
    try:
        _check_remote_manifest(remote, MANIFEST_FILE, manifest_bytes)  # another push may have started and finished
    except FewshardError:
        _unlock_remote(remote)
        raise


def _unlock_remote(remote: WritableRemote) -> None:
    try:
        remote.delete_file(LOCK_FILE)
    except PermanentTransferError as error:
        logger.warning(f"{LOCK_FILE} could not be deleted ({error}). Readers ignore it.")


def _check_remote_manifest(remote: Remote, name: str, manifest_bytes: bytes) -> bool:
    """Return whether `remote` has the file `name`. Raise if its content is not `manifest_bytes`."""
    try:
        if read_document(remote, name) == manifest_bytes:
            return True
    except MissingFileError:
        return False
    description = "another store" if name == MANIFEST_FILE else "an unfinished push of another store"
    raise FewshardError(f"{remote.location} contains {description}, which push never replaces. Choose another address.")


def _find_missing_files(manifest: Manifest, is_present: Callable[[str], bool], threads: int | None = None) -> list[str]:
    """Return the file names in `manifest` for which `is_present` is false, calling it on `threads` threads."""
    results = map_ahead(is_present, manifest.files, threads)
    return [name for name, exists in zip(manifest.files, results, strict=True) if not exists]


def _find_files_to_fetch(manifest: Manifest, directory: Path) -> list[str]:
    """Return the file names in `manifest` that are missing or corrupt in `directory`."""
    return _find_missing_files(manifest, lambda name: manifest.files[name].checksum.matches(directory / name))


def _pull_store(remote: Remote, manifest_bytes: bytes, target: Path | None) -> TransferResult:
    manifest = Manifest.from_bytes(manifest_bytes, f"{remote.location}/{MANIFEST_FILE}")
    if target is None:
        parent_directory = Path() if manifest.episodes else STORES_DIRECTORY
        target = parent_directory / get_safe_name(remote)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        with lock_path(target):
            names = _repair_local_copy(remote, manifest, manifest_bytes, target)
    else:
        names = _create_local_copy(remote, manifest, manifest_bytes, target)
    return TransferResult(remote.location, str(target), manifest.fingerprint, len(names), manifest.count_bytes(names))


def _create_local_copy(remote: Remote, manifest: Manifest, manifest_bytes: bytes, target: Path) -> list[str]:
    """Create `target` atomically, resuming an interrupted pull. Return the names of the fetched files."""
    with create_directory_atomically(target, resumable=True) as (directory, _):
        names = _find_files_to_fetch(manifest, directory)
        fetch_files(remote, manifest, names, directory)
        store_paths = {directory / name for name in manifest.files}
        stale_paths = [path for path in directory.rglob("*") if path.is_file() and path not in store_paths]
        for path in stale_paths:  # left by a pull of another store
            path.unlink()
        with open_atomically(directory / MANIFEST_FILE) as file:
            file.write(manifest_bytes)
    return names


def _repair_local_copy(remote: Remote, manifest: Manifest, manifest_bytes: bytes, target: Path) -> list[str]:
    """Replace the missing or corrupt files in `target`, and return their names. Raise if it is not this store."""
    names = _find_files_to_fetch(manifest, target)
    try:
        is_same_store = Manifest.read(target) == manifest
        has_manifest = True
    except FewshardError:  # without a valid manifest, only the other files can identify the directory
        is_same_store = len(names) < len(manifest.files) and not any((target / name).exists() for name in names)
        has_manifest = False
    if not is_same_store:
        raise FewshardError(f"{target} exists and is not a copy of this store. Choose another --out, or delete it.")
    fetch_files(remote, manifest, names, target)
    if has_manifest:
        return names
    with open_atomically(target / MANIFEST_FILE) as file:
        file.write(manifest_bytes)
    return [*names, MANIFEST_FILE]


def _push_file(path: Path, remote: WritableRemote) -> TransferResult:
    data = path.read_bytes()
    if not is_checksum_valid(data):
        raise FewshardError(f"{path} is corrupt, or is not an episode file.")
    if remote.create_file("", data):
        return TransferResult(str(path), remote.location, None, files=1, bytes=len(data))
    if read_document(remote, "") != data:
        raise FewshardError(f"{remote.location} is another file, which push never replaces. Choose another address.")
    return TransferResult(str(path), remote.location, None, files=0, bytes=0)


def _pull_file(remote: Remote, target: Path) -> TransferResult:
    data = read_document(remote, "")
    if not is_checksum_valid(data):
        raise FewshardError(f"{remote.location} is corrupt, or is neither a store nor an episode file.")
    local_data = target.read_bytes() if target.is_file() else None
    if local_data == data:
        return TransferResult(remote.location, str(target), None, files=0, bytes=0)
    may_replace = local_data is not None and _is_corrupt_copy(local_data, data)
    open_target = open_atomically if may_replace else create_file_exclusively
    with open_target(target) as file:
        file.write(data)
    return TransferResult(remote.location, str(target), None, files=1, bytes=len(data))


def _is_corrupt_copy(local_data: bytes, data: bytes) -> bool:
    """Return whether `local_data` is `data` truncated, or corrupt in only one half. No other file may be replaced."""
    middle = len(data) // 2
    has_equal_half = local_data[:middle] == data[:middle] or local_data[middle:] == data[middle:]
    return not is_checksum_valid(local_data) and (data.startswith(local_data) or has_equal_half)
