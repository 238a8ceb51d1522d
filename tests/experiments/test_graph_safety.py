"""Tests of the `supports_cuda_graph` declarations, on the meta device. `check` covers the built-in defaults."""

import pytest
import torch

from fsl_train.experiments.graph_safety import assert_capturable
from fsl_train.recipes.schema import Stage
from fsl_train.training.memory import declares_cuda_graph
from tests.references.agreement import build_model

EPISODE_STAGE = Stage(name="a", steps=1, episodes=2, way=3, shot=2, query=2, swap_roles=True)
CLASS_STAGE = Stage(name="a", kind="classes", steps=1, batch=4, label_smoothing=0.1)


@pytest.mark.parametrize("stage", [EPISODE_STAGE, CLASS_STAGE], ids=lambda stage: stage.kind)
def test_protonet_with_summaries_is_capturable(stage):
    model = build_model("protonet", 32, metric="cosine", summaries=["mean", "layout", "covariance"])
    assert declares_cuda_graph(model, stage)
    assert_capturable(model, stage)


def test_baseline_declares_a_graph_for_whole_class_stages_only():
    model = build_model("baseline++")
    assert declares_cuda_graph(model, CLASS_STAGE)
    assert not declares_cuda_graph(model, EPISODE_STAGE)
    with pytest.raises(AssertionError, match="copies a CPU tensor"):
        assert_capturable(model, EPISODE_STAGE)


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda x: x * x.max().item(), "reads from the device"),
        (lambda x: x if x.any() else -x, "reads from the device"),
        (lambda x: x - x[x > 0].mean(), "reads from the device"),
        (lambda x: x.cpu(), "reads from the device"),
        (lambda x: x + torch.ones(1).to(x), "copies a CPU tensor"),
        (lambda x: x[:, torch.arange(2)], "copies a CPU tensor"),
        (lambda x: x + x.new_tensor([1.0]), "copies host data"),
        (lambda x: x[:, [0, 1]], "copies host data"),
    ],
)
def test_transfer_is_detected(prepare, message):
    model = build_model("protonet")
    model.head.prepare = lambda features: prepare(features.flatten(1))
    with pytest.raises(AssertionError, match=message):
        assert_capturable(model, EPISODE_STAGE)
