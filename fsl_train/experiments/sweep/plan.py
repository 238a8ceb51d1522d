"""Turns cells into runs. Cells that would train the same model get the same run."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt

from episodes.sampler import EpisodeSampler
from fsl_train.experiments.hessian import DEFAULT_EPISODES, DEFAULT_TOP, MAX_TOP
from fsl_train.experiments.sweep.budget import scale_evaluation_count, scale_recipe
from fsl_train.experiments.sweep.grid import Cell
from fsl_train.experiments.sweep.stores import StoreCatalog, StoreSpec
from fsl_train.models.methods import METHODS
from fsl_train.models.plugins import get_plugin_paths
from fsl_train.recipes.loading import TomlTable, merge_tables
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.recipes.schema import EvaluationConfig, Recipe
from fsl_train.runtime.device import create_device_config
from fsl_train.training.plan import build_training_plan
from pipeline.store import Store
from pipeline.utils.checksums import compute_file_digest
from pipeline.utils.config import BaseConfig
from pipeline.utils.console import logger, show_progress, suppress_output
from pipeline.utils.errors import FewshardError, get_choice

# The keys of a stage that `build_training_plan` does not depend on.
OPTIMIZER_KEYS = {"lr", "min_lr", "momentum", "weight_decay", "warmup", "hold", "period", "factor"}


class CellOverrides(RecipeOverrides):
    """The keys of a cell that select and change its recipe."""

    skip_stages: list[str] = Field(default_factory=list)

    @classmethod
    def from_table(cls, table: TomlTable) -> Self:
        """Parse `table`, in which any key that is not an option is a recipe key, as for --set."""
        option_keys = cls.model_fields.keys() - {"settings"}  # a grid file has no such key
        options = {key: value for key, value in table.items() if key in option_keys}
        settings = dict(_flatten_table({key: value for key, value in table.items() if key not in option_keys}))
        overrides = cls.parse({**options, "settings": settings}, "the cell")
        if "stages" in settings:
            raise FewshardError(
                "A cell changes stages with keys such as stages.NAME.lr. Put new ones in a recipe file."
            )
        return overrides

    def build_recipe(self, store: Store) -> Recipe:
        """Return the recipe that these overrides give on `store`, without the skipped stages."""
        recipe = resolve_recipe(self, store)
        stages = {stage.name: stage for stage in recipe.stages}
        for name in self.skip_stages:
            get_choice(stages, name, "stage")
        return recipe.replace(stages=[stage for name, stage in stages.items() if name not in self.skip_stages])


class HessianConfig(BaseConfig):
    """The `hessian` table of a cell."""

    split: str = "train"
    episodes: PositiveInt = DEFAULT_EPISODES
    query: PositiveInt | None = None
    top: int = Field(default=DEFAULT_TOP, ge=1, le=MAX_TOP)


class CellConfig(BaseConfig):
    """The keys of a cell that are not for `train`."""

    store: StoreSpec | str | None = None
    finetune: TomlTable | None = None  # a second run, from the first one's best.pt, with these changes
    checkpoint: Literal["best.pt", "last.pt"] = "best.pt"  # the one that is tested
    eval: TomlTable = Field(default_factory=dict)
    target: float | None = Field(default=None, gt=0, le=100)  # the validation accuracy that counts as converged
    hessian: HessianConfig | None = None


class PlanSummary(NamedTuple):
    """What a sweep keeps of a recipe's `TrainingPlan`."""

    parameter_count: int  # trainable
    recompute: tuple[bool, ...]  # for each stage
    keeps_freed_memory: bool


@dataclass(frozen=True)
class Run:
    """One call of `train`, which starts from the best.pt of its parent if it has one."""

    directory: Path  # its name ends in a hash of everything that determines the run
    store: Store
    recipe: Recipe
    seed: int
    parent: Run | None
    plan_summary: PlanSummary

    @property
    def lineage(self) -> list[Run]:
        """The run's ancestors in training order, and then the run."""
        ancestors = self.parent.lineage if self.parent else []
        return [*ancestors, self]


@dataclass
class PlannedCell:
    """A cell with its runs, or with the error that prevents them."""

    cell: Cell
    error: str | None = None
    runs: list[Run] = field(default_factory=list)  # one a seed
    test: EvaluationConfig = field(default_factory=EvaluationConfig)
    config: CellConfig = field(default_factory=CellConfig)
    store: Store | None = None
    store_differences: list[str] = field(default_factory=list)  # from the store that the cell specifies
    parameter_count: int | None = None


