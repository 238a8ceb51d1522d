"""Reference DN4, which applies `topk` to all cosines."""

import torch

from tests.references.base import ReferenceNetwork, compute_descriptors


class ReferenceDN4(ReferenceNetwork):
    def compute_logits(self, support, query):
        """Return the logits of `query`. `support` contains each class's maps, and the classes may differ in size."""
        query = compute_descriptors(query)
        logits = []
        for maps in support:
            descriptors = compute_descriptors(maps).flatten(0, 1)
            neighbor_count = min(self.options.k, len(descriptors))
            logits.append((query @ descriptors.T).topk(neighbor_count).values.sum((1, 2)))
        scale = 1 if self.options.scale is None else self.options.scale / (self.options.k * query.shape[1])
        return scale * torch.stack(logits, 1)


def build_reference_network(model):
    return ReferenceDN4(model).train(model.training)
