"""Runs small sweeps, and compares their runs."""

from pathlib import Path

import pytest
import torch

import fewshard
from fsl_train.checkpoint import Checkpoint
from fsl_train.experiments.sweep.report import SweepReport

BASE_CELL = """
[cell]
recipe = "protonet-paper"
way = 3
test_way = 3
shot = 1
query = 1
stages.episodes.steps = 4
test = { query = 2, episodes = 6 }
"""


@pytest.fixture
def run_sweep(store, monkeypatch):
    """Return a function that runs the grid of `header`, `BASE_CELL` and `body` on the tiny store.

    Plotting takes longer than training here, so it is disabled unless `plots` is true.
    """
    write_plots = SweepReport._write_plots

    def run_grid(body, header="", name="grid", plots=False, **options):
        monkeypatch.setattr(SweepReport, "_write_plots", write_plots if plots else lambda *_: iter(()))
        Path(f"{name}.toml").write_text(f"{header}\n{BASE_CELL}\n{body}", "utf-8")
        return fewshard.sweep(f"{name}.toml", **{"stores": [store.path], "device": "cpu", **options})

    return run_grid


def have_equal_weights(first_run, second_run):
    """Return whether last.pt holds identical weights in the directories `first_run` and `second_run`."""
    first_weights, second_weights = (Checkpoint.load(Path(run, "last.pt")).weights for run in (first_run, second_run))
    return all(torch.equal(first_weights[name], second_weights[name]) for name in first_weights)
