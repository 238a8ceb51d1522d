"""The public `sweep`: plans a grid's cells, runs their jobs, and writes the report."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fsl_train.evaluation.tables import format_text
from fsl_train.experiments.plots import Curve
from fsl_train.experiments.sweep.budget import describe_budget
from fsl_train.experiments.sweep.dry_run import estimate_training_time
from fsl_train.experiments.sweep.grid import Grid, read_grid
from fsl_train.experiments.sweep.jobs import build_hessian_jobs, build_training_jobs
from fsl_train.experiments.sweep.plan import PlannedCell, Planner
from fsl_train.experiments.sweep.report import SweepReport, collect_warnings
from fsl_train.experiments.sweep.results import (
    CellResult,
    add_spectra,
    add_training_results,
    create_cell_result,
    read_curve,
    select_best_cells,
)
from fsl_train.experiments.sweep.scheduler import run_jobs, select_devices
from fsl_train.experiments.sweep.stores import StoreCatalog
from fsl_train.runtime.process import configure_process
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import hold_lock, list_paths, write_text_atomically

FORMAT_VERSION = 1
SWEEPS_DIRECTORY = Path("sweeps")
RUNS_SUBDIRECTORY = "_runs"
RECORD_FILE = "sweep.json"


@dataclass
class SweepResult:
    """The result of a sweep, as sweep.json records it."""

    name: str
    out: Path
    budget: float
    seeds: int
    dry_run: bool
    cells: list[CellResult]
    prepare: list[str]  # the commands that would create the missing stores
    failed: list[str] = field(default_factory=list)  # cell names
    estimated_seconds: float | None = None
    files: list[Path] = field(default_factory=list)
    text: str = ""


def sweep(
    name_or_file: str | Path,
    *,
    out: str | Path | None = None,
    budget: float = 1.0,
    seeds: int = 1,
    stores: str | Path | Sequence[str | Path] = (),
    only: Sequence[str] = (),
    dry_run: bool = False,
    device: str = "auto",
) -> SweepResult:
    """Train and test the cells of the grid `name_or_file`, and write its tables and plots to the directory `out`.

    The keyword parameters are the options of the `sweep` command: `budget` scales every cell's steps, `seeds` counts
    runs a cell, `only` holds AXIS=LABEL pairs, and `dry_run` only estimates the time. Finished work is not repeated.
    """
    configure_process()
    if not 0 < budget < math.inf or seeds < 1:
        raise FewshardError(f"--budget must be above 0 and --seeds 1 or more, not {budget:g} and {seeds}.")
    grid = read_grid(name_or_file)
    name = Path(name_or_file).stem
    devices = select_devices(device)
    cells = grid.expand_cells([only] if isinstance(only, str) else only)
    output_directory = SWEEPS_DIRECTORY / name if out is None else Path(out)
    _validate_output_directory(output_directory)

    catalog = StoreCatalog(list_paths(stores))
    runs_directory = (SWEEPS_DIRECTORY if out is None else output_directory) / RUNS_SUBDIRECTORY
    planner = Planner(runs_directory, catalog, budget, seeds, devices[0])
    plans = planner.plan_cells(cells)
    cell_results = [create_cell_result(plan) for plan in plans]
    result = SweepResult(name, output_directory, budget, seeds, dry_run, cell_results, catalog.prepare_commands)
    title = f"{name}: {grid.description}" if grid.description else name
    warnings = [*describe_budget(budget), *collect_warnings(cell_results)]
    advice = [f"To make the data that the grid names: {command}" for command in result.prepare]

    if dry_run:
        estimate = estimate_training_time([] if grid.measure == "parameters" else plans, devices)
        tables = [estimate.table] if estimate.table.rows else []
        result.failed = _list_failed_cells(cell_results)
        result.estimated_seconds = estimate.seconds
        result.text = format_text(title, tables, [estimate.summary, *warnings, *advice])
        return result
    if all(plan.error for plan in plans):
        raise FewshardError("\n".join(["No cell can run.", *collect_warnings(cell_results)]))

    logger.info("\n".join([f"Sweep: {output_directory}, {len(cells):,} cells", *warnings]))
    output_directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(output_directory / ".lock", output_directory):
        if not (output_directory / RECORD_FILE).exists():  # it marks the directory, so that a stopped sweep can resume
            _write_record(output_directory, {"files": []})
        curves = _run_cells(grid, plans, cell_results, devices)
        report = SweepReport(title, grid, cell_results, curves, budget, seeds)
        result.failed = _list_failed_cells(cell_results)
        result.files = _replace_report_files(report, output_directory)
        notes = [*report.build_notes(), *advice, f"Tables and plots: {output_directory}"]
        result.text = format_text(title, report.build_tables(), notes)
        _write_record(output_directory, asdict(result))
    return result


def _validate_output_directory(directory: Path) -> None:
    is_occupied = directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*")))
    if is_occupied and _read_recorded_files(directory) is None:
        raise FewshardError(f"{directory} already exists, and is not a sweep's directory. Choose another --out.")


def _run_cells(
    grid: Grid, plans: list[PlannedCell], results: list[CellResult], devices: list[str]
) -> dict[int, list[Curve]]:
    """Run the jobs of `plans` on `devices` and fill in `results`. Return the trained cells' curves, by index."""
    curves = {}
    if grid.measure == "accuracy":
        failures = run_jobs(build_training_jobs(plans), devices)
        for index, (result, plan) in enumerate(zip(results, plans, strict=True)):
            add_training_results(result, plan, failures)
            if not result.error:
                curves[index] = [read_curve(run) for run in plan.runs]
    select_best_cells(grid, results, plans)
    selected_indices = [index for index in curves if results[index].chosen]
    failures = run_jobs(build_hessian_jobs([plans[index] for index in selected_indices]), devices)
    for index in selected_indices:
        add_spectra(results[index], plans[index], failures)
    return curves


def _list_failed_cells(results: Sequence[CellResult]) -> list[str]:
    return [result.name for result in results if result.error]


def _replace_report_files(report: SweepReport, directory: Path) -> list[Path]:
    previous_paths = _read_recorded_files(directory) or set()
    paths = report.write_files(directory)
    for stale_path in previous_paths - set(paths):  # plots of cells that this sweep no longer has
        stale_path.unlink(missing_ok=True)
    return paths


def _read_recorded_files(directory: Path) -> set[Path] | None:
    """Return the tables and plots that a sweep last wrote to `directory`, or None if it is not a sweep's."""
    try:
        record = json.loads((directory / RECORD_FILE).read_text("utf-8"))
        return {directory / Path(file).name for file in record["files"]} if record["format_version"] else None
    except OSError, ValueError, KeyError, TypeError:
        return None


def _write_record(directory: Path, fields: dict[str, Any]) -> None:
    record = {"format_version": FORMAT_VERSION, **fields}
    write_text_atomically(directory / RECORD_FILE, json.dumps(record, default=str) + "\n")
