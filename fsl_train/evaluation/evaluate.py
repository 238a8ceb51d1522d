"""The eval command: tests a checkpoint on episodes of a store."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from episodes.draws import Augment
from episodes.episode_file import EpisodeFile, EpisodeFileSampler, open_episode_file
from episodes.loaders import open_loader
from episodes.sampler import EpisodeIndices, EpisodeSampler
from fsl_train.checkpoint import Checkpoint
from fsl_train.evaluation.conditions import Conditions, describe_conditions, get_conditions
from fsl_train.evaluation.leakage import check_unseen_split
from fsl_train.evaluation.lineage import is_finished
from fsl_train.evaluation.provenance import (
    check_preprocessing,
    find_checkpoint_store,
    find_episode_file_store,
    load_checkpoint_or_backbone,
)
from fsl_train.evaluation.scoring import Scores, score_episodes
from fsl_train.recipes.schema import EvaluationConfig
from fsl_train.runtime.device import create_device_config
from fsl_train.runtime.process import configure_process
from pipeline.locate import open_full_store
from pipeline.store import Store
from pipeline.utils.console import logger, show_progress, suppress_output
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.filesystem import create_file_exclusively, get_unique_path, require_unused_path

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EvalResult(Conditions):
    """The result of `evaluate`. Its fields are the keys of the result's file."""

    accuracy: float  # percent
    ci95: float  # the interval's half width. It covers the choice of episodes, not the training seed.
    loss: float
    split: str
    way: int
    shot: int
    query: int
    episodes: int
    seed: int
    checkpoint: Path | None
    step: int
    method: str
    backbone: str
    finished: bool  # whether the checkpoint's run reached its end
    precision: str
    store: str
    fingerprint: str
    variant: dict[str, Any]
    preprocessing: dict[str, Any]
    notes: list[str]
    saved: Path  # the result's file
    accuracies: list[float] = field(repr=False)  # each episode's


class EpisodeEvaluator:
    """A checkpoint and the episodes to test it on. The constructor takes the options of `evaluate`, and checks them."""

    def __init__(
        self,
        checkpoint: str | Path | None,
        store: str | Path | Store | None = None,
        *,
        backbone: str | None = None,
        split: str | None = None,
        seed: int | None = None,
        frozen: str | Path | None = None,
        allow_shared_names: bool = False,
        **shape: int | None,
    ) -> None:
        self.checkpoint_path, self.checkpoint = load_checkpoint_or_backbone(checkpoint, backbone)
        self.checkpoint_directory = self.checkpoint_path.parent if self.checkpoint_path else Path()
        self.is_finished = is_finished(self.checkpoint, self.checkpoint_path)
        recipe = self.checkpoint.recipe

        self.split = split or "test"
        self.seed = seed or 0
        overrides = {key: value for key, value in shape.items() if value is not None}
        episode_file = None if frozen is None else open_episode_file(frozen)
        if episode_file:
            overrides = _merge_episode_file_options(episode_file, split, seed, overrides)
            self.split = episode_file.header.split
            self.seed = episode_file.header.seed
        self.config = recipe.test.replace(**overrides)

        source_store = _open_store(store, episode_file, self.checkpoint)
        adapted_checkpoint = self.checkpoint.adapt_to_store(source_store)
        self.model = adapted_checkpoint.build_model()
        self.conditions = get_conditions(adapted_checkpoint.recipe, source_store)
        logger.info(f"Checkpoint: {self.checkpoint_path or backbone}\nStore: {source_store.location}")

        self.model.head.require_shape(recipe.method, recipe.test, self.config, "eval")
        overlap_notes = check_unseen_split(self.checkpoint, source_store, self.split, allow_shared_names)
        check_preprocessing(self.checkpoint, source_store)

        self.sampler = (
            EpisodeFileSampler(episode_file, source_store)
            if episode_file
            else EpisodeSampler(source_store, [self.split], self.config.shape, self.seed)
        )
        self.store = self.sampler.store
        self.notes = [
            *describe_conditions(adapted_checkpoint.recipe, source_store),
            *overlap_notes,
            *self._describe_limitations(source_store),
        ]

    def evaluate_episodes(self, loader: str = "auto", device: str = "auto", precision: str | None = None) -> Scores:
        """Return the scores of the episodes, read with `loader` and computed on `device` at `precision`."""
        return self.evaluate_episode_sets([], loader, device, precision)[0]

    def evaluate_episode_sets(
        self, extra_sets: list[EpisodeIndices], loader: str = "auto", device: str = "auto", precision: str | None = None
    ) -> list[Scores]:
        """Return the result of `evaluate_episodes`, then the scores of each of `extra_sets`.

        Those are other episodes of the same split, and reuse the embeddings.
        """
        recipe = self.checkpoint.recipe
        self.device_config = create_device_config(device, precision or recipe.precision)
        image_loader = open_loader(
            loader, self.store, [self.split], recipe.images, Augment(), self.device_config.device
        )
        logger.info(f"Hardware: {self.device_config}. Loader: {image_loader.description}.")
        self.model.to(self.device_config.device)
        self.episodes = self.sampler.sample_episodes(0, self.config.episodes)
        episode_sets = [self.episodes, *extra_sets]
        with show_progress("eval", self.config.episodes * len(episode_sets), "episodes") as advance:
            scores = score_episodes(self.model, image_loader, episode_sets, self.device_config, advance)
        if not math.isfinite(scores[0].loss):
            raise FewshardError(
                f"{self.checkpoint_path} gives scores that are not finite, so it has no accuracy. Train it again."
            )
        return scores

    def _describe_limitations(self, store: Store) -> list[str]:
        notes = []
        if not self.is_finished:
            notes.append(
                f"Unfinished: {self.checkpoint_path} is from step {self.checkpoint.step:,} of a run that had not ended."
            )
        if self.sampler.left_out:
            notes.append(f"Too small for these episodes, and left out: {format_truncated_list(self.sampler.left_out)}.")
        if self.split == "val" and store.fingerprint == self.checkpoint.store.fingerprint:
            notes.append("best.pt is selected on these classes, so expect a lower accuracy on the test split.")
        return notes


