"""Copies one file from any remote. The copy is resumed and retried, and is visible only once its checksum matches."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from pipeline.remote.base import PermanentTransferError, Response, RetryableTransferError
from pipeline.utils.checksums import FileChecksum, get_file_size
from pipeline.utils.console import logger
from pipeline.utils.filesystem import get_partial_path

MAX_ATTEMPTS = 3  # consecutive attempts that receive no new byte
TIMEOUT_SECONDS = 15
RETRY_SECONDS = 1.0
MAX_RETRY_AFTER_SECONDS = 600
POLL_SECONDS = 0.25
BLOCK_BYTES = 2**20
MB = 10**6

Opener = Callable[[int], AbstractContextManager[Response]]  # takes the byte offset to start from


def fetch_file(open_source: Opener, path: Path, checksum: FileChecksum, advance: Callable[[float], None]) -> None:
    """Copy the file that `open_source` opens to `path`, verify `checksum`, and report megabytes to `advance`.

    The caller must hold a lock on `path`.
    """
    partial_path = get_partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    reported_position = 0

    def report_position(position: int) -> None:
        nonlocal reported_position
        advance((position - reported_position) / MB)
        reported_position = position

    def poll_position() -> int:
        position = get_file_size(partial_path)
        report_position(position)
        return position

    # An earlier attempt may have left bytes of another file, so a resumed copy gets a second pass from byte 0.
    pass_count = 2 if get_file_size(partial_path) else 1
    for _ in range(pass_count):
        _retry_transfer(lambda: _resume_copy(open_source, partial_path, checksum.size, report_position), poll_position)
        with partial_path.open("ab") as file:
            os.fsync(file.fileno())
        if checksum.matches(partial_path):
            partial_path.replace(path)
            return
        partial_path.unlink()
    raise PermanentTransferError(f"its {checksum.algorithm} checksum does not match")


def read_remote_file(open_source: Opener, max_bytes: int, max_attempts: int = MAX_ATTEMPTS) -> bytes:
    """Return the file that `open_source` opens, of unknown size up to `max_bytes`, in up to `max_attempts` attempts."""
    data = bytearray()

    def read_remaining_bytes() -> None:
        with open_source(len(data)) as response:
            _require_no_gap(response, len(data))
            del data[response.start :]
            for block in response.blocks:
                data.extend(block)
                if len(data) > max_bytes:
                    raise PermanentTransferError(f"it is over the limit of {max_bytes:,} bytes")
            if response.length not in (None, len(data) - response.start):
                raise RetryableTransferError("the connection dropped")

    _retry_transfer(read_remaining_bytes, lambda: len(data), max_attempts)
    return bytes(data)


def _retry_transfer(
    attempt: Callable[[], None], poll_position: Callable[[], int], max_attempts: int = MAX_ATTEMPTS
) -> None:
    """Call `attempt` until it returns, or fails `max_attempts` consecutive times with no increase in `poll_position`.

    `poll_position` is also called during a delay, and may raise to cancel it.
    """
    max_position = poll_position()
    failure_count = 0
    while True:
        try:
            return attempt()
        except RetryableTransferError as error:
            position = poll_position()
            failure_count = 0 if position > max_position else failure_count + 1
            max_position = max(max_position, position)
            if error.retry_after > MAX_RETRY_AFTER_SECONDS:
                raise RetryableTransferError(
                    f"{error}, and the server requests a delay of {error.retry_after:,.0f} s"
                ) from None
            if failure_count == max_attempts:
                raise
            if error.retry_after > 0:
                logger.warning(f"{error}: waiting {error.retry_after:,.0f} s, as the server requests.")
            deadline = time.monotonic() + max(error.retry_after, RETRY_SECONDS * failure_count)
        _wait_until(deadline, poll_position)


def _wait_until(deadline: float, poll: Callable[[], object]) -> None:
    """Sleep until the monotonic clock reaches `deadline`, and call `poll` every `POLL_SECONDS`."""
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        time.sleep(min(remaining_seconds, POLL_SECONDS))
        poll()


def _require_no_gap(response: Response, offset: int) -> None:
    if response.start > offset:
        raise PermanentTransferError(f"the response starts at byte {response.start:,}, after requested byte {offset:,}")


def _resume_copy(open_source: Opener, partial_path: Path, size: int, report_position: Callable[[int], None]) -> None:
    """Append from `open_source` until `partial_path` has `size` bytes, and pass each new size to `report_position`."""
    offset = get_file_size(partial_path)
    if offset >= size:
        return
    with open_source(offset) as response:
        _require_no_gap(response, offset)
        position = response.start
        if response.length is not None and position + response.length != size:
            raise PermanentTransferError(
                f"it has {position + response.length:,} bytes, not {size:,}: a truncated file, or an error page"
            )
        with partial_path.open("ab") as file:
            file.truncate(position)
            for block in response.blocks:
                position += file.write(block)
                report_position(position)
                if position >= size:
                    return
    raise RetryableTransferError("the connection dropped")
