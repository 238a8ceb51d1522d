"""Feature map reconstruction networks: Wertheimer, Tang and Hariharan (2021), arXiv:2012.01506.

Ridge regression reconstructs a query's descriptors X from a class's. The residual is X R, where R depends only on the
class, so the squared error is the inner product of X'X with R R'. No reconstruction is computed per (query, class).
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.functional import FeatureShape
from fsl_train.models.methods.base import Method
from pipeline.utils.config import BaseConfig


class FRN(Method):
    """A head that scores a class by how well its descriptors reconstruct the query's."""

    class Options(BaseConfig):
        """The recipe's [options] table for FRN."""

        unit: bool = True  # normalise each descriptor to length 1
        scale: PositiveFloat = 16.0  # the initial gain of the logits
        ridge: PositiveFloat = 1.0  # the initial gain of the ridge penalty

    variant = Variant(positions=True)
    supports_cuda_graph = True
    cost = 0.05
    test_batch_values = 2**20

    def __init__(self, options: Options, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__(options, features, way, shot)
        self.log_gains = nn.Parameter(torch.zeros(3))  # of the penalty, the reconstruction and the logits

    def prepare(self, features: Tensor) -> Tensor:
        """Return the descriptors [n, positions, C] of `features` [n, C, H, W]."""
        descriptors = features.flatten(2).mT
        return F.normalize(descriptors, dim=2) if self.options.unit else descriptors

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the scaled negative errors of reconstructing `query` from the classes of `support` under `mask`."""
        return self.bind(support, mask)(query)

    def bind(self, support: Tensor, mask: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Solve the ridge regression of each class of `support` under `mask`, and return a function to logits."""
        shot, position_count, channels = support.shape[2:]
        penalty_gain, reconstruction_gain, logit_gain = self.log_gains.exp()
        class_sizes: Tensor | int = shot
        if mask is not None:
            support = support.where(mask[..., None, None], 0)
            class_sizes = mask.sum(2)[..., None, None].to(support.dtype)
        descriptors = support.flatten(2, 3)
        identity = torch.eye(channels, dtype=support.dtype, device=support.device)
        penalty = self.options.ridge * penalty_gain * class_sizes * position_count / channels + 1e-6
        # inv_ex does not synchronise with the device to report a singular matrix, and this one is never singular.
        inverse = torch.linalg.inv_ex(descriptors.mT @ descriptors + penalty * identity).inverse
        reconstruction = identity - penalty * inverse
        residual = identity - reconstruction_gain * reconstruction
        weights = -self.options.scale * logit_gain / position_count * (residual @ residual.mT).flatten(2).mT
        return lambda query: (query.mT @ query).flatten(2) @ weights
