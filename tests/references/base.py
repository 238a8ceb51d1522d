"""The base class and the functions that the reference networks share."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.references.backbones import build_reference_backbone


class ReferenceNetwork(nn.Module):
    """A network that embeds one episode as a single batch, with a copy of the backbone of `model`."""

    def __init__(self, model):
        super().__init__()
        self.backbone = build_reference_backbone(model.backbone)
        self.options = model.head.options

    def forward(self, support, query):
        return self.compute_logits(*embed_episode(self.backbone, support, query))

    def compute_logits(self, support, query):
        """Return the logits [queries, way] for the feature maps in `query` and each class's maps in `support`."""
        raise NotImplementedError

    def loss(self, logits, labels):
        return F.cross_entropy(logits, labels)


def embed_episode(network, support, query):
    """Apply `network` to `support` [way, shot, ...] and `query` [queries, ...] as one batch."""
    outputs = network(torch.cat([support.flatten(0, 1), query]))
    return outputs[: -len(query)].unflatten(0, support.shape[:2]), outputs[-len(query) :]


def flatten_maps(maps):
    """Return `maps` as vectors, after average pooling to at most 5x5."""
    if maps.shape[-1] > 5:
        maps = F.adaptive_avg_pool2d(maps, 5)
    return maps.flatten(1)


def compute_descriptors(maps, normalize=True):
    """Return the descriptors [n, positions, C] of `maps` [n, C, H, W], as unit vectors if `normalize` is set."""
    descriptors = maps.flatten(2).mT
    return F.normalize(descriptors, dim=2) if normalize else descriptors
