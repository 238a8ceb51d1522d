"""A read-only remote on any HTTP or HTTPS server."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import SplitResult, unquote

import httpx2

from pipeline.remote import transfer
from pipeline.remote.base import (
    AccessDeniedError,
    NotFoundError,
    PermanentTransferError,
    Remote,
    Response,
    RetryableTransferError,
)

RETRIED_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)  # and every 5xx


class HttpRemote(Remote):
    """Files under a URL. Its user name and password are sent as basic authentication, and its query on each request."""

    def __init__(self, url: SplitResult) -> None:
        self.location = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self._query = f"?{url.query}" if url.query else ""
        # The client keeps the credentials on a redirect to the same origin, and drops them on any other.
        self._client = httpx2.Client(
            auth=(unquote(url.username), unquote(url.password or "")) if url.username else None,
            headers={"User-Agent": "fewshard", "Accept-Encoding": "identity"},
            timeout=transfer.TIMEOUT_SECONDS,
            limits=httpx2.Limits(max_keepalive_connections=0),  # so that no socket outlives its response
            follow_redirects=True,
        )

    @contextmanager
    def open(self, name: str, offset: int) -> Iterator[Response]:
        """Request the file `name` from byte `offset`. A content-encoded response always starts at byte 0."""
        file_url = f"{self.location}/{name}" if name else self.location
        response = self._send_request(file_url, offset)
        if offset and _is_encoded(response, file_url):  # a range counts encoded bytes; `offset` counts decoded ones
            response.close()
            response = self._send_request(file_url, 0)
        with closing(response):
            if _is_encoded(response, file_url):
                yield Response(0, None, _iterate_blocks(response.iter_bytes()))
            else:
                yield Response(*_parse_range(response), _iterate_blocks(response.iter_raw()))

    def _send_request(self, file_url: str, offset: int) -> httpx2.Response:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with _translate_errors():
            request = self._client.build_request("GET", file_url + self._query, headers=headers)
            response = self._client.send(request, stream=True)
        if error := _get_response_error(response):
            response.close()
            raise error
        return response


def _get_response_error(response: httpx2.Response) -> Exception | None:
    message = f"HTTP error {response.status_code}"
    if response.is_server_error or response.status_code in RETRIED_STATUSES:
        return RetryableTransferError(message, _parse_retry_after(response.headers.get("Retry-After", "")))
    if response.status_code == HTTPStatus.NOT_FOUND:
        return NotFoundError(message)
    if not response.is_success:
        return AccessDeniedError(message)
    if response.headers.get("Content-Type", "").lower().startswith("text/html"):
        return PermanentTransferError("the server sent HTML, such as an error page, instead of the file")
    return None


def _is_encoded(response: httpx2.Response, file_url: str) -> bool:
    """Return whether the body of `response` must be decoded to get the file at `file_url`."""
    # Servers also set `Content-Encoding: gzip` on a stored .gz file, whose raw bytes are the file.
    encoding = response.headers.get("Content-Encoding", "identity")
    return encoding != "identity" and not file_url.endswith((".gz", ".tgz"))


def _parse_range(response: httpx2.Response) -> tuple[int, int | None]:
    """Return the file offset of the body of `response`, and the file's remaining length, which a 206 need not cover."""
    if response.status_code != HTTPStatus.PARTIAL_CONTENT:
        length = response.headers.get("Content-Length")
        return 0, None if length is None else int(length)
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    if not match:
        raise PermanentTransferError("the server sent partial content with no valid Content-Range")
    start = int(match[1])
    remaining_length = None if match[2] == "*" else int(match[2]) - start
    return start, remaining_length


def _parse_retry_after(value: str) -> float:
    """Return the delay in seconds from a Retry-After header's `value`, which is a number or a date."""
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _iterate_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    with _translate_errors():
        yield from blocks


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert the HTTP client's exceptions to transfer errors."""
    try:
        yield
    except httpx2.TransportError as error:
        raise RetryableTransferError(str(error) or type(error).__name__) from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise PermanentTransferError(str(error)) from None
