"""Transfers the files that a manifest lists, in parallel. `push`, `pull` and the cache all use this."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pipeline.remote.base import TRANSFER_ERRORS, Remote
from pipeline.remote.transfer import MAX_ATTEMPTS, MB, fetch_file, read_remote_file
from pipeline.store.manifest import Manifest
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.console import show_progress
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import lock_path, require_disk_space

TRANSFER_THREADS = 6  # each transfers one file at a time
MAX_DOCUMENT_BYTES = 2**30  # of a manifest or an episode file


def read_document(remote: Remote, name: str, max_attempts: int = MAX_ATTEMPTS) -> bytes:
    """Read the manifest or episode file `name` of `remote` into memory, in up to `max_attempts` attempts."""
    return read_remote_file(partial(remote.open, name), MAX_DOCUMENT_BYTES, max_attempts)


def get_safe_name(remote: Remote) -> str:
    """Return the name of `remote`, sanitised for use as a local file name."""
    return re.sub(r"^\W+|[^\w.+-]", "_", remote.name) or "store"


def fetch_files(remote: Remote, manifest: Manifest, names: list[str], directory: Path) -> None:
    """Fetch the files `names` from `remote` into `directory`, and verify them against `manifest`.

    Several processes may share `directory`. The first one to lock a file fetches it.
    """
    require_disk_space(manifest.count_bytes(names), directory)

    def fetch_store_file(name: str, advance: Callable[[float], None]) -> None:
        path = directory / name
        checksum = manifest.files[name].checksum
        if not path.resolve().is_relative_to(directory.resolve()):
            raise FewshardError(f"{path} resolves outside the store through a symbolic link. Remove the link.")
        with explain_transfer_errors(f"fetch {name} from {remote.location}"), lock_path(path, wait=True):
            if not checksum.matches(path):
                fetch_file(partial(remote.open, name), path, checksum, advance)

    transfer_files("fetch", manifest, names, fetch_store_file)


@contextmanager
def explain_transfer_errors(action: str) -> Iterator[None]:
    """Convert a transfer error or an OSError in the block to a FewshardError that names `action`."""
    try:
        yield
    except (*TRANSFER_ERRORS, OSError) as error:
        raise FewshardError(f"Could not {action}: {error}. Fix that, and repeat the command to resume.") from None


def transfer_files(
    label: str, manifest: Manifest, names: list[str], transfer_file: Callable[[str, Callable[[float], None]], None]
) -> None:
    """Call `transfer_file` in parallel on the files `names` of `manifest`, under a progress bar named `label`.

    Its second argument is a callback that takes the progress in megabytes, and raises once the transfer is cancelled.
    """
    cancelled = threading.Event()

    def report_progress(megabytes: float) -> None:
        if cancelled.is_set():  # after Ctrl-C or another file's failure
            raise InterruptedError
        advance(megabytes)

    with show_progress(label, manifest.count_bytes(names) // MB, "MB") as advance:
        results = map_ahead(
            lambda name: transfer_file(name, report_progress), names, TRANSFER_THREADS, on_exit=cancelled.set
        )
        list(results)  # waits for every file, and raises the first error
