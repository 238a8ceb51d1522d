"""Tunes glibc's allocator for steps that repeatedly free and allocate the same large tensors."""

import ctypes
import platform

import psutil

GLIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_MAX = -4
MAX_HEAP_GROWTH = 1.4  # relative to the memory of a step on an unfragmented heap


def configure_allocator(keep_freed_memory: bool) -> None:
    """With `keep_freed_memory`, stop glibc from returning large tensors to the system.

    Faulting them back in takes over half of a CPU step. The cost is fragmentation, which can take a step to nearly
    three times the memory of its tensors.
    """
    if GLIBC:
        GLIBC.mallopt(M_MMAP_MAX, 0 if keep_freed_memory else 2**16)
        GLIBC.mallopt(M_TRIM_THRESHOLD, 2**31 - 1 if keep_freed_memory else 2**17)


def get_private_rss_bytes() -> int:
    """Return this process's resident memory, including what it has freed and kept, and excluding mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class HeapTrimmer:
    """Call it after each step. It returns free memory to the system whenever fragmentation has grown the heap."""

    def __init__(self) -> None:
        self._limit_bytes = 0.0

    def __call__(self) -> None:
        if not GLIBC:
            return
        rss_bytes = get_private_rss_bytes()
        self._limit_bytes = self._limit_bytes or MAX_HEAP_GROWTH * rss_bytes
        if rss_bytes > self._limit_bytes:
            GLIBC.malloc_trim(0)
            self._limit_bytes = 0.0
