"""SimpleShot: Wang et al. (2019), arXiv:1911.04623."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsl_train.models.layers.functional import (
    FeatureShape,
    compute_prototypes,
    compute_squared_distances,
    pool_and_flatten,
)
from fsl_train.models.methods.base import Method
from pipeline.utils.config import BaseConfig


class SimpleShot(Method):
    """A head that selects the nearest class mean, after centring and normalising the features."""

    class Options(BaseConfig):
        """The recipe's [options] table for SimpleShot."""

        centre: bool = True  # subtract the mean features of the training images
        scale: PositiveFloat = 10.0

    supports_cuda_graph = True
    scores_class_means = True

    def __init__(self, options: Options, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__(options, features, way, shot)
        width = pool_and_flatten(torch.zeros(1, *features)).shape[1]
        # Only the running mean is used. A batch norm's is updated once per step, however the step is split.
        self.seen = nn.BatchNorm1d(width, affine=False)

    @torch.no_grad()
    def observe(self, features: Tensor) -> None:
        """Update the running mean with `features` [n, C, H, W]."""
        vectors = pool_and_flatten(features)
        if vectors.shape[1] == self.seen.num_features:  # half-resolution images have fewer features
            self.seen(vectors)

    def prepare(self, features: Tensor) -> Tensor:
        """Return `features` [n, C, H, W] as unit vectors [n, D], centred first if `options.centre` is set."""
        vectors = pool_and_flatten(features)
        if self.options.centre:
            assert self.seen.running_mean is not None
            mean = vectors.mean(0) if self.seen.training else self.seen.running_mean
            vectors = vectors - mean
        return F.normalize(vectors, dim=1)

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the scaled negative squared distances from `query` to the prototypes of `support` under `mask`."""
        return -self.options.scale * compute_squared_distances(query, compute_prototypes(support, mask))
