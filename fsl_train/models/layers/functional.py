"""Stateless tensor functions for heads and classifiers: prototypes, similarities and pooling."""

import torch.nn.functional as F
from torch import Tensor

from fsl_train.runtime.precision import to_full_precision

FeatureShape = tuple[int, int, int]  # channels, height, width

NORM_EPSILON = 1e-5


def compute_prototypes(support: Tensor, mask: Tensor | None) -> Tensor:
    """Return the class means [E, way, ...] of `support` [E, way, shot, ...] where `mask` [E, way, shot] is true."""
    if mask is None:
        return support.mean(2)
    weights = mask.to(support.dtype) / mask.sum(2, keepdim=True)
    feature_axes = [1] * (support.ndim - 3)
    return (support * weights.view(*mask.shape, *feature_axes)).sum(2)


def compute_cosines(x: Tensor, y: Tensor) -> Tensor:
    """Return the cosine similarities [..., m, n] between `x` [..., m, D] and `y` [..., n, D]."""
    # Dividing the products, instead of the vectors, saves a pass over `x`.
    return x @ F.normalize(y, dim=-1).mT / x.norm(dim=-1, keepdim=True).clamp_min(1e-12)


def compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Return the squared Euclidean distances [..., m, n] between `x` [..., m, D] and `y` [..., n, D]."""
    # Centring prevents catastrophic cancellation in the expanded square.
    mean = y.mean(-2, keepdim=True).detach()
    x = x - mean
    y = y - mean
    return x.square().sum(-1, keepdim=True) - 2 * x @ y.mT + y.square().sum(-1).unsqueeze(-2)


def normalize_vectors(vectors: Tensor) -> Tensor:
    """Return `vectors` [..., D] divided by the sum of their norms and NORM_EPSILON."""
    return vectors / (vectors.norm(dim=-1, keepdim=True) + NORM_EPSILON)


def pool_and_flatten(features: Tensor, max_size: int = 5) -> Tensor:
    """Return `features` [n, C, H, W] as full-precision vectors, average-pooled to at most `max_size` x `max_size`."""
    features = to_full_precision(features)
    if features.shape[-1] > max_size:
        features = F.adaptive_avg_pool2d(features, max_size)
    return features.flatten(1)
