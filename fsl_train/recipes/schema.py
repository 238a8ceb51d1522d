"""A recipe: a model, a test protocol and a typed list of training stages."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from episodes.draws import Augment
from episodes.sampler import Shape
from fsl_train.models.config import EpisodeShapeConfig, ModelConfig
from pipeline.utils.config import BaseConfig

MAX_TEST_EPISODES = 100_000
MAX_STEPS = 10**9
StepCount = Annotated[int, Field(gt=0, le=MAX_STEPS)]
# The keys that only one kind of stage takes.
KEYS_BY_KIND = {
    "episodes": ("way", "shot", "query", "swap_roles"),
    "classes": ("batch", "classifier", "label_smoothing"),
}


class Stage(BaseConfig):
    """One stage of training: its data, objective, optimiser and schedule."""

    name: str = Field(pattern=r"^[A-Za-z][\w-]*$")
    kind: Literal["episodes", "classes"] = "episodes"
    steps: StepCount | Literal["best"]  # "best": as many as the previous stage took to reach its best
    splits: tuple[Literal["train", "val"], ...] = Field(default=("train",), min_length=1)
    start: Literal["last", "best", "scratch"] = "last"  # which weights it starts from
    fresh_best: bool = False  # best.pt comes from this stage even if an earlier one validated better
    patience: StepCount | None = None  # stop after this many steps without a better validation
    episodes: int = Field(default=1, ge=1, le=1024)  # in each step; a whole-class batch counts as one
    augment: Augment = Augment()
    half_size: float = Field(default=0, ge=0, le=1)  # the initial fraction of the stage that trains on halved images
    recompute: bool | None = None  # trade time for memory in the backbone; by default, only if an episode needs it
    # A step's episodes run one at a time, in one batch, or in one batch as a CUDA graph.
    execution: Literal["auto", "serial", "batched", "captured"] = "auto"

    way: int = 5
    shot: int = 5
    query: int = 15
    swap_roles: bool = False  # rotate supports and queries, so that every image of an episode is a support

    batch: int = Field(default=128, ge=2)
    classifier: Literal["cosine", "linear", "baseline++"] = "cosine"
    label_smoothing: float = Field(default=0, ge=0, lt=1)

    optimizer: Literal["adam", "adamw", "sgd", "muon"] = "adam"
    lr: PositiveFloat = 1e-3
    momentum: float = Field(default=0.9, ge=0, lt=1)  # Nesterov's for SGD, the first beta for Adam
    weight_decay: NonNegativeFloat = 0
    freeze_norm: bool = False  # batch norm uses its running statistics

    schedule: Literal["constant", "linear", "step", "plateau"] = "constant"
    warmup: float = Field(default=0, ge=0, le=1)  # fraction of the stage
    hold: float = Field(default=0, ge=0, lt=1)  # linear: fraction of the stage before the decay starts
    period: StepCount = 2000  # step: steps between decays; plateau: steps without a better validation
    factor: float = Field(default=0.5, gt=0, le=1)  # multiplies the learning rate at each decay
    min_lr: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        for key in self.get_unused_keys() & self.model_fields_set:
            raise ValueError(f"{key} has no effect with kind = {self.kind} and schedule = {self.schedule}")
        if self.recompute and self.execution not in ("auto", "serial"):
            raise ValueError('recompute needs execution = "serial"')
        if len(set(self.splits)) < len(self.splits):
            raise ValueError("splits names a split twice")
        if not self.validates and (self.patience or self.schedule == "plateau"):
            raise ValueError("a stage that trains on val has no validation, so it can have no patience or plateau")
        return self

    def get_unused_keys(self) -> set[str]:
        """Return the keys that have no effect with this stage's `kind` and `schedule`."""
        keys = {key for kind, kind_keys in KEYS_BY_KIND.items() if kind != self.kind for key in kind_keys}
        if self.schedule != "linear":
            keys.add("hold")
        if self.schedule not in ("step", "plateau"):
            keys |= {"period", "factor"}
        return keys

    @property
    def is_episodic(self) -> bool:
        """Whether its batches are episodes, as opposed to whole-class batches."""
        return "way" in KEYS_BY_KIND[self.kind]

    @property
    def shape(self) -> Shape:
        """The shape of its episodes."""
        return Shape(self.way, self.shot, self.query)

    @property
    def images_per_step(self) -> int:
        """The number of images in one step, over all ranks."""
        return self.episodes * (self.shape.image_count if self.is_episodic else self.batch)

    @property
    def validates(self) -> bool:
        """Whether it can be validated, which it cannot if it trains on the val split."""
        return "val" not in self.splits

    def describe(self) -> str:
        """Return the contents of a step, as text."""
        if self.is_episodic:
            return f"{self.episodes} x {self.shape} episodes"
        return f"{self.episodes} x {self.batch} images of all classes"


class EvaluationConfig(EpisodeShapeConfig):
    """The episodes of `eval`, and the shape of validation's."""

    episodes: int = Field(default=600, ge=2, le=MAX_TEST_EPISODES)


class ValidationConfig(BaseConfig):
    """The size and interval of validation, and the metric that selects best.pt."""

    episodes: int = Field(default=600, ge=2, le=MAX_TEST_EPISODES)
    min_episodes: int = Field(default=20, ge=2, le=MAX_TEST_EPISODES)  # a short run may get as few as this
    every: StepCount = 100  # steps, at least: validation is kept to a small fraction of the run
    select: Literal["accuracy", "loss"] = "accuracy"


class Recipe(ModelConfig):
    """A model, its test protocol and its training stages."""

    description: str = ""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    adapt: bool = True  # --steps rescales the stages, and default shapes shrink to fit a small store
    period_unit: Literal["episodes", "steps"] = "episodes"  # what --episodes preserves of period and patience
    max_epochs: PositiveFloat | None = None  # a small store shortens the run to this many passes over its images
    stop_at: StepCount | None = None  # the run ends at this step, wherever its schedule is
    test: EvaluationConfig = EvaluationConfig()
    validation: ValidationConfig = ValidationConfig()
    stages: tuple[Stage, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _validate_stage_order(self) -> Self:
        if len({stage.name for stage in self.stages}) < len(self.stages):
            raise ValueError("two stages have the same name")
        for previous, stage in zip((None, *self.stages), self.stages, strict=False):
            if "best" in (stage.steps, stage.start) and not (previous and previous.validates):
                raise ValueError(f'stage {stage.name} uses "best", but no validated stage comes just before it')
            if previous and not previous.validates and stage.validates and stage.start != "scratch":
                raise ValueError(f"stage {stage.name} would validate on classes that {previous.name} trained on")
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe as TOML can hold it, without the stage keys that have no effect."""
        fields = super().to_dict()
        for stage, table in zip(self.stages, fields["stages"], strict=True):
            for key in stage.get_unused_keys():
                del table[key]
        return fields

    def adapt_to_own_images(self) -> Self:
        """Return the recipe for a user's own images, in which a mirror image may be another class."""
        return self.replace(flip_average=False) if self.flip_average == "auto" else self

    def get_max_steps(self) -> list[int]:
        """Return each stage's length if none stops early. The steps after `stop_at` are not counted."""
        lengths: list[int] = []
        for stage in self.stages:
            length = lengths[-1] if stage.steps == "best" else stage.steps
            if self.stop_at is not None:
                length = min(length, self.stop_at - sum(lengths))
            lengths.append(length)
        return lengths
