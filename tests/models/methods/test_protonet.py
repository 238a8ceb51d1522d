"""Tests of ProtoNet with feature pooling, which `options.summaries` selects."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fewshard
from fsl_train.models.methods.protonet import ProtoNet
from fsl_train.recipes.schema import Stage
from fsl_train.training.objectives import ClassObjective
from tests.references.agreement import assert_matches_reference, build_model
from tests.references.protonet import build_reference_network

POOLING_KINDS = ["mean", "layout", "covariance"]


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_feature_pooling_matches_reference(metric):
    assert_matches_reference(
        build_model("protonet", 32, metric=metric, scale="auto", summaries=POOLING_KINDS), build_reference_network, 32
    )


def test_subclass_does_not_inherit_cuda_graph_support():
    class EagerProtoNet(ProtoNet):
        pass

    assert not EagerProtoNet(ProtoNet.Options(), (64, 1, 1), 5, 5).supports_cuda_graph


def test_class_objective_adds_loss_of_covariance_classifier():
    model = build_model("protonet", 32, summaries=POOLING_KINDS)
    objective = ClassObjective(Stage(name="a", kind="classes", steps=1, classifier="linear"), model, 3)
    maps = torch.randn(6, 64, 2, 2)
    labels = torch.arange(6) % 3
    covariance = model.head.summaries.compute_covariance(maps)
    main_loss = F.cross_entropy(objective.classifier(maps.flatten(1)), labels)
    covariance_loss = F.cross_entropy(objective.others[0](covariance), labels)
    output = objective.classify_features(model, maps[None], labels[None])
    torch.testing.assert_close(output.loss, main_loss + covariance_loss)


def test_exported_embedding_matches_pooled_embedding(store):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = fewshard.train(store, recipe="miniimagenet-fast", steps=3, settings={"options.summaries": POOLING_KINDS})
    fewshard.export("model.onnx", run.checkpoint)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 24, 24, 3), np.uint8)
    (actual,) = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})
    preprocessing = store.preprocessing
    images = torch.tensor((pixels / 255 - preprocessing.mean) / preprocessing.std).float().permute(0, 3, 1, 2)
    expected = fewshard.load_model(run.checkpoint).embed_images(images).detach()
    assert actual.shape == (2, 96 + 9 * 96 + 96 * 97 // 2)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
