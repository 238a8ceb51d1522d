"""An ordered, bounded thread map. Decoding, hashing and file reads all release the GIL."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from pipeline.utils.cgroups import get_cpu_quota


@cache
def get_core_count() -> int:
    """Return the number of cores that this process may use, given its CPU affinity and cgroup quota."""
    return math.ceil(min(os.process_cpu_count() or 1, get_cpu_quota()))


def map_ahead[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int | None = None,
    on_exit: Callable[[], None] = lambda: None,
) -> Iterator[R]:
    """Map `function` over `items` in order, prefetching at most two results for each of `threads` (default: all cores).

    `on_exit` is called before the threads are joined, so that it can cancel long-running calls.
    """
    thread_count = threads or get_core_count()
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(function, items, buffersize=2 * thread_count)
    finally:
        on_exit()
        pool.shutdown(cancel_futures=True)
