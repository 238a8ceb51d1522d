"""Runs easyfsl, the peer, and fewshard's command line on the same store and episode shape."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.data import export_for_peer
from benchmarks.tools import DEFAULT_OPENMP_ENVIRONMENT, Measurement, measure_command, measure_process
from pipeline.store import Store
from pipeline.utils.concurrency import get_core_count

TRAIN_API_SCRIPT = """
import fewshard, json, sys
print(json.dumps(vars(fewshard.train(**json.loads(sys.argv[1]))), default=str))
"""
GPU_STEPS_PER_CPU_STEP = 30


class TrainingRun(NamedTuple):
    """A finished run, and the measurement of the process that trained it."""

    directory: Path
    measurement: Measurement


@dataclass(frozen=True)
class Comparison:
    """The settings that both tools get."""

    store: Store
    shape: tuple[int, int, int]  # way, shot and query
    scratch_directory: Path
    device: str
    seconds: int  # the duration of each of the peer's timed loops
    backbone: str = "conv4"
    image_size: int | None = None

    def export_split(self, split: str) -> Path:
        """Write the images of `split` for the peer, and return the path of their EasySet specification."""
        return export_for_peer(self.store, split, self.scratch_directory / self.store.fingerprint / split)

    def run_peer(self, workload: str, *flags: object, split: str = "train") -> list[Measurement]:
        """Run the peer's `workload` with `flags` on `split`: once on a CPU, and with two worker counts on a GPU."""
        preprocessing = self.store.preprocessing
        command = [sys.executable, "-m", "benchmarks.peer", workload, self.export_split(split), *flags]
        command += ["--shape", *self.shape, "--seconds", self.seconds]
        command += ["--size", self.image_size or preprocessing.size, "--channels", preprocessing.channels]
        command += ["--backbone", self.backbone, "--device", self.device]
        core_count = get_core_count()
        worker_counts = {min(core_count, 4)} if self.device == "cpu" else {max(1, core_count // 2), core_count}
        return [measure_process([*command, "--workers", count], DEFAULT_OPENMP_ENVIRONMENT) for count in worker_counts]

    def measure_peer_rate(self, workload: str, *flags: object, split: str = "train") -> float:
        """Return the peer's highest episodes a second after warm-up, for `workload` with `flags` on `split`."""
        return max(json.loads(measurement.stdout) for measurement in self.run_peer(workload, *flags, split=split))

    def train_fewshard(self, steps: int, settings: dict, use_api: bool = False, **options: Any) -> TrainingRun:
        """Train ProtoNet for `steps`, or more on a GPU, with recipe `settings` and other `options` of `train`.

        It runs the command line, or `fewshard.train` if `use_api` is set.
        """
        run_directory = Path(tempfile.mkdtemp(dir=self.scratch_directory), "run")
        if self.image_size:
            settings = settings | {"images.size": self.image_size}
        way, shot, query = self.shape
        options |= {
            "store": str(self.store.path.resolve()),
            "out": str(run_directory),
            "device": self.device,
            "method": "protonet",
            "backbone": self.backbone,
            "way": way,
            "shot": shot,
            "query": query,
            "steps": steps if self.device == "cpu" else steps * GPU_STEPS_PER_CPU_STEP,
        }
        if use_api:
            arguments = json.dumps({**options, "settings": settings})
            return TrainingRun(run_directory, measure_process([sys.executable, "-c", TRAIN_API_SCRIPT, arguments]))
        flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        return TrainingRun(run_directory, measure_command("train", "--json", *flags, **options))
