"""Reference CTM, which runs the relation module once per shot."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.references.base import ReferenceNetwork, embed_episode
from tests.references.relationnet import ReferenceRelationModule


def copy_layers(module):
    """Return copies of the children of `module`: a convolution and its norm, or none for an identity."""
    return [copy.deepcopy(layer) for layer in module.children()]


class ReferenceBottleneck(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.branch = nn.Sequential(
            *copy_layers(block.narrow), nn.ReLU(), *copy_layers(block.middle), nn.ReLU(), *copy_layers(block.widen)
        )
        self.shortcut = nn.Sequential(*copy_layers(block.shortcut))

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


class ReferenceCTM(ReferenceNetwork):
    def __init__(self, model):
        super().__init__(model)
        head = model.head
        self.concentrator = nn.Sequential(*map(ReferenceBottleneck, head.concentrator))
        self.projector = nn.Sequential(*map(ReferenceBottleneck, head.projector))
        self.reshaper = nn.Sequential(*map(ReferenceBottleneck, head.reshaper))
        self.relation = ReferenceRelationModule(head.relation)
        self.apply_attention = torch.matmul if self.options.combine == "matrix" else torch.mul

    def compute_logits(self, support, query):
        prototypes = self.concentrator(support.flatten(0, 1)).unflatten(0, support.shape[:2]).mean(1)
        attention = self.projector(prototypes.flatten(0, 1)[None]).softmax(1)
        support, query = embed_episode(self.reshaper, support, query)
        support = self.apply_attention(support, attention)
        query = self.apply_attention(query, attention)
        return -torch.stack([self.relation(one_shot, query) for one_shot in support.unbind(1)]).mean(0)


def build_reference_network(model):
    return ReferenceCTM(model).train(model.training)
