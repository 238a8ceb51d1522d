"""Runs Numba kernels on CPU tensors, on PyTorch's threads.

Importing this module takes half a second, so callers import it lazily.
"""

import os
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

from pipeline.utils.console import logger

_IMPORTING_PID = os.getpid()
_WORKQUEUE_LOCK = threading.Lock()


class Kernel(NamedTuple):
    """The multi-threaded and single-threaded builds of one Numba function."""

    parallel: Callable[..., None]
    serial: Callable[..., None]  # compiled only if a forked process calls it


class _CompilationListener(event.Listener):
    """Logs the first compilation of a kernel. Numba sends no event for a kernel that it loads from its cache."""

    def __init__(self) -> None:
        self.functions: set[FunctionType] = set()  # the application's own Numba functions send events too
        self.has_logged = False

    def on_start(self, compile_event: event.Event) -> None:
        if not self.has_logged and compile_event.data["dispatcher"].py_func in self.functions:
            self.has_logged = True
            logger.info("Compiling CPU kernels for their first use, which can take 20 s. Later runs reuse them.")

    def on_end(self, compile_event: event.Event) -> None:
        pass


_COMPILATION_LISTENER = _CompilationListener()
event.register("numba:compile", _COMPILATION_LISTENER)


def compile_kernel(function: Any) -> Kernel:
    """Wrap `function` as a kernel for `launch_kernel`. Numba compiles it on the first launch."""
    # Numba's disk cache is keyed by function name, not by options, so the serial build needs its own name.
    serial_function = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    serial_function.__qualname__ = f"{function.__qualname__}_serial"
    return Kernel(_compile_function(function, parallel=True), _compile_function(serial_function, parallel=False))


def _compile_function(function: Any, parallel: bool) -> Callable[..., None]:
    _COMPILATION_LISTENER.functions.add(function)
    compiled = numba.njit(function, parallel=parallel, nogil=True, fastmath={"contract"})
    with suppress(RuntimeError):  # without a writable cache directory, every process compiles the function again
        compiled.enable_caching()
    return compiled


def launch_kernel(kernel: Kernel, *arguments: Tensor | np.ndarray | int | None) -> None:
    """Run `kernel` on `arguments`, with tensors passed as NumPy views. NumPy has no bf16, so that becomes uint16."""
    kernel_arguments = [_view_as_array(value) if isinstance(value, Tensor) else value for value in arguments]
    if os.getpid() != _IMPORTING_PID:  # Numba's OpenMP layer terminates a forked child that starts a parallel loop
        kernel.serial(*kernel_arguments)
        return
    _synchronize_thread_count()
    # The threading layer that Numba falls back on without OpenMP aborts the process if two threads enter it.
    lock = _WORKQUEUE_LOCK if numba.threading_layer() == "workqueue" else nullcontext()
    with lock:
        kernel.parallel(*kernel_arguments)


def _synchronize_thread_count() -> None:
    """Set Numba's thread count to PyTorch's."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    # Both use the same OpenMP thread pool, and Numba resets its size on initialisation.
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)


def _view_as_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.detach().numpy()
