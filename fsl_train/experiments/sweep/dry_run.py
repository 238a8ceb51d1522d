"""The dry run: estimates the training time from a few timed steps of each kind."""

import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch

from episodes.loaders import open_loader
from fsl_train.evaluation.tables import Table
from fsl_train.experiments.sweep.jobs import get_train_result_path
from fsl_train.experiments.sweep.plan import PlannedCell, Run
from fsl_train.models.methods import METHODS
from fsl_train.models.methods.base import Method
from fsl_train.recipes.schema import Stage
from fsl_train.runtime.device import create_device_config, select_device
from fsl_train.runtime.process import configure_process
from fsl_train.training.plan import build_training_plan
from fsl_train.training.validation import VALIDATION_FRACTION
from pipeline.utils.console import logger, show_progress, suppress_output

# The limits of the measurement of each kind of step.
MAX_TIMED_STEPS = 8
MAX_TIMED_SECONDS = 1.0
# On a CPU, a step of this many pixels is large enough for its time to be proportional to its image count.
MAX_PROBE_PIXELS = 2**19
MIN_PROBE_WAY = 5  # the way that a method's `cost` refers to
MIN_PROBE_BATCH = 16
# The keys of a recipe and of a stage that determine the time of an episode.
MODEL_KEYS = {"method", "backbone", "options", "images", "precision"}
STEP_KEYS = {"kind", "way", "shot", "query", "swap_roles", "batch", "augment", "recompute"}


class TimeEstimate(NamedTuple):
    """The training time that a sweep still needs."""

    table: Table  # a row a cell
    seconds: float
    summary: str


def estimate_training_time(plans: Sequence[PlannedCell], devices: Sequence[str]) -> TimeEstimate:
    """Estimate how long the unfinished runs of `plans` take on `devices`, from measurements on the first device."""
    timer = _RunTimer(devices[0])
    timer.measure_runs(run for plan in plans for final_run in plan.runs for run in _list_unfinished_runs(final_run))
    run_seconds: dict[Path, float] = {}
    critical_path_seconds = 0.0  # a run waits for its parent, however many devices there are
    rows = []
    for plan in plans:
        if plan.store is None:
            continue
        lineages = [_list_unfinished_runs(run) for run in plan.runs]
        new_runs = [run for lineage in lineages for run in lineage if run.directory not in run_seconds]
        run_seconds |= {run.directory: timer.estimate_seconds(run) for run in new_runs}
        for lineage in lineages:
            critical_path_seconds = max(critical_path_seconds, sum(run_seconds[run.directory] for run in lineage))
        if new_runs:
            step_count = sum(sum(run.recipe.get_max_steps()) for run in new_runs)
            costs = [f"{step_count:,}", _format_duration(sum(run_seconds[run.directory] for run in new_runs))]
        else:
            costs = ["", "shared" if any(lineages) else "finished"]
        rows.append([plan.cell.name, str(plan.store.path), *costs])
    total_seconds = max(critical_path_seconds, sum(run_seconds.values()) / len(devices))
    summary = (
        f"Runs to train: {len(run_seconds):,}, in about {_format_duration(total_seconds)} on {', '.join(devices)}. "
        "This counts each unfinished run in full, with no early stop, and leaves out tests and Hessians."
    )
    return TimeEstimate(Table("Dry run", ["cell", "store", "steps", "time"], rows), total_seconds, summary)


class _Probe(NamedTuple):
    """The step that is timed in place of a stage's."""

    key: tuple[object, ...]  # equal for probes that take the same time
    stage: Stage
    scale: float  # the time of one episode of the original stage, relative to the probe's


