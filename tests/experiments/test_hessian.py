"""`hessian`: its spectra, its files and its validation."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.sampler import EpisodeSampler, Shape
from fsl_train.checkpoint import Checkpoint
from fsl_train.experiments.hessian import hessian
from fsl_train.models.backbones import BACKBONES
from fsl_train.training.train import train
from pipeline.utils.errors import FewshardError


def build_tiny_backbone(channels, variant):
    return nn.Sequential(nn.Conv2d(channels, 3, 3, stride=3), nn.BatchNorm2d(3), nn.Tanh(), nn.MaxPool2d(4))


@pytest.fixture(autouse=True)
def register_tiny_backbone(monkeypatch):
    monkeypatch.setitem(BACKBONES.added, "tiny", build_tiny_backbone)


def train_checkpoint(store, out, seed=0, method="protonet", backbone="tiny"):
    options = {"way": 3, "test_way": 3, "shot": 2, "steps": 3, "device": "cpu"}
    return train(store, method=method, backbone=backbone, seed=seed, out=out, **options).checkpoint


def compute_dense_spectrum(path, store, episode_count):
    """Return the eigenvalues, loss and weight norm of the checkpoint at `path`, from a dense fp64 Hessian."""
    checkpoint = Checkpoint.load(path)
    backbone = checkpoint.build_model().backbone.double()
    loader = open_loader("zarr", store, ["train"], checkpoint.recipe.images, Augment(), torch.device("cpu"))
    [batch] = loader.batches(EpisodeSampler(store, ["train"], Shape(3, 2, 2), 0), 0, 1, episode_count)
    shapes = {name: parameter.shape for name, parameter in backbone.named_parameters()}

    def compute_protonet_loss(flat_weights):
        chunks = flat_weights.split([shape.numel() for shape in shapes.values()])
        weights = {name: chunk.view(shape) for (name, shape), chunk in zip(shapes.items(), chunks, strict=True)}
        total = 0
        for images, labels in zip(batch.images, batch.labels, strict=True):
            vectors = torch.func.functional_call(backbone, weights, images.double()).flatten(1)
            distances = (vectors[6:, None] - vectors[:6].view(3, 2, -1).mean(1)).square().sum(-1)
            total += F.cross_entropy(-distances * 25 / vectors.shape[1], labels[6:]) / episode_count
        return total

    flat_weights = torch.cat([parameter.detach().flatten() for parameter in backbone.parameters()])
    matrix = torch.autograd.functional.hessian(compute_protonet_loss, flat_weights)
    return torch.linalg.eigvalsh(matrix).flip(0), compute_protonet_loss(flat_weights), flat_weights.norm()


def test_hessian_matches_dense_decomposition(store):
    checkpoints = [train_checkpoint(store, f"_run${seed}^$", seed) for seed in (0, 1)]
    result = hessian(checkpoints, episodes=3, query=2, device="cpu")
    for checkpoint, actual in zip(checkpoints, result.spectra, strict=True):
        eigenvalues, loss, weight_norm = compute_dense_spectrum(checkpoint, store, 3)
        assert actual.eigenvalues == pytest.approx(eigenvalues[:10].tolist(), rel=5e-4)
        assert actual.loss == pytest.approx(float(loss), rel=1e-4)
        assert actual.weight_norm == pytest.approx(float(weight_norm), rel=1e-4)
        assert all(actual.converged)
        assert actual.products < len(eigenvalues)
    assert json.loads(result.saved.read_text())["spectra"][1]["eigenvalues"] == result.spectra[1].eigenvalues
    assert Image.open(result.plot).format == "PNG"
    assert f"{result.spectra[0].eigenvalues[0]:.4g}" in result.text


def test_hessian_supports_conv4_and_never_overwrites_results(store):
    checkpoint = train_checkpoint(store, "run", backbone="conv4")
    first, second = (hessian([checkpoint], episodes=1, query=1, top=1, out="results", device="cpu") for _ in range(2))
    assert first.spectra == second.spectra
    assert first.spectra[0].eigenvalues[0] > 0
    assert len(list(Path("results").iterdir())) == 4
    with pytest.raises(FewshardError, match="already exists"):
        hessian([checkpoint], out=first.saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top": 0}, "--top"), ({"episodes": 0}, "--episodes"), ({"split": "tran"}, "Unknown split"), ({"way": 50}, "50")],
)
def test_hessian_rejects_invalid_options_before_writing(store, options, message):
    with pytest.raises(FewshardError, match=message):
        hessian([train_checkpoint(store, "run")], out="results", **options)
    assert not Path("results").exists()


def test_hessian_rejects_other_shot_for_fixed_shot_head(store):
    with pytest.raises(FewshardError, match="only with --shot 2"):
        hessian([train_checkpoint(store, "run", method="proxynet", backbone="conv4")], shot=1)


def test_hessian_rejects_excess_episodes_and_model_without_trainable_parameters(store, monkeypatch):
    run = train(store, method="protonet", steps=1).run
    with pytest.raises(FewshardError, match="from 1 to 100,000"):
        hessian(run, episodes=10**9)
    monkeypatch.setattr("fsl_train.experiments.hessian.get_free_bytes", lambda _: 10**8)
    with pytest.raises(FewshardError, match="held in memory"):
        hessian(run, episodes=10**5)
    frozen_run = train(store, method="simpleshot", steps=1, init=run, settings={"freeze_backbone": True}).run
    with pytest.raises(FewshardError, match="no Hessian"):
        hessian(frozen_run)
