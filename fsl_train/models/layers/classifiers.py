"""Cosine classifiers over a fixed set of classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_train.models.layers.functional import compute_cosines, normalize_vectors


class CosineClassifier(nn.Module):
    """A cosine classifier with one learned scale: Gidaris and Komodakis (2018), arXiv:1804.09458."""

    def __init__(self, in_features: int, class_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(class_count, in_features) * (2 / in_features) ** 0.5)
        self.scale = nn.Parameter(torch.tensor(10.0))

    def forward(self, vectors: Tensor) -> Tensor:
        """Return the logits [n, classes] of `vectors` [n, D]."""
        return self.scale * compute_cosines(vectors, self.weight)


class WeightNormClassifier(nn.Module):
    """The cosine classifier of Baseline++, which has a learned gain for each class."""

    def __init__(self, in_features: int, class_count: int) -> None:
        super().__init__()
        self.weight = nn.Linear(in_features, class_count, bias=False).weight
        self.gain = nn.Parameter(self.weight.detach().norm(dim=1))

    def forward(self, vectors: Tensor) -> Tensor:
        """Return the logits [n, classes] of `vectors` [n, D]."""
        return normalize_vectors(vectors) @ compute_class_vectors(self.weight, self.gain[:, None]).T


def get_logit_scale(class_count: int) -> int:
    """Return the fixed scale of a Baseline++ classifier of `class_count` classes."""
    return 2 if class_count <= 200 else 10


def compute_class_vectors(weights: Tensor, gains: Tensor) -> Tensor:
    """Return the normalised `weights` [..., classes, D] times `gains` [..., classes, 1] and the logit scale."""
    return get_logit_scale(weights.shape[-2]) * gains * F.normalize(weights, dim=-1)
