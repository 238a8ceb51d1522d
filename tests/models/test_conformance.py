"""Tests that the built-in methods and backbones pass the conformance checks, and that faulty methods fail them."""

import pytest
import torch
from torch import nn

import fewshard
from fsl_train.experiments.conformance import check
from fsl_train.models.backbones import BACKBONES
from fsl_train.models.methods import METHODS
from fsl_train.models.methods.protonet import ProtoNet


def find_failures(method, backbone, size):
    return {name: message for name, message in check(method, backbone, size).items() if message}


@pytest.mark.parametrize("method", METHODS)
def test_method_passes_checks(method):
    assert find_failures(method, "conv4", 48) == {}


@pytest.mark.parametrize("backbone", [name for name in BACKBONES if name != "conv4"])
def test_backbone_passes_checks(backbone):
    assert find_failures("protonet", backbone, 32) == {}


class QueryMixingMethod(ProtoNet):
    def forward(self, support, query, mask=None):
        return super().forward(support, query - query.mean(1, keepdim=True), mask)


class EpisodeMixingMethod(ProtoNet):
    def forward(self, support, query, mask=None):
        return super().forward(support.mean(0, keepdim=True), query, mask)


class MaskIgnoringMethod(ProtoNet):
    def forward(self, support, query, mask=None):
        return super().forward(support, query)


class TransposedLogitsMethod(ProtoNet):
    def forward(self, support, query, mask=None):
        return super().forward(support, query, mask).mT


class UnusedLayerMethod(ProtoNet):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.unused = nn.Linear(2, 2)


class UnsavedStateMethod(ProtoNet):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gain = 1 + torch.rand(())

    def forward(self, support, query, mask=None):
        return self.gain * super().forward(support, query, mask)


class SynchronizingMethod(ProtoNet):
    supports_cuda_graph = True

    def forward(self, support, query, mask=None):
        return super().forward(support, query, mask) if query.any() else query


@pytest.mark.parametrize(
    ("method", "check_name"),
    [
        (QueryMixingMethod, "queries are independent"),
        (EpisodeMixingMethod, "episodes are independent"),
        (MaskIgnoringMethod, "masked supports are ignored"),
        (TransposedLogitsMethod, "logits have the right shape"),
        (UnusedLayerMethod, "every parameter gets a gradient"),
        (UnsavedStateMethod, "a checkpoint round trips"),
        (SynchronizingMethod, "a declared CUDA graph can be captured"),
    ],
)
def test_check_detects_faulty_method(method, check_name, monkeypatch):
    monkeypatch.setattr(METHODS, "added", {})
    fewshard.register_method("faulty")(method)
    assert check_name in find_failures("faulty", "conv4", 32)
