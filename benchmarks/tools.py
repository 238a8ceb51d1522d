"""Functions that the benchmarks share: measuring a process, computing rates and formatting a table."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from episodes.loaders import is_dali_installed
from fsl_train.runs import METRICS_FILE
from fsl_train.training.loggers import read_metrics
from pipeline.utils.concurrency import get_core_count

ROOT = Path(__file__).parent.parent
TAR_LOADERS = ["webdataset", "dali"] if is_dali_installed() else ["webdataset"]
LOADERS = ["zarr", *TAR_LOADERS]
# For the processes that fewshard is compared with: importing fewshard lowers this from OpenMP's default.
DEFAULT_OPENMP_ENVIRONMENT = {"GOMP_SPINCOUNT": "300000"}
WARMUP_BATCHES = 10
POLL_SECONDS = 0.03

type Rows = Iterator[list[str]]


class Measurement(NamedTuple):
    """The output, wall time and peak memory of a process."""

    stdout: str
    seconds: float
    peak_mb: float  # anonymous memory, without mapped files


def measure_process(argv: Sequence[object], environment: Mapping[str, str] | None = None) -> Measurement:
    """Run `argv` in the repository's root, with `environment` added to the current one. Raise if it fails.

    Each measurement needs a process of its own, since allocator settings are process-wide.
    """
    command = list(map(str, argv))
    environment = {**os.environ, **(environment or {})}
    peak_kb = 0
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stdout, stderr=stderr) as process:
            while process.poll() is None:
                peak_kb = max(peak_kb, _read_anonymous_memory_kb(process.pid))
                time.sleep(POLL_SECONDS)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{stderr.read()}")
        return Measurement(stdout.read(), seconds, peak_kb * 1024 / 1e6)


def _read_anonymous_memory_kb(pid: int) -> int:
    try:
        match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:  # the process has just exited
        return 0
    return int(match[1]) if match else 0


def measure_command(*arguments: object, **options: object) -> Measurement:
    """Run fewshard's command line with `arguments`, and with each of `options` as --NAME VALUE."""
    flags = (token for name, value in options.items() for token in (f"--{name}", value))
    return measure_process([sys.executable, "cli.py", *arguments, *flags])


def read_run_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Return the records of the metrics file in `run_directory`."""
    return read_metrics(run_directory / METRICS_FILE)


def compute_training_rate(run_directory: Path) -> float:
    """Return the episodes a second in `run_directory`, between the first logged step and the first validation."""
    records = read_run_metrics(run_directory)
    validation_index = next(index for index, record in enumerate(records) if record["split"] == "val")
    first = records[0]
    last = records[validation_index - 1]
    return (last["episodes"] - first["episodes"]) / (last["seconds"] - first["seconds"])


def measure_loading_rate(batches: Generator[Any], seconds: float) -> float:
    """Consume `batches` for `seconds` after a warm-up, and return the batches a second."""
    with contextlib.closing(batches):
        for batch_count, batch in enumerate(batches, -WARMUP_BATCHES):
            if batch_count == 0:
                start_time = time.perf_counter()
            elif batch_count > 0 and time.perf_counter() - start_time > seconds:
                batch.images.sum().item()  # synchronise with the device
                break
        return batch_count / (time.perf_counter() - start_time)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` as a Markdown table."""
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def describe_machine() -> str:
    """Return the CPU model, the core count and torch's version."""
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{match[1] if match else platform.machine()}, {get_core_count()} cores, torch {version('torch')}"
