"""Validates a run before any work, and decides its samplers, loaders, validation and memory use."""

from dataclasses import asdict, dataclass
from typing import Any

from episodes.loaders import open_loader, select_loader
from episodes.loaders.base import Loader
from episodes.sampler import Sampler
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Recipe
from fsl_train.runtime.determinism import seed_torch
from fsl_train.runtime.device import DeviceConfig
from fsl_train.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fsl_train.training.fixed_episodes import NO_FIXED_EPISODES, FixedEpisodes
from fsl_train.training.memory import MemoryPlan, plan_memory
from fsl_train.training.objectives import build_objective
from fsl_train.training.step import TrainStep
from fsl_train.training.validation import Validator
from pipeline.store import Store
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that a run needs besides its weights. The lists have one entry a stage."""

    store: Store  # or a directory of episode shards
    recipe: Recipe
    seed: int
    loader_name: str
    device_config: DeviceConfig
    fixed_episodes: FixedEpisodes
    distributed: DistributedContext
    samplers: list[Sampler]
    validator: Validator | None
    memory_plans: list[MemoryPlan]

    @property
    def keeps_freed_memory(self) -> bool:
        """Whether every stage leaves enough memory for the allocator to keep what it frees."""
        return self.device_config.device.type != "cpu" or all(
            plan.has_memory_headroom and not plan.stage.recompute for plan in self.memory_plans
        )

    def get_run_options(self) -> dict[str, Any]:
        """Return the options outside the recipe that a resumed run keeps, under their keys in last.pt."""
        return {
            "loader": self.loader_name,
            "precision": self.device_config.precision,
            "frozen": {file.location: file.checksum for file in self.fixed_episodes.files},
            "repeat": self.fixed_episodes.repeat,
            "shards_alone": self.store.is_episode_shards,
        }

    def create_model(self) -> FewShotModel:
        """Return the model with the initial weights of this seed."""
        seed_torch(self.seed, "weights", 0)
        return FewShotModel.create_initialized(self.recipe)

    def build_step(self, model: FewShotModel, stage_index: int) -> TrainStep:
        """Return the step that trains `model` in the stage at `stage_index`."""
        objective = build_objective(self.memory_plans[stage_index].stage, model, self.store)
        return TrainStep(model, objective.to(self.device_config.device), self.device_config, self.distributed)

    def open_loader(self, stage_index: int) -> Loader:
        """Open the loader of the stage at `stage_index`."""
        stage, has_memory_headroom = self.memory_plans[stage_index]
        store = self.samplers[stage_index].store
        device = self.device_config.device
        return open_loader(
            self.loader_name, store, stage.splits, self.recipe.images, stage.augment, device, has_memory_headroom
        )


def build_training_plan(
    store: Store,
    recipe: Recipe,
    device_config: DeviceConfig,
    seed: int = 0,
    loader_name: str = "auto",
    fixed_episodes: FixedEpisodes = NO_FIXED_EPISODES,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> TrainingPlan:
    """Return the plan for training `recipe` on `store` with `device_config`, or raise if that cannot work.

    `seed`, `loader_name` and `fixed_episodes` are the options of `train`, and `distributed` is its process group.
    """
    model = FewShotModel(recipe)
    validate_recipe(recipe, model, device_config)
    samplers = _build_samplers(store, recipe, model, seed, fixed_episodes)
    for stage, sampler in zip(recipe.stages, samplers, strict=True):
        select_loader(loader_name, sampler.store, recipe.images, stage.augment, device_config.device)
    return TrainingPlan(
        store=store,
        recipe=recipe,
        seed=seed,
        loader_name=loader_name,
        device_config=device_config,
        fixed_episodes=fixed_episodes,
        distributed=distributed,
        samplers=samplers,
        validator=_build_validator(store, recipe, model.head.cost, device_config, fixed_episodes),
        memory_plans=[plan_memory(model, stage, recipe.images, device_config) for stage in recipe.stages],
    )


def validate_recipe(recipe: Recipe, model: FewShotModel, device_config: DeviceConfig) -> None:
    """Raise if the stages of `recipe` cannot train its `model` with `device_config`."""
    head = model.head
    ends_with_episodes = recipe.stages[-1].is_episodic
    trained_tensors = list(head.parameters() if ends_with_episodes else head.buffers())
    if model.is_backbone_frozen and not trained_tensors:
        raise FewshardError(
            f"With a frozen backbone, {recipe.method} has nothing to train. eval, predict and export take "
            "--backbone timm/NAME with no checkpoint."
        )
    for stage in recipe.stages:
        if stage.execution == "captured" and device_config.device.type != "cuda":
            raise FewshardError('execution = "captured" records a CUDA graph, so it needs a GPU.')
        feature_shape = model.measure_feature_shape(recipe.images.size // 2) if stage.half_size else model.feature_shape
        if stage.is_episodic:
            if head.needs_episodes and feature_shape != model.feature_shape:
                raise FewshardError(f"{recipe.method}'s head is built for one image size. Set half_size = 0.")
            head.require_shape(recipe.method, recipe.test, stage, f"stage {stage.name}")
    if head.needs_episodes and not ends_with_episodes:
        raise FewshardError(f"Only episodes can train {recipe.method}'s head. End the recipe with a stage of them.")


def _build_samplers(
    store: Store, recipe: Recipe, model: FewShotModel, seed: int, fixed_episodes: FixedEpisodes
) -> list[Sampler]:
    first_episodic = next((index for index, stage in enumerate(recipe.stages) if stage.is_episodic), None)
    fixed_sampler = fixed_episodes.build_training_sampler(store, recipe, first_episodic)
    samplers: list[Sampler] = []
    for index, (stage, step_count) in enumerate(zip(recipe.stages, recipe.get_max_steps(), strict=True)):
        if fixed_sampler and index == first_episodic:
            samplers.append(fixed_sampler)
        elif store.is_episode_shards and step_count:
            raise FewshardError(f"Stage {stage.name} needs a whole store. Add --store, or choose another --recipe.")
        else:
            # The first episodes are those that `freeze` and `fewshard.episodes` give for the same seed.
            stream = "" if index == first_episodic else f"stage{index}"
            samplers.append(build_objective(stage, model, store).build_sampler(store, seed, stream))
    return samplers


def _build_validator(
    store: Store, recipe: Recipe, head_cost: float, device_config: DeviceConfig, fixed_episodes: FixedEpisodes
) -> Validator | None:
    if fixed_episodes.val:
        fixed_episodes.val.require_options(**asdict(recipe.test.shape))
    elif store.is_episode_shards:
        if any(stage.schedule == "plateau" for stage in recipe.stages):
            raise FewshardError("A plateau schedule needs validation. Add --store, or --frozen val episodes.")
        logger.info("With no --store and no --frozen val episodes there is no validation: best.pt is the last step.")
        return None
    if not any(stage.validates for stage in recipe.stages):
        return None
    return Validator(store, recipe, head_cost, device_config, fixed_episodes.val)
