"""Signals that arrive during training."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fewshard
from fsl_train.checkpoint import Checkpoint
from fsl_train.training.validation import Validator
from tests.helpers.distributed import CLI
from tests.helpers.runs import assert_same_run, read_run_metrics


def has_logged_training(run):
    return Path(run, "metrics.jsonl").exists() and read_run_metrics(run, "train")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_run_resumes_exactly_after_signal(store, signal_number):
    command = [sys.executable, CLI, "train", "--store", store.path, "--steps", "40", "--out", "interrupted"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not has_logged_training("interrupted"):
            time.sleep(0.01)
        process.send_signal(signal_number)
        _, stderr = process.communicate()
    assert process.returncode != 0
    assert "Traceback" not in stderr
    if signal_number != signal.SIGKILL:
        assert process.returncode == 128 + signal_number
        assert "--resume" in stderr
        assert Checkpoint.load(Path("interrupted/last.pt")).step >= 10
    fewshard.train(store, steps=40, out="interrupted", resume=True)
    assert_same_run(fewshard.train(store, steps=40).run, "interrupted")


def test_sigterm_in_last_step_finishes_run_and_then_exits(store, monkeypatch):
    validate = Validator.__call__
    original_handler = signal.getsignal(signal.SIGTERM)

    def validate_after_sigterm(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return validate(*arguments)

    monkeypatch.setattr(Validator, "__call__", validate_after_sigterm)
    with pytest.raises(SystemExit, match="143"):
        fewshard.train(store, method="protonet", steps=2, out="run")
    assert Checkpoint.load(Path("run/best.pt")).finished
    assert signal.getsignal(signal.SIGTERM) == original_handler
