"""The package's logger and progress bars. Both write to standard error, so standard output holds only results."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

from pipeline.utils.text import escape_controls

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
logger = logging.getLogger("fewshard")
_suppressions: list[None] = []  # one entry for each open `suppress_output`, since those of two threads may overlap


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar, unless a handler of the application's already prints to the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        if not any(getattr(handler, "stream", None) in (sys.stdout, sys.stderr) for handler in handlers):
            console.print(record.getMessage())


def _filter_record(record: logging.LogRecord) -> bool:
    """Drop a suppressed record. Escape control characters for every handler, since messages contain file names."""
    record.msg = escape_controls(record.getMessage())
    record.args = ()
    return not _suppressions


logger.addFilter(_filter_record)
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)


@contextmanager
def suppress_output(quiet: bool = True) -> Iterator[None]:
    """Disable the logger and progress bars inside the block, if `quiet` is set."""
    if quiet:
        _suppressions.append(None)
    try:
        yield
    finally:
        if quiet:
            _suppressions.pop()


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{speed:,.1f} {task.fields['unit']}/s" if speed else "")


@contextmanager
def show_progress(label: str, total: float, unit: str, completed: float = 0) -> Iterator[Callable[[float], None]]:
    """Show a bar named `label`, from `completed` to `total` in `unit`. Yield the function that advances it."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        _RateColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=bool(_suppressions) or not (console.is_terminal and logger.isEnabledFor(logging.INFO)),
        refresh_per_second=2,
        transient=True,
    ) as bar:
        task = bar.add_task(label, total=total, completed=int(completed), unit=unit)
        yield lambda amount: bar.advance(task, amount)
