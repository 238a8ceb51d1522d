"""Reference Baseline++, which fits its classifier with autograd and `torch.optim.SGD`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from fsl_train.models.methods.baseline import generate_initial_weights, generate_support_orders
from tests.references.base import ReferenceNetwork, flatten_maps


class ReferenceClassifier(nn.Module):
    def __init__(self, weights):
        super().__init__()
        linear = nn.Linear(weights.shape[1], len(weights), bias=False)
        linear.weight = nn.Parameter(weights.detach().clone())
        self.linear = weight_norm(linear)
        self.scale = 2 if len(weights) <= 200 else 10

    def forward(self, x):
        return self.scale * self.linear(x / (x.norm(dim=1, keepdim=True) + 1e-5))


class ReferenceBaseline(ReferenceNetwork):
    def compute_logits(self, support, query):
        """Return the logits of `query`. `support` contains each class's maps, and the classes may differ in size."""
        vectors = flatten_maps(torch.cat(list(support))).detach()
        labels = torch.tensor([label for label, maps in enumerate(support) for _ in maps], device=vectors.device)
        head = ReferenceClassifier(generate_initial_weights(len(support), vectors.shape[1]).to(vectors))
        optimizer = torch.optim.SGD(head.parameters(), self.options.lr, momentum=0.9, dampening=0.9, weight_decay=1e-3)
        with torch.enable_grad():
            for order in generate_support_orders(self.options.passes, len(vectors)):
                for indices in order.split(self.options.batch):
                    optimizer.zero_grad()
                    F.cross_entropy(head(vectors[indices]), labels[indices]).backward()
                    optimizer.step()
        return head(flatten_maps(query))


class ReferencePretrainingNetwork(ReferenceNetwork):
    def __init__(self, model, classifier):
        super().__init__(model)
        self.classifier = classifier

    def forward(self, images):
        return self.classifier(flatten_maps(self.backbone(images)))


def build_reference_network(model):
    return ReferenceBaseline(model).train(model.training)


def build_reference_pretraining_network(model, class_count):
    """Return the network that a whole-class stage of `model` trains, from images to `class_count` logits."""
    width = flatten_maps(torch.zeros(1, *model.feature_shape)).shape[1]
    return ReferencePretrainingNetwork(model, ReferenceClassifier(nn.Linear(width, class_count).weight))
