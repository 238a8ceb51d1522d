"""Reference ProxyNet, which applies `Conv3d` to every (query, proxy) pair."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.references.base import ReferenceNetwork, embed_episode
from tests.references.relationnet import ReferenceRelationModule


def convert_norm_to_3d(norm):
    norm3d = nn.BatchNorm3d(norm.num_features).to(norm.weight)
    norm3d.load_state_dict(norm.state_dict())
    return norm3d


class ReferenceRelation3d(nn.Module):
    def __init__(self, relation):
        super().__init__()
        self.layers = nn.Sequential(
            copy.deepcopy(relation.conv1),
            convert_norm_to_3d(relation.norm1),
            nn.ReLU(),
            copy.deepcopy(relation.conv2),
            convert_norm_to_3d(relation.norm2),
            nn.ReLU(),
        )

    def forward(self, proxies, queries):
        pairs = torch.stack(torch.broadcast_tensors(proxies[None], queries[:, None]), 2)
        return self.layers(pairs.flatten(0, 1)).view(len(queries), len(proxies), -1).mean(-1)


def compute_squared_distances(proxies, queries):
    return (queries[:, None] - proxies[None]).square().flatten(2).sum(-1)


class ReferenceProxyNet(ReferenceNetwork):
    def __init__(self, model):
        super().__init__(model)
        head = model.head
        self.excite = copy.deepcopy(head.excite)
        self.gate = copy.deepcopy(head.proxy.gate) if head.proxy else None
        if head.conv3d:
            self.metric = ReferenceRelation3d(head.conv3d)
        elif head.fc:
            self.metric = ReferenceRelationModule(head.fc)
        else:
            self.metric = compute_squared_distances

    def embed_images(self, images):
        maps = self.backbone(images)
        return maps * self.excite(maps.mean((2, 3)))[..., None, None]

    def compute_proxy(self, maps):
        """Return the proxy [C, H, W] of one class's `maps` [shot, C, H, W]."""
        if len(maps) == 1:
            return maps[0]
        if self.options.representative != "learned":
            return maps.mean(0) if self.options.representative == "mean" else maps.sum(0)
        vectors = [F.adaptive_avg_pool3d(x[None], (32, 5, 5)).flatten() for x in (*maps, maps.sum(0))]
        if self.options.normalize:
            vectors = [vector / vector.norm() for vector in vectors]
        *support_vectors, class_sum = vectors
        weights = torch.cat([self.gate(torch.cat([vector, class_sum])) for vector in support_vectors])
        if self.options.normalize or self.options.metric == "euclidean":
            weights = weights.softmax(0)
        return (weights[:, None, None, None] * maps).sum(0)

    def forward(self, support, query):
        support, query = embed_episode(self.embed_images, support, query)
        proxies = torch.stack([self.compute_proxy(maps) for maps in support])
        return -self.options.scale * self.metric(proxies, query)


def build_reference_network(model):
    return ReferenceProxyNet(model).train(model.training)
