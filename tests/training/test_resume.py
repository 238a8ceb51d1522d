"""Resuming a run from last.pt, and the state that it holds."""

from pathlib import Path

import pytest

import fewshard
from fsl_train.checkpoint import Checkpoint
from fsl_train.training import optimizers
from fsl_train.training.state import StageState, TrainerState
from pipeline.utils.errors import FewshardError
from tests.helpers.runs import SMALL_RUN, assert_same_run, train_until_crash, write_recipe


@pytest.mark.parametrize("step_count", [1, 3, 4, 5, 7, 9])
def test_run_resumes_exactly_from_any_step(store, step_count):
    augment = {"crop": "pad", "pad": 2, "flip": True}
    recipe = write_recipe(
        {"name": "a", "kind": "classes", "steps": 4, "batch": 16, "optimizer": "sgd", "augment": augment},
        {"name": "b", "steps": 4, "start": "best", "episodes": 2, "augment": augment, **SMALL_RUN},
        {"name": "c", "steps": "best", "start": "scratch", "splits": ["train", "val"], **SMALL_RUN},
    )
    fewshard.train(store, recipe=recipe, out="uninterrupted")
    train_until_crash(step_count, store, recipe=recipe, out="interrupted")
    assert Checkpoint.load(Path("interrupted/last.pt")).step == step_count
    fewshard.train(out="interrupted", resume=True)
    assert_same_run("uninterrupted", "interrupted")


@pytest.mark.parametrize("changes", [{"steps": 3}, {"seed": 9}, {"way": 2}, {"init": "run/best.pt"}])
def test_resume_rejects_different_options(store, changes):
    fewshard.train(store, steps=2, out="run")
    with pytest.raises(FewshardError, match="started with another"):
        fewshard.train(store, out="run", resume=True, **{"steps": 2, **changes})


@pytest.mark.parametrize("indexes_frozen_parameters", [True, False], ids=["released", "current"])
@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_run_with_frozen_backbone_resumes_exactly(store, monkeypatch, optimizer, indexes_frozen_parameters):
    stage = {"name": "a", "steps": 6, "optimizer": optimizer, **SMALL_RUN}
    parent = fewshard.train(store, method="relationnet", steps=1)
    options = {"recipe": write_recipe(stage, method="relationnet", freeze_backbone=True), "init": parent.checkpoint}
    fewshard.train(store, out="uninterrupted", **options)

    def group_all_parameters(model, stage):
        return optimizers._group_parameters(model.parameters(), stage)

    with monkeypatch.context() as patch:
        if indexes_frozen_parameters:
            patch.setattr(optimizers, "build_parameter_groups", group_all_parameters)
        train_until_crash(3, store, out="interrupted", **options)
    checkpoint = Checkpoint.load(Path("interrupted/last.pt"))
    model = checkpoint.build_model()
    optimizer_states = [state for name, state in checkpoint.training["stepper"].items() if name != "objective"]
    index_count = sum(len(group["params"]) for state in optimizer_states for group in state["param_groups"])
    assert index_count == len(list((model if indexes_frozen_parameters else model.head).parameters()))
    assert all(state["state"] for state in optimizer_states)

    fewshard.train(out="interrupted", resume=True)
    assert_same_run("uninterrupted", "interrupted")


def test_trainer_state_round_trips_through_released_keys():
    stage = StageState(index=1, step=2, steps=3, best_metric=4.0, best_step=5, decay_count=6, last_decay_step=7)
    best = {"step": 5, "loss": 0.5, "accuracy": 9.0, "ci95": 0.1}
    state = TrainerState(stage, step=8, best_metric=9.0, best=best)
    expected = {
        "stage": {"index": 1, "step": 2, "steps": 3, "best_merit": 4.0, "best_step": 5, "plateaus": 6, "last_cut": 7},
        "step": 8,
        "episodes": 0,
        "seconds": 0.0,
        "data_seconds": 0.0,
        "validation_seconds": 0.0,
        "best_merit": 9.0,
        "best": best,
        "metrics_size": 0,
        "finished": False,
    }
    assert state.state_dict() == expected
    assert TrainerState.from_state_dict(expected) == state
