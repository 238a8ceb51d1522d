"""The test conditions that results report: flip averaging and transduction."""

import json
from pathlib import Path

import torch

import fewshard
from fsl_train.models.methods.protonet import ProtoNet
from tests.helpers.stores import make_store


def test_flip_averaging_is_reported_and_disabled_outside_benchmarks(store, tmp_path, cli):
    benchmark_store = make_store(tmp_path / "cub", dataset="cub", seed=1)
    run = fewshard.train(benchmark_store, steps=2).run
    benchmark_result = fewshard.evaluate(run, benchmark_store, episodes=2)
    assert benchmark_result.test_time_augmentation
    assert "mirror image" in benchmark_result.notes[0]
    assert not fewshard.evaluate(run, store, episodes=2).test_time_augmentation
    assert not fewshard.Classifier(run).model.flip_average

    run_without_flips = fewshard.train(benchmark_store, steps=2, settings={"flip_average": False}).run
    _, stdout, _ = cli("compare", run, run_without_flips, "--episodes", 2, "--out", "classes.csv")
    assert "A: Test-time augmentation" in stdout
    assert "Test-time augmentation" in Path("classes.csv").read_text()


def test_flip_averaging_is_equivariant_and_disabled_in_training(store):
    settings = {"flip_average": True, "images.size": 32}
    model = fewshard.load_model(fewshard.train(store, method="protonet", steps=1, settings=settings).checkpoint)
    images = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(model.compute_features(images.flip(3)), model.compute_features(images).flip(3))
    assert not torch.allclose(model.compute_features(images), model.backbone(images), atol=1e-3)
    torch.testing.assert_close(model.train().compute_features(images), model.backbone(images))


def test_transductive_method_is_reported(checkpoint, monkeypatch, cli):
    command = ["eval", "--ckpt", checkpoint, "--episodes", 2]
    assert ", inductive," in cli(*command)[1]
    monkeypatch.setattr(ProtoNet, "transductive", True)
    assert ", transductive," in cli(*command)[1]
    assert json.loads(cli(*command, "--json")[1])["transductive"]
