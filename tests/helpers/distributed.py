"""A run for several ranks, and its comparison with the same run in one process."""

import socket
from pathlib import Path

import pytest
import torch

import fewshard
from fsl_train.checkpoint import Checkpoint
from fsl_train.models.backbones import BACKBONES
from tests.helpers.runs import read_run_metrics, write_recipe

PLUGIN = """
from torch import nn
import fewshard

@fewshard.register_backbone("noisy")
def build_noisy_backbone(channels, variant):
    return nn.Sequential(nn.Conv2d(channels, 6, 5, 4, bias=False), nn.BatchNorm2d(6), nn.Tanh(), nn.Dropout(0.3))
"""

CLI = str(Path(fewshard.__file__).with_name("cli.py"))
ONE_THREAD = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def build_train_arguments(store, monkeypatch):
    """A whole-class stage that leaves a rank idle, then three episodes a step, with dropout and a head to train."""
    monkeypatch.setattr(BACKBONES, "added", {})
    Path("noisy.py").write_text(PLUGIN)
    # At a typical learning rate, this training is chaotic, and rounding alone makes two runs diverge.
    common = {"optimizer": "sgd", "lr": 0.0005, "weight_decay": 0.01, "augment": {"crop": "pad", "pad": 2}}
    recipe = write_recipe(
        {"name": "a", "kind": "classes", "steps": 3, "batch": 16, **common},
        {"name": "b", "steps": 150, "episodes": 3, "way": 3, "shot": 2, "query": 2, **common},
    )
    arguments = ["train", "--store", store.path, "--recipe", Path(recipe).resolve(), "--set", "precision=fp32"]
    return [*arguments, "--plugin", Path("noisy.py").resolve(), "--backbone", "noisy", "--method", "frn"]


def find_free_port():
    """Return an unused loopback port, as text."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def assert_close_runs(first_run, second_run):
    """Assert that the weights and losses of `first_run` and `second_run` differ only by rounding."""
    runs = (first_run, second_run)
    for name in ("best.pt", "last.pt"):
        weights = (Checkpoint.load(Path(run, name)).weights for run in runs)
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    losses = [[line["loss"] for line in read_run_metrics(run, "train")] for run in runs]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
