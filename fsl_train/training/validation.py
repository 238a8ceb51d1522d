"""Validation on fixed episodes, sized so that it stays a small fraction of the run."""

import copy
import math

import torch
from torch import Tensor

from episodes.draws import Augment
from episodes.episode_file import EpisodeFile, EpisodeFileSampler
from episodes.loaders import open_loader
from episodes.sampler import EpisodeSampler, Sampler
from fsl_train.evaluation.scoring import Scores, score_episodes
from fsl_train.models.layers.functional import pool_and_flatten
from fsl_train.models.methods.protonet import ProtoNet
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Recipe, Stage
from fsl_train.runtime.device import DeviceConfig
from pipeline.sources.class_splits import NO_TRAINING_HINT
from pipeline.store import Store
from pipeline.utils.errors import FewshardError

# Of training's cost. Cost is counted in forward passes, not timed, so that every machine validates at the same steps.
VALIDATION_FRACTION = 0.06
TRAINING_PASSES = 3  # forward and backward, in forward passes
VALIDATION_SEED = 0  # every run of a store sees the same episodes, whatever its own seed


class Validator:
    """Scores a model on the val split of `store`, or on `episode_file`. `head_cost` is the method's `cost`."""

    def __init__(
        self,
        store: Store,
        recipe: Recipe,
        head_cost: float,
        device_config: DeviceConfig,
        episode_file: EpisodeFile | None,
    ) -> None:
        self._recipe = recipe
        self._head_cost = head_cost
        self._device_config = device_config
        sampler = EpisodeFileSampler(episode_file, store) if episode_file else _build_sampler(store, recipe)
        self._episode_image_count = sampler.image_count
        self._split_image_count = len(sampler.store.get_rows("val"))
        episode_count = self._fit_episode_count()
        if episode_file:
            episode_count = min(episode_count, episode_file.header.episodes)
        self.episodes = sampler.sample_episodes(0, episode_count)
        self._loader = open_loader("auto", sampler.store, ["val"], recipe.images, Augment(), device_config.device)

    def is_due(self, stage: Stage, step: int, step_count: int) -> bool:
        """Return whether to validate after `step` of the `step_count` in `stage`."""
        min_interval = self._recipe.validation.every
        interval_budget = VALIDATION_FRACTION * min_interval * self._estimate_step_cost(stage)
        interval = min_interval * math.ceil(self._estimate_validation_cost(len(self.episodes.rows)) / interval_budget)
        return stage.validates and (step == step_count or (step % interval == 0 and step_count - step >= interval / 2))

    def __call__(self, model: FewShotModel, use_prototype_head: bool) -> Scores:
        """Score `model`. With `use_prototype_head`, nearest class means replace a head that is not trained yet."""
        if use_prototype_head:
            model = copy.deepcopy(model)
            model.head = _PrototypeHead(ProtoNet.Options(metric="cosine", scale=10), model.feature_shape, 0, 0)
        with torch.random.fork_rng([]):
            return score_episodes(model, self._loader, [self.episodes], self._device_config)[0]

    def get_selection_metric(self, scores: Scores) -> float:
        """Return the value of `scores` that selects best.pt. Higher is better."""
        return scores.accuracy if self._recipe.validation.select == "accuracy" else -scores.loss

    def _fit_episode_count(self) -> int:
        lengths = zip(self._recipe.stages, self._recipe.get_max_steps(), strict=True)
        stage_costs = [length * self._estimate_step_cost(stage) for stage, length in lengths if stage.validates]
        validation_count = max(1, sum(cost > 0 for cost in stage_costs))  # each stage ends with one
        budget = VALIDATION_FRACTION * sum(stage_costs) / validation_count
        config = self._recipe.validation
        episode_count = config.episodes
        while episode_count > config.min_episodes and self._estimate_validation_cost(episode_count) > budget:
            episode_count = max(config.min_episodes, episode_count * 9 // 10)
        return episode_count

    def _estimate_step_cost(self, stage: Stage) -> float:
        pixel_fraction = 1 - stage.half_size * 3 / 4  # on average, relative to full size
        head_cost = self._head_cost if stage.is_episodic else 0
        return TRAINING_PASSES * stage.images_per_step * pixel_fraction * (1 + head_cost)

    def _estimate_validation_cost(self, episode_count: int) -> float:
        sampled_count = episode_count * self._episode_image_count
        distinct_count = self._split_image_count * -math.expm1(-sampled_count / self._split_image_count)
        passes_per_image = 2 if self._recipe.flip_average else 1
        return distinct_count * passes_per_image + sampled_count * self._head_cost


def _build_sampler(store: Store, recipe: Recipe) -> Sampler:
    class_count = len(store.get_labels("val"))
    if class_count < 2:
        raise FewshardError(
            f"Validation needs 2 classes, and the val split of {store.path} has {class_count}. Prepare a source of "
            f"6 classes or more, or put 2 classes or more in each of the directories train/ and val/. "
            f"{NO_TRAINING_HINT}"
        )
    try:
        return EpisodeSampler(store, ["val"], recipe.test.shape, VALIDATION_SEED)
    except FewshardError as error:
        raise FewshardError(
            f"Validation takes its shape from --test-way, --shot and test.query. {error.message}"
        ) from None


class _PrototypeHead(ProtoNet):
    def prepare(self, features: Tensor) -> Tensor:
        return pool_and_flatten(features)
