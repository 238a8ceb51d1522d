"""Reference SimpleShot."""

import torch

from tests.references.base import ReferenceNetwork, flatten_maps


class ReferenceSimpleShot(ReferenceNetwork):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("mean", model.head.seen.running_mean.clone())

    def normalize_features(self, maps):
        centered = flatten_maps(maps) - (self.mean if self.options.centre else 0)
        return centered / centered.norm(dim=1, keepdim=True)

    def compute_logits(self, support, query):
        prototypes = torch.stack([self.normalize_features(maps).mean(0) for maps in support])
        return -self.options.scale * ((self.normalize_features(query)[:, None] - prototypes) ** 2).sum(2)


def build_reference_network(model):
    return ReferenceSimpleShot(model).train(model.training)
