"""Reference ProtoNet and feature pooling."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.references.base import ReferenceNetwork


def compute_reference_pooling(maps, kinds, standardize):
    """Return the concatenated poolings of `maps` named in `kinds`. `standardize` is applied to the covariance."""
    _, channels, height, width = maps.shape
    y, x = (torch.linspace(-1, 1, 2 * size + 1, dtype=maps.dtype)[1::2] for size in (height, width))
    weights = torch.exp(-0.85 * (y[:, None] ** 2 + x**2))
    poolings = {
        "mean": F.normalize((maps * weights).sum((2, 3))),
        "layout": F.normalize(F.adaptive_avg_pool2d(maps * weights, 3).flatten(1)),
    }
    if "covariance" in kinds:
        matrices = torch.stack([torch.cov(feature_map.flatten(1), aweights=weights.flatten()) for feature_map in maps])
        upper_triangle = matrices[:, torch.ones(channels, channels).triu().bool()]
        poolings["covariance"] = 2**0.5 * F.normalize(standardize(channels * F.normalize(upper_triangle)))
    return torch.cat([poolings[kind] for kind in kinds], 1)


class ReferenceProtoNet(ReferenceNetwork):
    def __init__(self, model):
        super().__init__(model)
        self.scale = model.head.scale
        self.log_gains = nn.ParameterList(map(copy.deepcopy, model.head.parameters()))  # one parameter, or none
        self.standardize = copy.deepcopy(getattr(model.head.summaries, "standardise", None))

    def compute_logits(self, support, query):
        if self.options.summaries:
            vectors = compute_reference_pooling(torch.cat([*support, query]), self.options.summaries, self.standardize)
            *support, query = vectors.split([*map(len, support), len(query)])
        prototypes = torch.stack([maps.flatten(1).mean(0) for maps in support])
        query = query.flatten(1)[:, None]
        if self.options.metric == "cosine":
            scores = F.cosine_similarity(query, prototypes[None], dim=2)
        else:
            scores = -((query - prototypes) ** 2).sum(2)
        gain = self.log_gains[0].exp() if self.log_gains else 1
        return self.scale * scores * gain


def build_reference_network(model):
    return ReferenceProtoNet(model).train(model.training)
