"""An ordered, bounded map over worker processes, for functions that hold the GIL.

A worker is a new interpreter that imports only the function's module. `multiprocessing` would either fork a process
that has threads, or import `__main__` again, which reruns a script that has no main guard.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from pipeline.utils.concurrency import map_ahead
from pipeline.utils.errors import FewshardError

PACKAGE_PARENT = Path(__file__).resolve().parents[2]
# The first argument locates `pipeline` alone, which a user's module of that name may shadow in the other arguments.
WORKER_SCRIPT = """
import sys
sys.path[:] = sys.argv[1:]
import pipeline
del sys.path[0]
from pipeline.utils.processes import serve_requests
serve_requests()
"""
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
PIPE_BYTES = 2**20  # the reading thread acquires the GIL once for each full pipe
CONNECTION_ERRORS = (OSError, EOFError, pickle.UnpicklingError)


def map_in_processes[T, R](function: Callable[[T], R], items: Iterable[T], process_count: int) -> Iterator[R]:
    """Map `function` over `items` as `map_ahead` does, in `process_count` worker processes.

    `function`, `items` and the results must be picklable. A thread replaces any worker that cannot start.
    The workers' standard output and standard error are discarded.
    """
    idle_workers: SimpleQueue[_Worker[T, R]] = SimpleQueue()

    def call_idle_worker(item: T) -> R:
        worker = idle_workers.get()
        try:
            return worker.call(item)
        finally:
            idle_workers.put(worker)

    with ExitStack() as stack:
        workers = [stack.enter_context(closing(_Worker(function))) for _ in range(process_count)]
        for worker in workers:
            worker.wait_until_ready()
            idle_workers.put(worker)
        yield from map_ahead(call_idle_worker, items, process_count)


class _Worker[T, R]:
    """Calls `function` in a child process or, if that does not start, in the calling thread."""

    def __init__(self, function: Callable[[T], R]) -> None:
        self._function = function
        self._process: Any = None
        # In a frozen or embedding application, `sys.executable` is that application.
        if Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False):
            with suppress(OSError):
                self._process = _start_process()
                _send_message(self._process.stdin, function)

    def wait_until_ready(self) -> None:
        """Wait until the process has imported the function, and close it if it has failed."""
        if self._process:
            try:
                pickle.load(self._process.stdout)
            except CONNECTION_ERRORS:
                self.close()

    def call(self, item: T) -> R:
        """Return the function's result for `item`, or raise its exception."""
        if not self._process:
            return self._function(item)
        try:
            _send_message(self._process.stdin, item)
            result, error = pickle.load(self._process.stdout)
        except CONNECTION_ERRORS:
            self._process.kill()  # it is still running if its reply is invalid
            raise FewshardError(
                f"A worker process exited with status {self._process.wait()}, possibly for lack of memory. "
                "Try again with fewer --threads."
            ) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        """Kill the process, which has no state to save, and close its pipes."""
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError):  # flushing an unsent request
                process.stdin.close()
            process.stdout.close()
            process.wait()


def _start_process() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", WORKER_SCRIPT, PACKAGE_PARENT, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | WORKER_ENVIRONMENT,
        pipesize=PIPE_BYTES,
        process_group=0,  # Ctrl-C reaches only the parent, which then closes its workers
    )


def _send_message(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


def serve_requests() -> None:
    """Read a function from standard input, then reply to each item with (result, exception) until the input ends."""
    with os.fdopen(os.dup(1), "wb") as replies, suppress(EOFError):
        os.dup2(2, 1)  # a library's output must not corrupt the replies
        function = pickle.load(sys.stdin.buffer)
        _send_message(replies, None)
        while True:
            item = pickle.load(sys.stdin.buffer)
            try:
                _send_message(replies, (function(item), None))
            except Exception as error:
                _send_message(replies, (None, error))
