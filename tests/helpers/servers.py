"""Loopback servers for the tests and the fault harness."""

import gzip
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

PARTIAL_BODY_BYTES = 1500  # what the "drop" and "short range" faults send
SILENCE_SECONDS = 60.0  # for which the "silent" fault sends nothing
ERROR_PAGES = {"page": b"Quota exceeded", "html": b"<p>Sign in"}


class WebServer(ThreadingHTTPServer):
    """Serves the directory `root`. Each request consumes the next of `faults`.

    A fault is a status code, "drop", "no range", "short range", "early range", "gzip", "labelled gzip", "corrupt",
    "silent", "reset", or an error page: "page" or "html". A status code may be followed by ":" and the value of its
    Location or Retry-After header.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.root = root.resolve()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults: list[str] = []
        self.requests: list[tuple[str, int, str | None]] = []  # path with query, offset, and Authorization header
        self.sends_length = True

    def handle_error(self, *_: object) -> None:
        """Ignore connection errors, which killed clients cause."""


class _RequestHandler(BaseHTTPRequestHandler):
    server: WebServer

    def do_GET(self) -> None:
        requested_offset = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        self.server.requests.append((self.path, requested_offset, self.headers["Authorization"]))
        fault = self.server.faults.pop(0) if self.server.faults else ""
        path = self.server.root / urlsplit(self.path).path[1:]
        if fault == "reset":
            return
        if fault == "silent":
            time.sleep(SILENCE_SECONDS)
        elif fault[:3].isdigit():
            self._send_status(fault)
        elif not path.is_file():
            self._send_status("404")
        else:
            self._send_content(path.read_bytes(), requested_offset, fault)

    def _send_status(self, fault: str) -> None:
        status, _, value = fault.partition(":")
        self.send_response(int(status))
        if value:
            self.send_header("Location" if status.startswith("3") else "Retry-After", value)
        self.end_headers()

    def _send_content(self, content: bytes, requested_offset: int, fault: str) -> None:
        if fault == "gzip":
            content = gzip.compress(content)
        is_partial = "Range" in self.headers and fault != "no range" and fault not in ERROR_PAGES
        offset = requested_offset if is_partial else 0
        if fault == "early range":
            offset //= 2
        body = ERROR_PAGES.get(fault, content[offset:])
        if fault == "short range" and is_partial:
            body = body[:PARTIAL_BODY_BYTES]
        elif fault == "corrupt":
            body = body[::-1]
        self.send_response(206 if is_partial else 200)
        self.send_header("Content-Type", "text/html" if fault == "html" else "application/octet-stream")
        if is_partial:
            self.send_header("Content-Range", f"bytes {offset}-{offset + len(body) - 1}/{len(content)}")
        if fault.endswith("gzip"):
            self.send_header("Content-Encoding", "gzip")
        if self.server.sends_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:PARTIAL_BODY_BYTES] if fault == "drop" else body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def start_web_server(root: Path) -> Iterator[WebServer]:
    """Serve the directory `root` from a thread, inside the block."""
    with WebServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
