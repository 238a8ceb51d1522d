"""Tests that apply to every registered method and backbone."""

import pytest
import torch

from fsl_train.experiments.conformance import ModelFixture
from fsl_train.models.backbones import BACKBONES
from fsl_train.models.backbones.base import Variant
from fsl_train.models.methods import METHODS
from fsl_train.models.methods.base import Method


@pytest.mark.parametrize("backbone", [name for name in BACKBONES if name != "conv4"])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "protonet"])
def test_backbone_receives_gradient_from_method(method, backbone):
    torch.manual_seed(0)
    fixture = ModelFixture(method, backbone, 32)
    logits = fixture.model(fixture.support[:1], fixture.query[:1])
    fixture.model.head.loss(logits, torch.tensor([[0, 1, 2, 0]])).sum().backward()
    gradient = next(fixture.model.backbone.parameters()).grad
    assert logits.shape == (1, 4, 3)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_built_in_methods_declare_capabilities():
    assert not Method.supports_cuda_graph
    assert all(METHODS[name].supports_cuda_graph for name in METHODS.built_in)
    assert [name for name in METHODS.built_in if METHODS[name].exports_embedding] == ["protonet"]


@pytest.mark.parametrize(
    ("name", "parameter_count", "size", "feature_shape"),
    [
        ("conv6", 187_200, 84, (64, 21, 21)),
        ("pyramid", 195_552, 84, (96, 21, 21)),
        ("resnet10", 4_905_792, 224, (512, 7, 7)),
        ("resnet18", 11_176_512, 224, (512, 7, 7)),
        ("resnet34", 21_284_672, 224, (512, 7, 7)),
        ("resnet12", 12_424_320, 84, (640, 5, 5)),
    ],
)
def test_backbone_has_published_parameter_count_and_feature_shape(name, parameter_count, size, feature_shape):
    backbone = BACKBONES[name](3, Variant(maps=True)).eval()
    assert sum(parameter.numel() for parameter in backbone.parameters()) == parameter_count
    assert backbone(torch.zeros(1, 3, size, size)).shape[1:] == feature_shape


@pytest.mark.parametrize("name", BACKBONES)
def test_disabling_last_relu_changes_only_final_activation(name):
    with_relu = BACKBONES[name](3, Variant(maps=True)).eval()
    without_relu = BACKBONES[name](3, Variant(maps=True, last_relu=False)).eval()
    without_relu.load_state_dict(with_relu.state_dict())
    images = torch.randn(2, 3, 32, 32)
    assert without_relu(images).min() < 0
    torch.testing.assert_close(without_relu(images).relu(), with_relu(images).relu())
