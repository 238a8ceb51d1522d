"""Reference RelationNet, which concatenates every (query, class) pair before the first convolution."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.references.backbones import build_reference_block
from tests.references.base import ReferenceNetwork


class ReferenceRelationModule(nn.Module):
    def __init__(self, relation):
        super().__init__()
        self.layers = nn.Sequential(
            build_reference_block(relation.first),
            build_reference_block(relation.second),
            nn.Flatten(),
            copy.deepcopy(relation.linear),
        )

    def forward(self, classes, queries):
        """Return the scores [queries, way] for `classes` [way, C, H, W] and `queries` [queries, C, H, W]."""
        pairs = torch.cat(torch.broadcast_tensors(classes[None], queries[:, None]), 2)
        return self.layers(pairs.flatten(0, 1)).view(len(queries), len(classes))


class ReferenceRelationNet(ReferenceNetwork):
    def __init__(self, model):
        super().__init__(model)
        self.relation = ReferenceRelationModule(model.head.relation)

    def compute_logits(self, support, query):
        return self.relation(support.mean(1), query)

    def loss(self, logits, labels):
        if self.options.loss == "cross_entropy":
            return F.cross_entropy(logits, labels)
        return F.mse_loss(logits.sigmoid(), F.one_hot(labels, logits.shape[1]).to(logits.dtype))


def build_reference_network(model):
    return ReferenceRelationNet(model).train(model.training)
