"""The time estimate of `sweep --dry-run`."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from fsl_train.experiments.sweep import dry_run, plan
from fsl_train.experiments.sweep.dry_run import MAX_TIMED_STEPS


def test_dry_run_times_few_steps_and_writes_nothing(run_sweep, learning_rates):
    body = "[axes]\nepisodes = [1, 3]\n'eval.way' = [2, 3]"
    one_run = run_sweep(body, dry_run=True, budget=1000, only=["episodes=1"])
    two_runs = run_sweep(body, dry_run=True, budget=1000)
    assert len(learning_rates) <= 2 * MAX_TIMED_STEPS
    assert not Path("sweeps").exists()
    assert "Runs to train: 1," in one_run.text
    assert "Runs to train: 2," in two_runs.text
    assert "shared" in two_runs.text
    assert 4000 * 1e-4 < one_run.estimated_seconds < 4000 * 2

    run_sweep(body)
    assert run_sweep(body, dry_run=True).estimated_seconds == 0


def test_cells_share_plans_and_timings_which_scale_with_way(run_sweep, monkeypatch):
    build_plan = Mock(wraps=plan.build_training_plan)
    measure_seconds = Mock(return_value=1.0)
    monkeypatch.setattr(plan, "build_training_plan", build_plan)
    monkeypatch.setattr(dry_run._RunTimer, "_measure_probe_seconds", measure_seconds)
    monkeypatch.setattr(dry_run, "MAX_PROBE_PIXELS", 0)
    monkeypatch.setattr(dry_run, "MIN_PROBE_WAY", 2)
    body = "[axes]\nway = [2, 4]\nlr = [0.1, 0.01]"
    total_seconds = run_sweep(body, dry_run=True).estimated_seconds
    assert (build_plan.call_count, measure_seconds.call_count) == (2, 1)
    two_way_seconds = run_sweep(body, dry_run=True, only=["way=2"]).estimated_seconds
    assert total_seconds == pytest.approx(3 * two_way_seconds, rel=0.02)
