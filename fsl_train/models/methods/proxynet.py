"""Proxy Network for Few Shot Learning: Xiao, Liu and Hsaio."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.functional import FeatureShape, compute_prototypes, compute_squared_distances
from fsl_train.models.layers.relation import RelationModule
from fsl_train.models.layers.relation3d import Relation3d
from fsl_train.models.methods.base import Method
from fsl_train.runtime.precision import disable_autocast, to_full_precision
from pipeline.utils.config import BaseConfig

POOLED_SHAPE = (32, 5, 5)  # the proxy network reads feature maps that are average-pooled to this shape


class ProxyNet(Method):
    """A head that compares a query with each class's proxy, a weighted sum of its supports, by a learned metric."""

    class Options(BaseConfig):
        """The recipe's [options] table for ProxyNet."""

        representative: Literal["learned", "mean", "sum"] = "learned"
        metric: Literal["conv3d", "fc", "euclidean"] = "conv3d"
        scale: PositiveFloat = 1.0
        normalize: bool = False  # the proxy network reads unit vectors, and its weights sum to 1

    variant = Variant(maps=True)
    fixed_shot = True  # a proxy's magnitude grows with the number of supports
    needs_episodes = True
    mixed_precision = True
    supports_cuda_graph = True
    cost = 0.9

    def __init__(self, options: Options, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__(options, features, way, shot)
        channels = features[0]
        self.excite = _build_gate(channels, max(1, channels // 16), channels)
        self.proxy = ProxyWeights(features, options.normalize) if options.representative == "learned" else None
        self.conv3d = Relation3d(channels) if options.metric == "conv3d" else None
        self.fc = RelationModule(features) if options.metric == "fc" else None

    @classmethod
    def get_backbone_variant(cls, options: Options) -> Variant:
        """Return a variant with large feature maps, unless `options` selects the Euclidean metric."""
        return Variant(maps=options.metric != "euclidean")

    def prepare(self, features: Tensor) -> Tensor:
        """Return `features` [n, C, H, W] after squeeze-and-excitation, as [n, H, W, C]."""
        maps = features.permute(0, 2, 3, 1)
        return maps * self.excite(maps.mean((1, 2), keepdim=True))

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the scaled negative distances from `query` to the proxies of `support` under `mask`."""
        with disable_autocast(query):
            proxies = self._compute_proxies(to_full_precision(support), mask)
        return -self.options.scale * self._compute_distances(proxies, query)

    def compute_support_weights(self, support: Tensor, mask: Tensor | None) -> Tensor | None:
        """Return the weights [E, way, shot] of `support` in its proxies, or None if there is no proxy network.

        The weights of padding, where `mask` is false, are meaningless.
        """
        if self.proxy is None:
            return None
        weights = self.proxy(support)
        if self.options.normalize or self.options.metric == "euclidean":
            if mask is not None:
                weights = weights.masked_fill(~mask, -torch.inf)
            weights = weights.softmax(2)
        if mask is not None:  # a class's only support is its proxy
            weights = weights.masked_fill(mask.sum(2, keepdim=True) == 1, 1)
        return weights

    def _compute_proxies(self, support: Tensor, mask: Tensor | None) -> Tensor:
        """Return the proxies [E, way, H, W, C] of `support` [E, way, shot, H, W, C]."""
        if self.options.representative == "mean" or support.shape[2] == 1:
            return compute_prototypes(support, mask)
        if mask is not None:
            support = support * mask[..., None, None, None]
        weights = self.compute_support_weights(support, mask)
        if weights is None:
            return support.sum(2)
        return (weights.unsqueeze(2) @ support.flatten(3)).view_as(support[:, :, 0])

    def _compute_distances(self, proxies: Tensor, query: Tensor) -> Tensor:
        if self.conv3d is not None:
            return self.conv3d(proxies, query)
        if self.fc is not None:
            return self.fc(proxies.unsqueeze(2), query).squeeze(-1)
        with disable_autocast(query):
            return compute_squared_distances(to_full_precision(query).flatten(2), proxies.flatten(2))


class ProxyWeights(nn.Module):
    """The proxy network, which computes a support's weight from its pooled features and their sum over its class."""

    def __init__(self, feature_shape: FeatureShape, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize
        self.gate = _build_gate(2 * math.prod(POOLED_SHAPE), 32, 1)
        # Adaptive average pooling is one matrix per axis, since few export formats support it with unequal windows.
        for axis, size, pooled_size in zip(("channels", "rows", "columns"), feature_shape, POOLED_SHAPE, strict=True):
            window_mask = F.adaptive_avg_pool1d(torch.eye(size), pooled_size) > 0
            self.register_buffer(axis, window_mask, persistent=False)

    def forward(self, support: Tensor) -> Tensor:
        """Return the weights [E, way, shot] of `support` [E, way, shot, H, W, C]."""
        vectors = self._pool_features(support)
        class_sums = vectors.sum(2, keepdim=True)
        if self.normalize:
            # Adam updates all 1,600 weights of a unit together, so large inputs of one sign saturate the sigmoid.
            vectors = F.normalize(vectors, dim=-1)
            class_sums = F.normalize(class_sums, dim=-1)
        return self.gate(torch.cat([vectors, class_sums.expand_as(vectors)], -1)).squeeze(-1)

    def _pool_features(self, support: Tensor) -> Tensor:
        """Return `support` [E, way, shot, H, W, C] pooled to POOLED_SHAPE and flattened, as [E, way, shot, D]."""
        channel_matrix, row_matrix, column_matrix = (
            window_mask.to(support.dtype) / window_mask.sum(0) for window_mask in self.buffers()
        )
        pooled = (row_matrix.T @ support.flatten(4)).unflatten(4, support.shape[4:])
        pooled = column_matrix.T @ pooled @ channel_matrix
        return pooled.movedim(-1, 3).flatten(3)


def _build_gate(in_features: int, hidden_features: int, out_features: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(in_features, hidden_features, bias=False),
        nn.ReLU(),
        nn.Linear(hidden_features, out_features, bias=False),
        nn.Sigmoid(),
    )
