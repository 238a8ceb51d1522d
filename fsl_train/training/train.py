"""The public `train`: creates or reopens a run, and hands it to the `Trainer`."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import tomli_w
import torch

from fsl_train.checkpoint import Checkpoint, StoreReference
from fsl_train.evaluation.conditions import describe_conditions
from fsl_train.evaluation.leakage import check_unseen_split, get_trained_images
from fsl_train.evaluation.lineage import describe_parent
from fsl_train.evaluation.provenance import find_checkpoint_store, find_episode_file_store
from fsl_train.models.model import FewShotModel
from fsl_train.models.plugins import get_plugin_paths
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.recipes.schema import Recipe
from fsl_train.runs import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    METRICS_FILE,
    RECIPE_FILE,
    create_run_path,
    find_checkpoint,
    find_newest_run,
)
from fsl_train.runtime.device import create_device_config
from fsl_train.runtime.distributed import DistributedContext, init_distributed
from fsl_train.runtime.process import configure_process
from fsl_train.training.fixed_episodes import FixedEpisodes
from fsl_train.training.plan import TrainingPlan, build_training_plan
from fsl_train.training.trainer import Trainer
from pipeline.locate import open_full_store
from pipeline.store import Store
from pipeline.utils.console import logger, suppress_output
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import create_directory_atomically, hold_lock, list_paths


@dataclass(frozen=True)
class TrainResult:
    """A finished run."""

    run: Path
    checkpoint: Path  # best.pt
    steps: int
    episodes: int
    seconds: float
    data_share: float  # the fraction of the time that was spent waiting for batches
    validation_share: float
    validation: dict[str, float] | None  # step, loss, accuracy and ci95 of best.pt
    fingerprint: str


@dataclass(frozen=True)
class _RunOptions:
    """The options that describe a run. With none of them, --resume continues whichever run is there."""

    overrides: RecipeOverrides
    store: str | Path | Store | None = None
    loader: str | None = None
    init: str | Path | None = None
    seed: int | None = None
    frozen: tuple[str | Path, ...] = ()
    repeat: bool = False
    allow_shared_names: bool = False


def train(
    store: str | Path | Store | None = None,
    *,
    recipe: str | Path | None = None,
    method: str | None = None,
    backbone: str | None = None,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    test_way: int | None = None,
    settings: Mapping[str, Any] | None = None,
    loader: str | None = None,
    init: str | Path | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    frozen: str | Path | Sequence[str | Path] = (),
    repeat: bool = False,
    allow_shared_names: bool = False,
    device: str = "auto",
    quiet: bool = False,
) -> TrainResult:
    """Train a model on the train split of `store`, select it on the val split, and write the run to `out`.

    The keyword parameters are the options of the `train` command. `recipe` is a name or a file, and `method` to
    `settings` override it: `episodes` counts episodes a step, and `settings` maps any recipe key to its value.
    """
    settings = dict(settings or {})
    overrides = RecipeOverrides.parse(RecipeOverrides.select_fields(locals()), "these options")
    options = _RunOptions(overrides, store, loader, init, seed, tuple(list_paths(frozen)), repeat, allow_shared_names)
    plan = None

    def open_run() -> tuple[Path, Checkpoint]:
        nonlocal plan
        directory = None if out is None else Path(out)
        # A job that is restarted with the same command line may have died before its run appeared.
        is_uncreated = directory and not directory.exists() and options != _RunOptions(RecipeOverrides())
        if resume and not is_uncreated:
            directory = directory or find_newest_run()
            find_checkpoint(directory / LAST_CHECKPOINT)
        else:
            plan, directory = _create_run(directory, options, device, distributed)
        stack.enter_context(hold_lock(directory / ".lock", directory))
        checkpoint = Checkpoint.load(directory / LAST_CHECKPOINT)
        plan = plan or _plan_resumed_run(directory, checkpoint, options, device, distributed)
        return directory, checkpoint

    configure_process()
    with ExitStack() as stack:
        stack.enter_context(suppress_output(quiet))
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        distributed, device = stack.enter_context(init_distributed(device))
        # The other ranks may be on machines that cannot see the run's directory.
        run_directory, last_checkpoint = distributed.run_and_broadcast(open_run)
        if plan is None:
            options = replace(options, overrides=RecipeOverrides(), init=None)
            plan = _plan_resumed_run(run_directory, last_checkpoint, options, device, distributed)
        configure_process(plan.keeps_freed_memory)
        trainer = Trainer(plan, run_directory, last_checkpoint)
        _log_run_summary(trainer)
        state = trainer.train()
    return TrainResult(
        run=run_directory,
        checkpoint=run_directory / BEST_CHECKPOINT,
        steps=state.step,
        episodes=state.episodes,
        seconds=state.seconds,
        data_share=state.data_seconds / state.seconds,
        validation_share=state.validation_seconds / state.seconds,
        validation=state.best,
        fingerprint=plan.store.fingerprint,
    )


def _create_run(
    directory: Path | None, options: _RunOptions, device: str, distributed: DistributedContext
) -> tuple[TrainingPlan, Path]:
    _require_empty_directory(directory)
    fixed = FixedEpisodes.open(options.frozen, options.repeat)
    if fixed.files and options.store is None:
        store = find_episode_file_store(fixed.files[0])
    else:
        store = open_full_store(options.store)
    recipe = resolve_recipe(fixed.complete_overrides(options.overrides, store), store)
    init_path = None if options.init is None else find_checkpoint(options.init)
    seed = options.seed
    if seed is None:
        seed = fixed.train.header.seed if fixed.train else 0
    device_config = create_device_config(device, recipe.precision)
    plan = build_training_plan(store, recipe, device_config, seed, options.loader or "auto", fixed, distributed)
    checkpoint = _create_first_checkpoint(plan, init_path, options.allow_shared_names)
    directory = directory or create_run_path(store.path.resolve().name, recipe.method)
    with create_directory_atomically(directory) as (content, _):
        _require_empty_directory(directory)
        (content / RECIPE_FILE).write_text(tomli_w.dumps(recipe.to_dict()), "utf-8")
        (content / METRICS_FILE).touch()
        checkpoint.save(content / LAST_CHECKPOINT)
    return plan, directory


def _create_first_checkpoint(plan: TrainingPlan, init_path: Path | None, allow_shared_names: bool) -> Checkpoint:
    recipe = plan.recipe
    model = plan.create_model()
    lineage: dict[str, Any] = {"trained_on": []}
    if init_path:
        ancestor = Checkpoint.load(init_path)
        if plan.validator:
            for note in check_unseen_split(ancestor, plan.store, "val", allow_shared_names):
                logger.info(note)
        _load_initial_weights(model, recipe, ancestor)
        lineage = {
            "trained_on": ancestor.trained_on,
            "trained_images": torch.from_numpy(get_trained_images(ancestor)),
            "parent": describe_parent(ancestor, init_path),
            "init": str(init_path.resolve()),
        }
    elif recipe.freeze_backbone and not hasattr(model.backbone, "load_pretrained_weights"):
        raise FewshardError("freeze_backbone would keep random weights. Add --init, or --backbone timm/NAME.")
    elif allow_shared_names:
        raise FewshardError("--allow-shared-names has no effect without --init. Leave it out.")
    return Checkpoint(
        recipe=recipe,
        store=StoreReference.from_store(plan.store),
        seed=plan.seed,
        frozen=plan.fixed_episodes.describe_files(),
        finished=False,
        plugins=get_plugin_paths(recipe.method, recipe.backbone),
        versions=_get_library_versions(),
        weights=dict(model.state_dict()),
        training=plan.get_run_options(),
        **lineage,
    )


def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("fewshard", "torch", "numpy", "pillow", "numba"):
        with suppress(PackageNotFoundError):  # cli.py also runs from a checkout that is not installed
            versions[name] = version(name)
    return versions


def _require_empty_directory(directory: Path | None) -> None:
    if directory and directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise FewshardError(f"{directory} already exists. Choose another --out, or continue that run with --resume.")


def _load_initial_weights(model: FewShotModel, recipe: Recipe, ancestor: Checkpoint) -> None:
    """Load the backbone of `ancestor` into `model`, and its head too if that is the same head."""
    old = ancestor.recipe
    if old.backbone == recipe.backbone and old.native_embedding != recipe.native_embedding:
        setting = f"native_embedding={str(old.native_embedding).lower()}"
        raise FewshardError(f"--init was trained with another embedding of {old.backbone}. Add --set {setting}.")

    def get_matching_weights(prefix: str) -> dict[str, torch.Tensor] | None:
        weights = {name: value for name, value in ancestor.weights.items() if name.startswith(prefix)}
        expected_shapes = {name: value.shape for name, value in model.state_dict().items() if name.startswith(prefix)}
        return weights if {name: value.shape for name, value in weights.items()} == expected_shapes else None

    backbone_weights = get_matching_weights("backbone.")
    if backbone_weights is None:
        advice = f" Add --backbone {old.backbone}." if old.backbone != recipe.backbone else ""
        raise FewshardError(
            f"--init holds {old.method}'s {old.backbone} for {old.images.channels}-channel images, which does not fit "
            f"{recipe.method}'s {recipe.backbone} for {recipe.images.channels}-channel images.{advice}"
        )
    head_weights = get_matching_weights("head.") if old.method == recipe.method else None
    model.load_state_dict(backbone_weights | (head_weights or {}), strict=False)
    logger.info(f"Starting from --init's backbone, with {'a new' if head_weights is None else 'its'} head.")


def _plan_resumed_run(
    directory: Path, checkpoint: Checkpoint, options: _RunOptions, device: str, distributed: DistributedContext
) -> TrainingPlan:
    saved = checkpoint.training
    if saved is None:
        raise FewshardError(
            f"{directory / LAST_CHECKPOINT} holds no training state. Start a new run from it with --init."
        )
    checkpoint.require_plugins()
    checksums = saved.get("frozen", {})
    fixed = FixedEpisodes.open(options.frozen or list(checksums), options.repeat or saved.get("repeat", False))
    if options.store is not None:
        store = open_full_store(options.store)
    elif fixed.train and fixed.train.shards and saved["shards_alone"]:
        store = fixed.train.shards
    else:
        store = find_checkpoint_store(checkpoint)
    recipe = checkpoint.recipe
    if options.overrides != RecipeOverrides():
        recipe = resolve_recipe(fixed.complete_overrides(options.overrides, store), store)
    differences = {
        "store": store.fingerprint != checkpoint.store.fingerprint,
        "seed": options.seed not in (None, checkpoint.seed),
        "--frozen": [file.checksum for file in fixed.files] != list(checksums.values()),
        "--init": options.init is not None and not _is_same_init(Path(options.init), checkpoint.init),
        "recipe": recipe != checkpoint.recipe,
    }
    for option, differs in differences.items():
        if differs:
            raise FewshardError(
                f"{directory} was started with another {option}. Give the same options, or only --resume --out."
            )
    device_config = create_device_config(device, saved["precision"])
    loader_name = options.loader or saved["loader"]
    return build_training_plan(store, recipe, device_config, checkpoint.seed, loader_name, fixed, distributed)


def _is_same_init(requested: Path, recorded: str | None) -> bool:
    # A bare name meant the newest run's file at the time, and a file that is gone is no longer needed.
    return recorded is not None and (not requested.exists() or str(find_checkpoint(requested).resolve()) == recorded)


def _log_run_summary(trainer: Trainer) -> None:
    plan = trainer.plan
    recipe = trainer.recipe
    status = "new"
    if trainer.state.finished:
        status = "already finished"
    elif trainer.state.step:
        status = f"resuming at step {trainer.state.step:,}"
    parameter_count = sum(parameter.numel() for parameter in trainer.model.parameters())
    logger.info(f"Run: {trainer.run_directory} ({status})")
    logger.info(f"Store: {plan.store.location} ({plan.store.fingerprint[:12]}), as {recipe.images.describe()}")
    logger.info(
        f"Model: {recipe.method} on {recipe.backbone}, {parameter_count:,} parameters. Hardware: {plan.device_config}."
    )
    if plan.distributed.world_size > 1:
        logger.info(f"Ranks: {plan.distributed.world_size}.")
    if plan.validator:
        logger.info(f"Validation: {len(plan.validator.episodes.rows):,} fixed {recipe.test.shape} episodes.")
    for note in describe_conditions(recipe, plan.store):
        logger.info(note)
