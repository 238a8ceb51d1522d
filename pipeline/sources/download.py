"""Downloads the benchmarks' files into the cache, and verifies their checksums."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pipeline.remote import open_remote
from pipeline.remote.base import TRANSFER_ERRORS
from pipeline.remote.transfer import MB, fetch_file
from pipeline.utils.checksums import FileChecksum
from pipeline.utils.console import logger, show_progress
from pipeline.utils.errors import FewshardError, get_error_message
from pipeline.utils.filesystem import get_cache_directory, hold_lock


@dataclass(frozen=True)
class Download:
    """One file of a benchmark, with the URLs to try in order."""

    urls: tuple[str, ...]
    size: int
    algorithm: str
    digest: str

    @property
    def name(self) -> str:
        """The file's name in the cache and on a mirror."""
        return self.urls[0].rpartition("/")[2]

    @property
    def checksum(self) -> FileChecksum:
        """The file's expected size and digest."""
        return FileChecksum(self.size, self.digest, self.algorithm)


def fetch_downloads(downloads: tuple[Download, ...], manual_directory: Path) -> list[Path]:
    """Return the paths of `downloads` in the cache, after fetching any that are missing or corrupt.

    If a download fails, the error tells the user to put the files in `manual_directory`.
    """
    directory = get_cache_directory() / "downloads"
    directory.mkdir(parents=True, exist_ok=True)
    for download in downloads:
        path = directory / download.name
        if download.checksum.matches(path):
            continue
        with hold_lock(directory / f".{download.name}.lock", path):
            failures = _try_urls(download, path)
        if failures:
            url_lines = "".join(f"\n  {file.urls[0]} ({file.size / MB:,.0f} MB)" for file in downloads)
            raise FewshardError(
                f"Could not download {download.name}: {'; '.join(failures)}.\nDownload these files manually into "
                f"{manual_directory.resolve()}, or specify a copy with --source:{url_lines}"
            )
    return [directory / download.name for download in downloads]


def _try_urls(download: Download, path: Path) -> list[str]:
    """Fetch `download` to `path` from the first URL that works. If none does, return the cause of each failure."""
    mirror = os.environ.get("FEWSHARD_MIRROR")
    locations = [(mirror, download.name)] if mirror else [(url, "") for url in download.urls]
    failures = []
    for base_url, name in locations:
        remote = open_remote(base_url)
        url = f"{remote.location}/{name}".rstrip("/")
        logger.info(f"Downloading {url}")
        try:
            with show_progress("download", download.size // MB, "MB") as advance:
                fetch_file(partial(remote.open, name), path, download.checksum, advance)
            return []
        except TRANSFER_ERRORS as error:
            failures.append(f"{url} failed ({get_error_message(error)})")
    return failures
