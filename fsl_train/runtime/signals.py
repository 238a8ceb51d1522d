"""Defers Ctrl-C and SIGTERM until the training loop has saved its state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """The signal that was deferred. It is false until one arrives."""

    def __init__(self) -> None:
        self.signal_number: int | None = None

    def __bool__(self) -> bool:
        return self.signal_number is not None

    def raise_if_set(self) -> None:
        """Raise KeyboardInterrupt for a deferred SIGINT, and SystemExit for any other deferred signal."""
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        if self.signal_number is not None:
            raise SystemExit(128 + self.signal_number) from None


@contextmanager
def defer_signals() -> Iterator[StopRequest]:
    """Record SIGINT and SIGTERM in the yielded request. A second Ctrl-C stops immediately.

    A second SIGTERM does not: under Slurm and torchrun together, each rank gets one from both.
    """
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    def record_signal(signal_number: int, _: object) -> None:
        request.signal_number = signal_number
        signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in DEFERRED_SIGNALS}
    try:
        for signal_number in DEFERRED_SIGNALS:
            signal.signal(signal_number, record_signal)
        yield request
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    request.raise_if_set()  # it arrived during the last step, and whatever runs next must not start