def evaluate(
    checkpoint: str | Path | None = None,
    store: str | Path | Store | None = None,
    *,
    backbone: str | None = None,
    split: str | None = None,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    frozen: str | Path | None = None,
    allow_shared_names: bool = False,
    loader: str = "auto",
    device: str = "auto",
    precision: str | None = None,
    out: str | Path | None = None,
    quiet: bool = False,
) -> EvalResult:
    """Test `checkpoint`, or a pretrained `backbone`, on episodes of `store`, and save the result at `out`.

    The keyword parameters are the options of the `eval` command. The store and the shape default to the checkpoint's.
    """
    shape = EvaluationConfig.select_fields(locals())
    configure_process()
    if out is not None:
        require_unused_path(Path(out))
    with suppress_output(quiet):
        evaluator = EpisodeEvaluator(
            checkpoint,
            store,
            backbone=backbone,
            split=split,
            seed=seed,
            frozen=frozen,
            allow_shared_names=allow_shared_names,
            **shape,
        )
        scores = evaluator.evaluate_episodes(loader, device, precision)
    output_path = _get_default_output_path(evaluator) if out is None else Path(out)
    result = _create_result(evaluator, scores, output_path)
    with create_file_exclusively(output_path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **asdict(result)}, default=str).encode() + b"\n")
    return result


def _merge_episode_file_options(
    episode_file: EpisodeFile, split: str | None, seed: int | None, overrides: dict[str, int]
) -> dict[str, int]:
    """Return `overrides`, completed from the header of `episode_file`. Raise if an option conflicts with it."""
    header = episode_file.header
    shape_overrides = {key: overrides.get(key) for key in ("way", "shot", "query")}
    episode_file.require_options(split=split, seed=seed, **shape_overrides)
    options = asdict(header.shape) | {"episodes": header.episodes} | overrides
    if options["episodes"] > header.episodes:
        raise FewshardError(
            f"{episode_file.location} holds only {header.episodes:,} episodes. Lower --episodes, or leave it out."
        )
    return options


def _open_store(store: str | Path | Store | None, episode_file: EpisodeFile | None, checkpoint: Checkpoint) -> Store:
    """Open `store`, or else the store of `episode_file`, or else that of `checkpoint`."""
    if store is not None:
        return open_full_store(store)
    if episode_file:
        return find_episode_file_store(episode_file, checkpoint)
    return find_checkpoint_store(checkpoint)


def _get_default_output_path(evaluator: EpisodeEvaluator) -> Path:
    """Return an unused path beside the checkpoint, or in the working directory if that one is read-only."""
    directory = evaluator.checkpoint_directory if os.access(evaluator.checkpoint_directory, os.W_OK) else Path()
    checkpoint_path = evaluator.checkpoint_path
    model_name = checkpoint_path.stem if checkpoint_path else evaluator.checkpoint.recipe.backbone.replace("/", "-")
    config = evaluator.config
    return get_unique_path(directory / f"eval-{model_name}-{evaluator.split}-{config.way}way-{config.shot}shot.json")


def _create_result(evaluator: EpisodeEvaluator, scores: Scores, output_path: Path) -> EvalResult:
    recipe = evaluator.checkpoint.recipe
    return EvalResult(
        accuracy=scores.accuracy,
        ci95=scores.ci95,
        loss=scores.loss,
        split=evaluator.split,
        **dict(evaluator.config),
        seed=evaluator.seed,
        checkpoint=evaluator.checkpoint_path,
        step=evaluator.checkpoint.step,
        method=recipe.method,
        backbone=recipe.backbone,
        finished=evaluator.is_finished,
        **evaluator.conditions,
        precision=evaluator.device_config.precision,
        store=evaluator.store.location,
        fingerprint=evaluator.store.fingerprint,
        variant=evaluator.store.get_variant(),
        preprocessing=recipe.images.to_dict(),
        notes=evaluator.notes,
        saved=output_path,
        accuracies=scores.accuracies.tolist(),
    )
