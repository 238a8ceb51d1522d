"""Reference MatchingNet, which calls PyTorch's LSTM modules. Its single-letter variables follow the paper."""

import copy

import torch
import torch.nn.functional as F

from tests.references.base import ReferenceNetwork, flatten_maps


class ReferenceMatchingNet(ReferenceNetwork):
    def __init__(self, model):
        super().__init__(model)
        self.support_lstm = copy.deepcopy(model.head.support_lstm)
        self.query_cell = copy.deepcopy(model.head.query_cell)

    def compute_logits(self, support, query):
        """Return the logits of `query`. `support` contains each class's maps, and the classes may differ in size."""
        class_sizes = [len(maps) for maps in support]
        support = flatten_maps(torch.cat(list(support)))
        f = flatten_maps(query)
        forward_outputs, backward_outputs = self.support_lstm(support)[0].chunk(2, 1)
        g = support + forward_outputs + backward_outputs

        h = f
        c = torch.zeros_like(f)
        for _ in range(len(g)):
            r = (h @ g.T).softmax(1) @ g
            h, c = self.query_cell(torch.cat([f, r], 1), (h, c))
            h = h + f

        cosines = (h / (h.norm(dim=1, keepdim=True) + 1e-5)) @ (g / (g.norm(dim=1, keepdim=True) + 1e-5)).T
        attention = (self.options.scale * cosines.relu()).softmax(1)
        probabilities = torch.stack([weights.sum(1) for weights in attention.split(class_sizes, 1)], 1)
        return (probabilities + 1e-6).log()

    def loss(self, logits, labels):
        return F.nll_loss(logits, labels)


def build_reference_network(model):
    return ReferenceMatchingNet(model).train(model.training)
