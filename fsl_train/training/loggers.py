"""Where a run's metrics go."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from pipeline.utils.errors import FewshardError


class MetricLogger(Protocol):
    """Receives the metrics of a run, on rank 0."""

    def log(self, metrics: Mapping[str, float | str], step: int) -> None:
        """Record `metrics` at the run's `step`. "stage" and "split" are text, and the rest are numbers."""

    def close(self) -> None:
        """Release any resources. It is called once, however training ends."""


class JsonlLogger:
    """Appends to the file at `path`, after truncating it to `saved_size`: a resumed run writes later lines again."""

    def __init__(self, path: Path, saved_size: int) -> None:
        self._path = path
        path.touch()
        os.truncate(path, min(saved_size, self.size))

    @property
    def size(self) -> int:
        """The file's length in bytes."""
        return self._path.stat().st_size

    def log(self, metrics: Mapping[str, float | str], step: int) -> None:
        """Write `step` and `metrics` as one line."""
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")

    def close(self) -> None:
        """Do nothing, since the file is closed after each line."""


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the lines of the metrics file at `path`, without the partial last line that a killed run may leave."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except ValueError:
        raise FewshardError(f"{path} is corrupt.") from None
