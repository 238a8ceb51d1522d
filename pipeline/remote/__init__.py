"""Remote locations of stores and files: a directory, a web server or S3-compatible storage."""

import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pipeline.remote.base import Remote
from pipeline.remote.local import LocalRemote
from pipeline.utils.errors import FewshardError


def is_url(location: object) -> bool:
    """Return whether `location` is a string that starts with a URL scheme."""
    return isinstance(location, str) and re.match(r"[A-Za-z][\w+.-]+://", location) is not None


def open_remote(location: str | Path) -> Remote:
    """Return the backend for `location`, a path or a URL. A network client is imported only if it is needed."""
    if not is_url(location):
        return LocalRemote(Path(location))
    try:
        url = urlsplit(str(location))
        url.port  # noqa: B018  # raises if the port is not an integer
    except ValueError:
        raise FewshardError("The URL is malformed. Percent-encode any punctuation in a password.") from None
    if url.scheme == "file":
        return LocalRemote(Path(url2pathname(url.path)))
    if url.scheme in ("http", "https"):
        from pipeline.remote.http import HttpRemote

        return HttpRemote(url)
    if url.scheme == "s3":
        from pipeline.remote.s3 import S3Remote

        return S3Remote(str(location))
    raise FewshardError(f"{url.scheme}:// is not supported. Use a directory, s3://, https:// or http://.")
