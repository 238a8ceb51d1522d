"""An objective's named values, on their way to metrics.jsonl and to a caller's `MetricLogger`."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from fsl_train.checkpoint import Checkpoint
from fsl_train.runtime.device import create_device_config
from fsl_train.training.loggers import MetricLogger
from fsl_train.training.objectives import OBJECTIVES, EpisodeObjective
from fsl_train.training.plan import build_training_plan
from fsl_train.training.step import TrainStep
from fsl_train.training.trainer import Trainer
from tests.helpers.runs import SMALL_RUN, SimulatedCrash, read_run_metrics, train_until_crash, write_recipe


class PenalizedObjective(EpisodeObjective):
    """Also returns a scalar, before the loss, and a value that is not a scalar."""

    def forward(self, model, batch):
        return {"penalty": torch.tensor(0.25), "labels": batch.labels, **super().forward(model, batch)}


@pytest.fixture
def metric_logger():
    return Mock(MetricLogger)


@pytest.fixture
def trainer(store, monkeypatch, metric_logger):
    """The trainer of a new run of 12 steps of 2 episodes, with `PenalizedObjective` and `metric_logger`."""
    monkeypatch.setitem(OBJECTIVES, "episodes", PenalizedObjective)
    train_until_crash(0, store, recipe=write_recipe({"name": "a", "steps": 12, "episodes": 2, **SMALL_RUN}), out="run")
    checkpoint = Checkpoint.load(Path("run/last.pt"))
    plan = build_training_plan(store, checkpoint.recipe, create_device_config("cpu"))
    return Trainer(plan, Path("run"), checkpoint, [metric_logger])


def test_extra_scalar_reaches_metrics_file_and_logger(trainer, metric_logger):
    trainer.train()
    train_lines = read_run_metrics("run", "train")
    assert [(line["step"], line["penalty"]) for line in train_lines] == [(10, 0.25), (12, 0.25)]
    assert not {"labels", "logits"} & train_lines[0].keys()
    logged = [{"step": step, **metrics} for (metrics, step), _ in metric_logger.log.call_args_list]
    assert logged == list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    metric_logger.close.assert_called_once_with()


def test_logger_is_closed_once_when_training_fails(trainer, metric_logger, monkeypatch):
    monkeypatch.setattr(TrainStep, "__call__", Mock(side_effect=SimulatedCrash))
    with pytest.raises(SimulatedCrash):
        trainer.train()
    metric_logger.close.assert_called_once_with()
