"""Keeps a large array of bytes in the cache directory, where runs, ranks and sweeps share it."""

import io
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import psutil

from pipeline.utils.cgroups import get_memory_headroom
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.console import logger
from pipeline.utils.filesystem import lock_path, open_atomically

MAX_DISK_FRACTION = 0.5  # of the free space
MAX_MEMORY_FRACTION = 0.25  # of the available memory
CHECKSUM_BLOCK_BYTES = 2**26  # each has its own CRC-32, so that threads can verify them


def open_cached_array(
    path: Path, byte_count: int, generate_chunks: Callable[[], Iterable[bytes]]
) -> tuple[np.ndarray, str] | None:
    """Return the `byte_count` bytes of `generate_chunks()`, read-only, and where they are. Return None if no room.

    They are mapped from the file at `path`. If its disk is too full or read-only, they are kept in memory.
    """
    try:
        if (array := _map_or_write_file(path, byte_count, generate_chunks)) is not None:
            return array, "memory-mapped"
    except OSError as error:
        logger.warning(f"Cannot cache the decoded images: {error}.")
    if byte_count > MAX_MEMORY_FRACTION * min(psutil.virtual_memory().available, get_memory_headroom()):
        return None
    buffer = io.BytesIO()
    buffer.writelines(generate_chunks())
    return np.frombuffer(buffer.getbuffer().toreadonly(), np.uint8), "in memory"


def _map_or_write_file(
    path: Path, byte_count: int, generate_chunks: Callable[[], Iterable[bytes]]
) -> np.ndarray | None:
    if (array := _map_verified_array(path, byte_count)) is not None:
        return array
    with lock_path(path, wait=True):  # one process writes a missing or corrupt file, while any others wait
        if (array := _map_verified_array(path, byte_count)) is not None:
            return array
        if byte_count > MAX_DISK_FRACTION * shutil.disk_usage(path.parent).free:
            return None
        logger.info(f"Decoding the images once, into {path} ({byte_count / 1e6:,.0f} MB).")
        with open_atomically(path) as file:
            file.writelines(generate_chunks())
            file.flush()
            array = _map_file(file.name)
            file.write(_compute_checksums(array))
    return array


def _map_verified_array(path: Path, byte_count: int) -> np.ndarray | None:
    if not path.is_file() or path.stat().st_size <= byte_count:
        return None
    array, checksums = np.split(_map_file(path), [byte_count])
    return array if checksums.tobytes() == _compute_checksums(array) else None


def _map_file(path: str | Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r"))


def _compute_checksums(array: np.ndarray) -> bytes:
    blocks = (array[start : start + CHECKSUM_BLOCK_BYTES].data for start in range(0, len(array), CHECKSUM_BLOCK_BYTES))
    return np.fromiter(map_ahead(zlib.crc32, blocks), "<u4").tobytes()