class Planner:
    """Plans `seed_count` runs a cell under `runs_directory`, on the stores of `catalog`, for `budget` and `device`."""

    def __init__(
        self, runs_directory: Path, catalog: StoreCatalog, budget: float, seed_count: int, device: str
    ) -> None:
        self._runs_directory = runs_directory
        self._catalog = catalog
        self._budget = budget
        self._seed_count = seed_count
        self._device = device
        self._plan_summaries: dict[str, PlanSummary] = {}  # of each recipe that has passed validation

    def plan_cells(self, cells: Sequence[Cell]) -> list[PlannedCell]:
        """Return the plan for each of `cells`, and show the progress."""
        logger.info(f"Planning {len(cells):,} cells.")
        plans = []
        with show_progress("plan", len(cells), "cells") as advance:
            for cell in cells:
                plans.append(self.plan_cell(cell))
                advance(1)
        return plans

    def plan_cell(self, cell: Cell) -> PlannedCell:
        """Return the plan for `cell`. An invalid cell gets an `error` instead of raising."""
        try:
            with suppress_output(), torch.random.fork_rng([]):
                return self._build_planned_cell(cell)
        except FewshardError as error:
            return PlannedCell(cell, error.message)

    def _build_planned_cell(self, cell: Cell) -> PlannedCell:
        config_table = {key: value for key, value in cell.settings.items() if key in CellConfig.model_fields}
        training_table = {key: value for key, value in cell.settings.items() if key not in config_table}
        config = CellConfig.parse(config_table, "the cell")
        store, store_differences = self._catalog.find_store(config.store)
        tables = [training_table]
        if config.finetune is not None:
            tables.append(merge_tables(training_table, config.finetune))
        recipes = [self._build_canonical_recipe(table, store) for table in tables]
        runs = [self._create_run(recipes, store, seed) for seed in range(self._seed_count)]

        test = _build_test_config(recipes[-1], config.eval, store)
        if config.hessian:
            hessian = config.hessian.replace(
                episodes=scale_evaluation_count(config.hessian.episodes, self._budget),
                query=scale_evaluation_count(config.hessian.query or test.query, self._budget),
            )
            config = config.replace(hessian=hessian)
        return PlannedCell(
            cell=cell,
            runs=runs,
            test=test.replace(episodes=scale_evaluation_count(test.episodes, self._budget)),
            config=config,
            store=store,
            store_differences=store_differences,
            parameter_count=runs[0].plan_summary.parameter_count,
        )

    def _build_canonical_recipe(self, table: TomlTable, store: Store) -> Recipe:
        """Resolve `table` in full, so that equivalent recipes are equal and `train` changes nothing in them."""
        recipe = scale_recipe(CellOverrides.from_table(table).build_recipe(store), self._budget)
        method = get_choice(METHODS, recipe.method, "method")
        options = method.Options.parse(recipe.options, f"the options of {recipe.method}")
        return recipe.replace(
            description="",
            adapt=False,
            max_epochs=None,
            precision=create_device_config(self._device, recipe.precision).precision,
            options=options.model_dump(mode="json", exclude_defaults=True),
        )

    def _summarize_plan(self, recipe: Recipe, store: Store) -> PlanSummary:
        """Return the summary of the training plan of `recipe`, or raise if `train` would reject it on `store`."""
        key = store.fingerprint + recipe.model_dump_json(exclude={"stages": {"__all__": OPTIMIZER_KEYS}})
        if key not in self._plan_summaries:
            plan = build_training_plan(store, recipe, create_device_config(self._device, recipe.precision))
            parameters = plan.create_model().parameters()
            self._plan_summaries[key] = PlanSummary(
                parameter_count=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
                recompute=tuple(bool(memory_plan.stage.recompute) for memory_plan in plan.memory_plans),
                keeps_freed_memory=plan.keeps_freed_memory,
            )
        return self._plan_summaries[key]

    def _create_run(self, recipes: list[Recipe], store: Store, seed: int) -> Run:
        """Return the run of the last of `recipes`, with the runs of the earlier ones as its ancestors."""
        *ancestor_recipes, recipe = recipes
        parent = self._create_run(ancestor_recipes, store, seed) if ancestor_recipes else None
        plan_summary = self._summarize_plan(recipe, store)
        plugin_paths = map(Path, get_plugin_paths(recipe.method, recipe.backbone))
        identity = {
            "recipe": recipe.model_dump(mode="json", exclude_defaults=True),
            "store": store.fingerprint,
            "seed": seed,
            "init": parent.directory.name if parent else None,
            "plugins": [compute_file_digest(path) for path in plugin_paths if path.is_file()],
        }
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        return Run(self._runs_directory / f"{recipe.method}-{digest}", store, recipe, seed, parent, plan_summary)


def _build_test_config(recipe: Recipe, overrides: TomlTable, store: Store) -> EvaluationConfig:
    """Return the test of `recipe` with `overrides`, or raise if `store` or the method cannot serve it."""
    test = recipe.test.replace(**overrides)
    EpisodeSampler(store, ["test"], test.shape, 0)  # raises if the split is too small
    for key in METHODS[recipe.method].get_fixed_keys():
        if getattr(test, key) != getattr(recipe.test, key):
            raise FewshardError(
                f"{recipe.method} can be tested only at the {key} that it was trained at, "
                f"{getattr(recipe.test, key)}, not {getattr(test, key)}."
            )
    return test


def _flatten_table(table: TomlTable, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `table`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
