"""Tests of SimpleShot."""

import pytest
import torch

import fewshard
from tests.references.agreement import assert_matches_reference, build_model
from tests.references.simpleshot import build_reference_network


@pytest.mark.parametrize("class_sizes", [None, [[3, 1, 2], [1, 1, 2]]])
@pytest.mark.parametrize("centre", [True, False])
def test_matches_reference(centre, class_sizes):
    model = build_model("simpleshot", centre=centre).eval()
    model.head.seen.running_mean.normal_(std=0.02)
    assert_matches_reference(model, build_reference_network, sizes=class_sizes)


def test_running_mean_converges_to_mean_of_training_features(store):
    # With these settings, every step computes the same features of all 48 training images.
    settings = {"lr": 1e-9, "batch": 48, "augment": {"crop": "none", "flip": False}, "precision": "fp32"}
    result = fewshard.train(store, method="simpleshot", steps=70, settings=settings)
    model = fewshard.load_model(result.run / "last.pt")
    (batch,) = fewshard.episodes(store, way=6, shot=4, query=4, steps=1)
    running_mean = model.head.seen.running_mean.clone()
    expected = model.train().compute_features(batch.images[0]).flatten(1).mean(0)
    torch.testing.assert_close(running_mean, expected, rtol=0, atol=3e-3)
    assert running_mean.abs().max() > 0.3
