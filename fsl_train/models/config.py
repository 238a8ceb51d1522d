"""The keys of a recipe that define a model."""

from typing import Any, Literal

from pydantic import Field

from episodes.sampler import Shape
from pipeline.images.preprocessing import Preprocessing
from pipeline.utils.config import BaseConfig


class EpisodeShapeConfig(BaseConfig):
    """The shape of the episodes that a model is built for."""

    way: int = 5
    shot: int = 5
    query: int = 15

    @property
    def shape(self) -> Shape:
        return Shape(self.way, self.shot, self.query)


class ModelConfig(BaseConfig):
    """A method, a backbone and their inputs."""

    method: str = "protonet"
    backbone: str = "conv4"
    last_relu: bool = True
    # At test, average an image's features with its mirror image's. "auto" does so except on a user's own images.
    flip_average: bool | Literal["auto"] = False
    native_embedding: bool = False  # see `Variant`. `resolve_recipe` turns it on for the models that it changes.
    freeze_backbone: bool = False  # only the head trains, and the backbone's features are cached
    options: dict[str, Any] = Field(default_factory=dict)  # the method's own
    images: Preprocessing  # the store's, for each key that the recipe omits
    test: EpisodeShapeConfig = EpisodeShapeConfig()
