"""A sweep's units of work. Each job ends by writing one file, and is skipped when that file exists."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import tomli_w

from episodes.sampler import EpisodeSampler, Shape
from fsl_train.evaluation.evaluate import evaluate
from fsl_train.experiments.hessian import compute_spectrum
from fsl_train.experiments.sweep.plan import HessianConfig, PlannedCell, Run
from fsl_train.recipes.schema import EvaluationConfig
from fsl_train.runs import BEST_CHECKPOINT
from fsl_train.training.train import train
from pipeline.utils.filesystem import write_text_atomically


@dataclass(frozen=True)
class Job:
    """A picklable unit of work."""

    label: str
    output_path: Path
    execute: Callable[[Path, str], None]  # takes `output_path` and a device
    dependency: Path | None = None  # the output of a job that must finish first


def get_train_result_path(run: Run) -> Path:
    """Return the file that records the finished training of `run`."""
    return run.directory / "trained.json"


def get_test_result_path(plan: PlannedCell, run: Run) -> Path:
    """Return the file that records the test of `plan` on `run`."""
    return _get_result_path(plan, run, "test", f"{plan.test.query}query-{plan.test.episodes}")


def get_spectrum_path(plan: PlannedCell, run: Run, config: HessianConfig) -> Path:
    """Return the file that records the Hessian spectrum of `run` under `config`, at the test shape of `plan`."""
    details = f"{config.query}query-{config.episodes}-top{config.top}"
    return _get_result_path(plan, run, f"hessian-{config.split}", details)


def _get_result_path(plan: PlannedCell, run: Run, prefix: str, details: str) -> Path:
    suffix = "" if plan.config.checkpoint == BEST_CHECKPOINT else "-last"
    return run.directory / f"{prefix}-{plan.test.way}way-{plan.test.shot}shot-{details}{suffix}.json"


def build_training_jobs(plans: Sequence[PlannedCell]) -> list[Job]:
    """Return the jobs that train and test `plans`, in seed order so that the first seeds' tables complete first."""
    jobs = []
    planned_runs = [(plan, run) for plan in plans for run in plan.runs]
    for plan, final_run in sorted(planned_runs, key=lambda pair: pair[1].seed):
        label = f"{plan.cell.name}, seed {final_run.seed}"
        for run in final_run.lineage:
            action = "Train" if run is final_run else "Pretrain"
            dependency = get_train_result_path(run.parent) if run.parent else None
            jobs.append(Job(f"{action} {label}", get_train_result_path(run), partial(_train_run, run), dependency))
        jobs.append(
            Job(
                f"Test {label}",
                get_test_result_path(plan, final_run),
                partial(_evaluate_run, final_run, plan.config.checkpoint, plan.test),
                get_train_result_path(final_run),
            )
        )
    return jobs


def build_hessian_jobs(plans: Sequence[PlannedCell]) -> list[Job]:
    """Return a job for each run of those `plans` that have a `hessian` table."""
    return [
        Job(
            f"Hessian of {plan.cell.name}, seed {run.seed}",
            get_spectrum_path(plan, run, plan.config.hessian),
            partial(_save_spectrum, run, plan.config.checkpoint, plan.test, plan.config.hessian),
        )
        for plan in plans
        if plan.config.hessian
        for run in plan.runs
    ]


def _train_run(run: Run, output_path: Path, device: str) -> None:
    init_path = run.parent.directory / BEST_CHECKPOINT if run.parent else None
    with tempfile.TemporaryDirectory() as temporary_directory:
        recipe_path = Path(temporary_directory, "recipe.toml")
        recipe_path.write_text(tomli_w.dumps(run.recipe.to_dict()), "utf-8")
        result = train(
            run.store, recipe=recipe_path, init=init_path, seed=run.seed, out=run.directory, resume=True, device=device
        )
    write_text_atomically(output_path, json.dumps(asdict(result), default=str) + "\n")


def _evaluate_run(run: Run, checkpoint_name: str, test: EvaluationConfig, output_path: Path, device: str) -> None:
    evaluate(run.directory / checkpoint_name, run.store, **dict(test), device=device, out=output_path)


def _save_spectrum(
    run: Run, checkpoint_name: str, test: EvaluationConfig, config: HessianConfig, output_path: Path, device: str
) -> None:
    shape = Shape(test.way, test.shot, config.query or test.query)
    sampler = EpisodeSampler(run.store, [config.split], shape, 0)
    checkpoint_path = run.directory / checkpoint_name
    spectrum = compute_spectrum(checkpoint_path, sampler, config.split, config.episodes, config.top, device)
    write_text_atomically(output_path, json.dumps(asdict(spectrum)) + "\n")