class _RunTimer:
    """Estimates the duration of runs on `device`, and measures each distinct probe only once."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._is_cpu = select_device(device).type == "cpu"
        self._probe_seconds: dict[tuple[object, ...], float] = {}

    def measure_runs(self, runs: Iterable[Run]) -> None:
        """Time the probes of `runs`, and show the progress."""
        stages = {
            self._build_probe(run, index).key: (run, index) for run in runs for index in range(len(run.recipe.stages))
        }
        if stages:
            logger.info(f"Kinds of step to time: {len(stages):,}.")
        with show_progress("time", len(stages), "kinds") as advance:
            for key, (run, index) in stages.items():
                with suppress_output(), torch.random.fork_rng([]):
                    self._probe_seconds[key] = self._measure_probe_seconds(run, index)
                advance(1)

    def estimate_seconds(self, run: Run) -> float:
        """Return the time of all the stages of `run`, including validation. `measure_runs` must have received it."""
        total_seconds = 0.0
        for index, (stage, step_count) in enumerate(zip(run.recipe.stages, run.recipe.get_max_steps(), strict=True)):
            probe = self._build_probe(run, index)
            episode_seconds = probe.scale * self._probe_seconds[probe.key]
            validation_factor = 1 + VALIDATION_FRACTION if stage.validates else 1
            total_seconds += step_count * stage.episodes * episode_seconds * validation_factor
        return total_seconds

    def _build_probe(self, run: Run, stage_index: int) -> _Probe:
        stage = run.recipe.stages[stage_index].replace(episodes=1)
        probe_stage = stage
        scale = 1.0
        if self._is_cpu:  # on a GPU, a full step is quick, and a small one measures only the kernel launches
            probe_stage, scale = _shrink_stage(stage, METHODS[run.recipe.method], run.recipe.images.size)
            probe_stage = probe_stage.replace(recompute=run.plan_summary.recompute[stage_index])
        key = (
            run.store.fingerprint,
            run.recipe.model_dump_json(include=MODEL_KEYS),
            probe_stage.model_dump_json(include=STEP_KEYS),
            run.plan_summary.keeps_freed_memory,
        )
        return _Probe(key, probe_stage, scale)

    def _measure_probe_seconds(self, run: Run, stage_index: int) -> float:
        stages = [self._build_probe(run, index).stage for index in range(len(run.recipe.stages))]
        recipe = run.recipe.replace(stages=stages)
        stage = recipe.stages[stage_index]
        device_config = create_device_config(self._device, recipe.precision)
        plan = build_training_plan(run.store, recipe, device_config)
        configure_process(run.plan_summary.keeps_freed_memory)  # as `train` does: it affects the time
        train_step = plan.build_step(plan.create_model().to(device_config.device), stage_index)
        loader = open_loader("auto", run.store, stage.splits, recipe.images, stage.augment, device_config.device)
        durations: list[float] = []
        with closing(loader.batches(plan.samplers[stage_index], 0, MAX_TIMED_STEPS, 1)) as batches:
            while len(durations) < MAX_TIMED_STEPS and sum(durations[1:]) < MAX_TIMED_SECONDS:
                start_time = time.perf_counter()
                train_step(next(batches), stage.lr)["loss"].item()  # reading the loss waits for the device
                durations.append(time.perf_counter() - start_time)
        return statistics.median(durations[1:])  # the first steps warm up, or record a graph


def _shrink_stage(stage: Stage, method: type[Method], image_size: int) -> tuple[Stage, float]:
    """Return `stage` with fewer classes or images, for `method` at `image_size`, and the ratio of their times."""
    max_image_count = MAX_PROBE_PIXELS // image_size**2
    if not stage.is_episodic:
        batch = min(stage.batch, max(MIN_PROBE_BATCH, max_image_count))
        return stage.replace(batch=batch), stage.batch / batch
    if method.fixed_way:
        return stage, 1.0
    way = min(stage.way, max(MIN_PROBE_WAY, max_image_count // (stage.shot + stage.query)))

    def estimate_cost(class_count: int) -> float:
        # The head compares every query with every class, so its share grows with the way.
        return class_count * (1 + method.cost * class_count / MIN_PROBE_WAY)

    return stage.replace(way=way), estimate_cost(stage.way) / estimate_cost(way)


def _list_unfinished_runs(final_run: Run) -> list[Run]:
    return [run for run in final_run.lineage if not get_train_result_path(run).exists()]


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
