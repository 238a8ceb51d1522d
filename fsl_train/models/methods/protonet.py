"""Prototypical networks: Snell, Swersky and Zemel (2017), arXiv:1703.05175."""

import math
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.feature_pooling import FeaturePooling, PoolingKind
from fsl_train.models.layers.functional import (
    FeatureShape,
    compute_cosines,
    compute_prototypes,
    compute_squared_distances,
)
from fsl_train.models.methods.base import Method
from pipeline.utils.config import BaseConfig


class ProtoNet(Method):
    """A head that scores a query by its similarity to the mean embedding of each class."""

    class Options(BaseConfig):
        """The recipe's [options] table for ProtoNet."""

        metric: Literal["euclidean", "cosine"] = "euclidean"
        scale: PositiveFloat | Literal["auto"] = 1.0
        learn_scale: bool = False
        summaries: tuple[PoolingKind, ...] = ()  # poolings that are compared instead of the flattened features

    supports_cuda_graph = True
    exports_embedding = True
    scores_class_means = True

    def __init__(self, options: Options, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__(options, features, way, shot)
        self.scale = _compute_auto_scale(options, features) if options.scale == "auto" else options.scale
        self.log_gain = nn.Parameter(torch.zeros(())) if options.learn_scale else None
        self.summaries = FeaturePooling(options.summaries, features[0]) if options.summaries else None
        if self.summaries is not None and "covariance" in options.summaries:
            self.classified_widths = (self.summaries.standardise.num_features,)

    @classmethod
    def get_backbone_variant(cls, options: Options) -> Variant:
        """Return a variant without global pooling if `options` selects summaries, or else the default variant."""
        return Variant(positions=True) if options.summaries else cls.variant

    def prepare(self, features: Tensor) -> Tensor:
        """Return `features` [n, C, H, W] as pooled or flattened vectors [n, D]."""
        return features.flatten(1) if self.summaries is None else self.summaries(features)

    def also_classified(self, features: Tensor) -> list[Tensor]:
        """Return the covariance pooling of `features`, if it is among the summaries."""
        if self.summaries is None or not self.classified_widths:
            return []
        return [self.summaries.compute_covariance(features)]

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the scaled similarities of `query` to the prototypes of `support` under `mask`."""
        prototypes = compute_prototypes(support, mask)
        if self.options.metric == "cosine":
            similarities = compute_cosines(query, prototypes)
        else:
            similarities = -compute_squared_distances(query, prototypes)
        logits = self.scale * similarities
        return logits if self.log_gain is None else logits * self.log_gain.exp()


def _compute_auto_scale(options: ProtoNet.Options, feature_shape: FeatureShape) -> float:
    """Return a scale that keeps an untrained network's logits a few units apart, for any metric and feature count."""
    if options.metric == "cosine":
        return 10.0
    if options.summaries:
        return 25 / len(options.summaries)
    return 25 / math.prod(feature_shape)
