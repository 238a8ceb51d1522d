"""The process-wide settings that make steps fast. Only entry points, the public functions, apply them."""

import math
import os
from functools import cache

import torch

from fsl_train.runtime.allocator import configure_allocator
from pipeline.utils.cgroups import get_cpu_quota


def configure_process(keep_freed_memory: bool = True) -> None:
    """Fit torch's thread count to the CPU quota, and set whether the allocator is to `keep_freed_memory`."""
    configure_allocator(keep_freed_memory)
    _configure_threads()


@cache
def _configure_threads() -> None:
    quota = get_cpu_quota()
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > quota:
        torch.set_num_threads(math.ceil(quota))  # torch counts cores, and ignores a quota on their time
    if hasattr(os, "register_at_fork"):  # OpenMP's threads do not survive a fork, and the child would wait for them
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
