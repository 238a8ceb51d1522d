"""Reads the files that a sweep's jobs wrote, and aggregates each cell's results over its seeds."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from fsl_train.evaluation.conditions import describe_conditions, get_conditions
from fsl_train.evaluation.statistics import compute_mean_ci95
from fsl_train.experiments.plots import COST_NAMES, Curve
from fsl_train.experiments.sweep.grid import Grid, PublishedValue
from fsl_train.experiments.sweep.jobs import get_spectrum_path, get_test_result_path, get_train_result_path
from fsl_train.experiments.sweep.plan import PlannedCell, Run
from fsl_train.experiments.sweep.scheduler import Failures
from fsl_train.runs import METRICS_FILE
from fsl_train.training.loggers import read_metrics

Cost = dict[str, float]  # by the keys of COST_NAMES
VALIDATION_KEYS = ("step", "loss", "accuracy")


@dataclass
class CellResult:
    """The results of one cell. Lists of results hold one item a seed, and scalars are means over the seeds."""

    name: str
    labels: dict[str, str]
    published: PublishedValue | None
    error: str | None = None
    chosen: bool = True  # false if another label of best_of validated better
    store: str | None = None
    fingerprint: str | None = None
    not_comparable: list[str] = field(default_factory=list)  # how the store differs from the cell's specification
    conditions: dict[str, bool] | None = None  # the fields of `Conditions`
    notes: list[str] = field(default_factory=list)
    parameters: int | None = None
    runs: list[str] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    accuracy: float | None = None
    ci95: float | None = None  # over the test episodes for one seed, and over the seeds for several
    episodes_ci95: float | None = None
    test_episodes: int | None = None
    validation: dict[str, float] | None = None  # the VALIDATION_KEYS of the best validation
    cost: Cost | None = None  # of all training, pretraining included
    target: float | None = None
    cost_to_target: Cost | None = None  # None unless every seed reached it
    spectra: list[dict[str, Any]] = field(default_factory=list)


def create_cell_result(plan: PlannedCell) -> CellResult:
    """Return the result of `plan` with the fields that are known before any training."""
    result = CellResult(plan.cell.name, plan.cell.labels, plan.cell.published, plan.error)
    if plan.store:
        result.store = str(plan.store.path)
        result.fingerprint = plan.store.fingerprint
        result.not_comparable = plan.store_differences
        result.target = plan.config.target
        result.parameters = plan.parameter_count
        result.conditions = get_conditions(plan.runs[0].recipe, plan.store)
        result.notes = describe_conditions(plan.runs[0].recipe, plan.store)
    return result


def add_training_results(result: CellResult, plan: PlannedCell, failures: Failures) -> None:
    """Add to `result` the accuracies and costs of the runs of `plan`, or their first error in `failures`."""
    paths = [get_test_result_path(plan, run) for run in plan.runs]
    result.runs = [str(run.directory) for run in plan.runs]
    result.error = result.error or next((failures[path] for path in paths if path in failures), None)
    if result.error:
        return
    tests = list(map(_read_json, paths))
    result.accuracies = [test["accuracy"] for test in tests]
    result.accuracy = fmean(result.accuracies)
    result.test_episodes = plan.test.episodes
    result.episodes_ci95 = fmean(test["ci95"] for test in tests)
    result.ci95 = compute_mean_ci95(result.accuracies) if len(tests) > 1 else result.episodes_ci95
    result.cost = average_records([_read_cost(run) for run in plan.runs], list(COST_NAMES))
    if validations := list(filter(None, map(_read_best_validation, plan.runs))):
        result.validation = average_records(validations, VALIDATION_KEYS)


def add_spectra(result: CellResult, plan: PlannedCell, failures: Failures) -> None:
    """Add to `result` any Hessian spectra of the runs of `plan`, or their error in `failures`."""
    if plan.config.hessian is None:
        return
    for run in plan.runs:
        path = get_spectrum_path(plan, run, plan.config.hessian)
        if path in failures:
            result.error = failures[path]
        else:
            result.spectra.append(_read_json(path))


def select_best_cells(grid: Grid, results: Sequence[CellResult], plans: Sequence[PlannedCell]) -> None:
    """Among the `results` that differ only on the best_of axis of `grid`, mark the one that validated best as chosen.

    They are compared by loss if all of their `plans` select checkpoints by loss, and otherwise by accuracy.
    """
    groups: dict[tuple[str, ...], list[tuple[CellResult, PlannedCell]]] = {}
    for result, plan in zip(results, plans, strict=True):
        groups.setdefault(get_labels(result, grid.table_axes), []).append((result, plan))
    for group in groups.values():
        selects_by_loss = all(plan.runs[0].recipe.validation.select == "loss" for _, plan in group if plan.runs)
        scores = [(not result.error, _get_validation_score(result, selects_by_loss)) for result, _ in group]
        best_index = scores.index(max(scores))
        for index, (result, _) in enumerate(group):
            result.chosen = index == best_index


def read_curve(run: Run) -> Curve:
    """Return the metrics of `run`, appended to those of its pretraining so that its costs are cumulative."""
    points = read_metrics(run.directory / METRICS_FILE)
    if run.parent is None:
        return points
    offsets = _read_cost(run.parent)
    shifted_points = [point | {cost: point[cost] + offsets[cost] for cost in COST_NAMES} for point in points]
    return [*read_curve(run.parent), *shifted_points]


def get_validation_points(curve: Curve) -> Curve:
    """Return the points of `curve` that are validations."""
    return [point for point in curve if point["split"] == "val"]


def get_labels(result: CellResult, axes: Sequence[str]) -> tuple[str, ...]:
    """Return the label of `result` on each of `axes`."""
    return tuple(result.labels[axis] for axis in axes)


def average_records(records: Sequence[Mapping[str, float]], keys: Sequence[str]) -> dict[str, float]:
    """Return the mean over `records` of each of `keys`."""
    return {key: fmean(record[key] for record in records) for key in keys}


def _get_validation_score(result: CellResult, selects_by_loss: bool) -> float:
    if not result.validation:
        return -math.inf
    return -result.validation["loss"] if selects_by_loss else result.validation["accuracy"]


def _read_best_validation(run: Run) -> Mapping[str, float] | None:
    if validation := _read_json(get_train_result_path(run))["validation"]:
        return validation
    # A run that ends by training on val has no validation of its own best.pt, so an earlier stage's is used.
    points = get_validation_points(read_curve(run))
    if run.recipe.validation.select == "loss":
        return min(points, key=lambda point: point["loss"], default=None)
    return max(points, key=lambda point: point["accuracy"], default=None)


def _read_cost(final_run: Run) -> Cost:
    records = [_read_json(get_train_result_path(run)) for run in final_run.lineage]
    return {cost: sum(record[name] for record in records) for cost, name in COST_NAMES.items()}


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8"))
