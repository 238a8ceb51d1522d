"""The training loop: model selection, stage transitions, and stopping on divergence or collapse."""

from pathlib import Path

import pytest
import torch

import fewshard
from fsl_train.checkpoint import Checkpoint
from fsl_train.evaluation.scoring import Scores
from fsl_train.models.methods import METHODS
from fsl_train.training import trainer
from fsl_train.training.step import TrainStep
from fsl_train.training.validation import Validator
from pipeline.utils.errors import FewshardError
from tests.helpers.runs import SMALL_RUN, load_weights, read_run_metrics, write_recipe


class CollapsedHead(fewshard.Method):
    """Gives nearly equal logits, as ProxyNet does once its gate saturates."""

    def forward(self, support, query, mask=None):
        return (query @ support.mean(2).mT).mul(1e4).sin() * 0.005 - 11


def mock_validation(monkeypatch, *results):
    """Validate every second step, with the (accuracy, loss) pairs of `results` in order."""
    remaining = iter(results)

    def validate(*_):
        accuracy, loss = next(remaining)
        return Scores(torch.full([2], accuracy).double().numpy(), torch.full([2], loss).double().numpy(), None)

    monkeypatch.setattr(Validator, "is_due", lambda self, stage, step, step_count: stage.validates and step % 2 == 0)
    monkeypatch.setattr(Validator, "__call__", validate)


@pytest.mark.parametrize(("select", "expected_step"), [("accuracy", 2), ("loss", 4)])
def test_best_checkpoint_follows_selection_metric(store, monkeypatch, select, expected_step):
    mock_validation(monkeypatch, (90, 0.5), (80, 0.2), (70, 0.3))
    recipe = write_recipe({"name": "a", "steps": 6, **SMALL_RUN}, validation={"select": select})
    assert Checkpoint.load(fewshard.train(store, recipe=recipe).checkpoint).step == expected_step


def test_retraining_after_early_stopping_runs_to_best_step(store, monkeypatch):
    mock_validation(monkeypatch, (50, 1), (60, 1), (55, 1), (55, 1))
    recipe = write_recipe(
        {"name": "a", "steps": 100, "patience": 4, **SMALL_RUN},
        {"name": "b", "steps": "best", "start": "scratch", "splits": ["train", "val"], **SMALL_RUN},
    )
    result = fewshard.train(store, recipe=recipe)
    assert result.steps == Checkpoint.load(result.checkpoint).step == 8 + 4
    with pytest.raises(FewshardError, match="trained on 4 of the 4 val classes"):
        fewshard.evaluate(result.checkpoint, split="val")


def test_plateau_schedule_matches_reduce_lr_on_plateau(store, monkeypatch):
    accuracies = [50, 60, 55, 55, 55, 55, 55, 55, 70, 60, 60, 60, 60, 60, 60]
    mock_validation(monkeypatch, *((accuracy, 1) for accuracy in accuracies))
    stage = {"name": "a", "steps": 30, "lr": 0.1, "schedule": "plateau", "period": 4, "min_lr": 0.02, **SMALL_RUN}
    lines = read_run_metrics(fewshard.train(store, recipe=write_recipe(stage)).run, "train")
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=2, min_lr=0.02)
    for line, accuracy in zip(lines, accuracies, strict=True):
        assert line["lr"] == optimizer.param_groups[0]["lr"]
        reference.step(accuracy)
    assert lines[-1]["lr"] == 0.02


def test_fine_tuning_starts_from_best_weights_and_resets_best_metric(store, monkeypatch):
    mock_validation(monkeypatch, (90, 1), (50, 1), (40, 1))
    recipe = write_recipe(
        {"name": "wide", "steps": 4, **SMALL_RUN, "way": 6},
        {"name": "tune", "steps": 2, "start": "best", "fresh_best": True, "lr": 1e-12, **SMALL_RUN},
    )
    tuned = Checkpoint.load(fewshard.train(store, recipe=recipe).checkpoint)
    mock_validation(monkeypatch, (90, 1))
    best_weights = load_weights(fewshard.train(store, recipe=recipe, steps=2).checkpoint)
    assert tuned.step == 6
    torch.testing.assert_close(tuned.weights["backbone.2.conv.weight"], best_weights["backbone.2.conv.weight"])


def test_half_size_covers_initial_fraction_of_stage(store, monkeypatch):
    image_sizes = []
    run_step = TrainStep.__call__

    def record_image_size(self, batch, lr):
        image_sizes.append(batch.images.shape[-1])
        return run_step(self, batch, lr)

    monkeypatch.setattr(TrainStep, "__call__", record_image_size)
    fewshard.train(store, method="simpleshot", steps=4, settings={"half_size": 0.75, "images.size": 32})
    assert image_sizes == [16, 16, 16, 32]
    with pytest.raises(FewshardError, match="cannot take 12 px"):
        fewshard.train(store, method="simpleshot", settings={"half_size": 0.5})


def test_diverging_run_stops_with_finite_checkpoints(store, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    recipe = write_recipe(
        {"name": "a", "steps": 2, **SMALL_RUN}, {"name": "b", "steps": 30, "optimizer": "sgd", "lr": 1e30, **SMALL_RUN}
    )
    with pytest.raises(FewshardError, match="no longer finite"):
        fewshard.train(store, recipe=recipe, out="run")
    for name in ("best.pt", "last.pt"):
        assert all(tensor.isfinite().all() for tensor in load_weights(Path("run", name)).values())
        assert fewshard.evaluate(Path("run", name), episodes=5).accuracy > 0


def test_collapsed_run_stops_and_names_cause(store, monkeypatch):
    monkeypatch.setitem(METHODS.added, "collapsed", CollapsedHead)
    with pytest.raises(FewshardError, match=r"stopped at step 50.*same logit"):
        fewshard.train(store, method="collapsed", steps=200, way=5, shot=2, query=6)
