"""Relation networks: Sung et al. (2018), arXiv:1711.06025, in the form of Chen et al. (2019), arXiv:1904.04232."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.functional import FeatureShape, compute_prototypes
from fsl_train.models.layers.relation import RelationModule
from fsl_train.models.methods.base import Method
from pipeline.utils.config import BaseConfig


class RelationNet(Method):
    """A head that compares a query's feature map with each class's mean map by a convolutional network."""

    class Options(BaseConfig):
        """The recipe's [options] table for RelationNet."""

        loss: Literal["mse", "cross_entropy"] = "mse"

    variant = Variant(maps=True, pad_pooled=False)
    needs_episodes = True
    mixed_precision = True
    supports_cuda_graph = True
    cost = 0.15

    def __init__(self, options: Options, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__(options, features, way, shot)
        self.relation = RelationModule(features)

    def prepare(self, features: Tensor) -> Tensor:
        """Return `features` [n, C, H, W] as [n, H, W, C]."""
        return features.permute(0, 2, 3, 1)

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the relation scores, before their sigmoid, of `query` and the prototypes of `support` under `mask`."""
        prototypes = compute_prototypes(support, mask)
        return self.relation(prototypes.unsqueeze(2), query).squeeze(-1)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each episode's loss [E]: by default, the squared error of sigmoid(`logits`) from one-hot `labels`."""
        if self.options.loss == "cross_entropy":
            return super().loss(logits, labels)
        targets = labels.unsqueeze(-1) == torch.arange(logits.shape[-1], device=labels.device)
        return F.mse_loss(logits.sigmoid(), targets.to(logits.dtype), reduction="none").mean((1, 2))
