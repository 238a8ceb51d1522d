"""Writes recipes, interrupts runs, and reads and compares run directories."""

import itertools
import json
from pathlib import Path

import pytest
import tomli_w
import torch

import fewshard
from fsl_train.training.step import TrainStep

SMALL_RUN = {"way": 3, "shot": 2, "query": 2}


class SimulatedCrash(Exception):
    """Raised in place of a training step."""


def load_weights(path):
    """Return the weights of the checkpoint at `path`."""
    return torch.load(path, weights_only=True)["weights"]


def read_run_metrics(run, split):
    """Return the lines of `split` in the metrics of `run`, without their timings."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{**line, "seconds": None} for line in lines if line["split"] == split]


def assert_same_run(first_run, second_run):
    """Assert that `first_run` and `second_run` have bit-identical weights and metrics."""
    for name in ("last.pt", "best.pt"):
        weights = (load_weights(Path(run, name)) for run in (first_run, second_run))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    for split in ("train", "val"):
        assert read_run_metrics(first_run, split) == read_run_metrics(second_run, split)


def write_recipe(*stages, **fields):
    """Write a recipe of `stages` and top-level `fields` that is not adapted to the store, and return its path."""
    Path("recipe.toml").write_text(tomli_w.dumps({"adapt": False, "stages": list(stages), **fields}))
    return "recipe.toml"


def train_until_crash(step_count, store, **options):
    """Train on `store` with `options`, saving last.pt after every step, and crash after `step_count` steps."""
    run_step = TrainStep.__call__
    step_indices = itertools.count()

    def run_step_or_crash(*arguments):
        if next(step_indices) == step_count:
            raise SimulatedCrash
        return run_step(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr("fsl_train.training.trainer.SAVE_SECONDS", 0)
        patch.setattr(TrainStep, "__call__", run_step_or_crash)
        fewshard.train(store, **options)


def downgrade_run(run):
    """Remove the keys that version 2 added from the checkpoints of `run`."""
    for path in Path(run).glob("*.pt"):
        fields = torch.load(path, weights_only=True)
        for key in ("trained_images", "parent", "frozen", "finished"):
            del fields[key]
        torch.save(fields | {"format_version": 1}, path)
