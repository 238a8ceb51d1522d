"""Reference FRN, which reconstructs every query from every class, in the paper's form over the support descriptors."""

import copy

import torch

from tests.references.base import ReferenceNetwork, compute_descriptors


class ReferenceFRN(ReferenceNetwork):
    def __init__(self, model):
        super().__init__(model)
        self.log_gains = torch.nn.ParameterList([copy.deepcopy(model.head.log_gains)])

    def compute_logits(self, support, query):
        query = compute_descriptors(query, self.options.unit)
        alpha, beta, gamma = self.log_gains[0]
        logits = []
        for maps in support:
            descriptors = compute_descriptors(maps, self.options.unit).flatten(0, 1)
            penalty = self.options.ridge * len(descriptors) / descriptors.shape[1] * alpha.exp() + 1e-6
            identity = torch.eye(len(descriptors)).to(descriptors)
            inverse = torch.linalg.inv(descriptors @ descriptors.T + penalty * identity)
            hat_matrix = descriptors.T @ inverse @ descriptors
            logits.append(-((beta.exp() * query @ hat_matrix - query) ** 2).sum(2).mean(1))
        return self.options.scale * gamma.exp() * torch.stack(logits, 1)


def build_reference_network(model):
    return ReferenceFRN(model).train(model.training)
