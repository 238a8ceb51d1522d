"""The episode files of `train --frozen`: one of train episodes, and optionally one of val episodes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from episodes.episode_file import EpisodeFile, EpisodeFileSampler, open_episode_file
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.schema import Recipe
from pipeline.store import Store
from pipeline.utils.errors import FewshardError


@dataclass(frozen=True)
class FixedEpisodes:
    """A run's episode files, and whether it may `repeat` the train episodes."""

    train: EpisodeFile | None = None
    val: EpisodeFile | None = None
    repeat: bool = False

    @classmethod
    def open(cls, locations: Sequence[str | Path], repeat: bool) -> FixedEpisodes:
        """Open the files at `locations`, which are paths or URLs, for a run that may `repeat` them."""
        files: dict[str, EpisodeFile] = {}
        for file in map(open_episode_file, locations):
            split = file.header.split
            if split == "test":
                raise FewshardError(f"{file.location} holds test episodes, which are never trained or selected on.")
            if split in files:
                raise FewshardError(f"--frozen names two sets of {split} episodes. Give one.")
            files[split] = file
        if repeat and "train" not in files:
            raise FewshardError("--repeat has no effect without --frozen train episodes.")
        return cls(**files, repeat=repeat)

    @property
    def files(self) -> list[EpisodeFile]:
        return [file for file in (self.train, self.val) if file]

    def describe_files(self) -> tuple[dict[str, Any], ...]:
        """Return the files' headers without their seeds, which distinguish one training procedure from another."""
        return tuple(file.header.model_dump(exclude={"seed", "format_version"}) for file in self.files)

    def complete_overrides(self, overrides: RecipeOverrides, store: Store) -> RecipeOverrides:
        """Return `overrides` with the files' shapes, and with a method that can train on `store`."""
        settings: dict[str, Any] = {}
        if self.val:
            self.val.require_options(way=overrides.test_way, shot=overrides.shot)
            settings = {f"test.{key}": value for key, value in asdict(self.val.header.shape).items()}
        if self.train:
            self.train.require_options(way=overrides.way, shot=overrides.shot, query=overrides.query)
            overrides = overrides.replace(**asdict(self.train.header.shape))
        if store.is_episode_shards and not (overrides.recipe or overrides.method):
            overrides = overrides.replace(method="protonet")  # the default recipe needs a whole store
        return overrides.replace(settings=settings | overrides.settings)

    def build_training_sampler(
        self, store: Store, recipe: Recipe, stage_index: int | None
    ) -> EpisodeFileSampler | None:
        """Return the train file's sampler on `store`, for the first episodic stage of `recipe`, at `stage_index`."""
        if not self.train:
            return None
        lengths = recipe.get_max_steps()
        stages = [stage for stage, length in zip(recipe.stages, lengths, strict=True) if length and stage.is_episodic]
        if stage_index is None or len(stages) != 1 or stages[0].splits != ("train",):
            raise FewshardError("--frozen needs a run with exactly one stage of episodes, on the train split.")
        (stage,) = stages
        self.train.require_options(**asdict(stage.shape))
        required_count = lengths[stage_index] * stage.episodes
        available_count = self.train.header.episodes
        if required_count > available_count and not self.repeat:
            max_steps = sum(lengths) * (available_count // stage.episodes) // lengths[stage_index]
            raise FewshardError(
                f"The run needs {required_count:,} episodes, and {self.train.location} holds {available_count:,}. "
                f"Lower --steps to about {max_steps:,}, freeze more, or reuse them with --repeat."
            )
        return EpisodeFileSampler(self.train, store)


NO_FIXED_EPISODES = FixedEpisodes()
