"""Tests of the commands besides train and eval on a GPU, each against the CPU or against one process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fewshard
from tests.helpers.distributed import CLI, ONE_THREAD, assert_close_runs, find_free_port
from tests.helpers.examples import UNEVEN_CLASS_SIZES, write_photos
from tests.helpers.runs import SMALL_RUN
from tests.helpers.sweeps import have_equal_weights

pytestmark = pytest.mark.gpu

# NCCL rejects two ranks on one GPU. fewshard uses a process group that already exists, so this creates a gloo one.
GLOO_LAUNCHER = """
import runpy, sys
import torch.distributed

torch.distributed.init_process_group("gloo")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


@pytest.mark.parametrize("model", ["protonet", "frn", "matchingnet", "timm/resnet18.a1_in1k"])
def test_classifier_matches_cpu_and_loads_on_cpu(train_checkpoint, model):
    options = {"backbone": model} if model.startswith("timm/") else {"checkpoint": train_checkpoint(model)}
    write_photos("support", UNEVEN_CLASS_SIZES)
    queries = write_photos("queries", UNEVEN_CLASS_SIZES, seed=1)
    gpu_classifier = fewshard.Classifier(**options, device="cuda", precision="fp32").fit("support")
    cpu_classifier = fewshard.Classifier(**options, device="cpu", precision="fp32").fit("support")
    gpu_classifier.save("saved.pt")
    for classifier in (gpu_classifier, fewshard.Classifier.load("saved.pt", device="cpu")):
        np.testing.assert_allclose(classifier.predict_proba(queries), cpu_classifier.predict_proba(queries), atol=0.02)


def test_compare_matches_cpu(train_checkpoint):
    def compute_accuracies(device):
        checkpoints = [train_checkpoint("protonet"), train_checkpoint("frn")]
        result = fewshard.compare(checkpoints, device=device, episodes=50, **SMALL_RUN)
        return [group.accuracy for group in result.sides]

    assert compute_accuracies("cuda") == pytest.approx(compute_accuracies("cpu"), abs=1)


def test_hessian_matches_cpu(train_checkpoint):
    def compute_eigenvalues(device):
        result = fewshard.hessian([train_checkpoint()], device=device, episodes=2, top=2, **SMALL_RUN)
        return result.spectra[0].eigenvalues

    assert compute_eigenvalues("cuda") == pytest.approx(compute_eigenvalues("cpu"), rel=0.01)


def test_sweep_workers_match_one_process(run_sweep):
    body = "[axes]\nlr = [0.01, 0.02]"
    parallel_result = run_sweep(body, device="cuda:0,cuda:0")
    serial_result = run_sweep(body, device="cuda", out="serial")
    assert not parallel_result.failed
    assert len(parallel_result.cells) == 2
    for actual, expected in zip(parallel_result.cells, serial_result.cells, strict=True):
        assert have_equal_weights(actual.runs[0], expected.runs[0])
        assert actual.accuracy == expected.accuracy


def test_two_ranks_on_one_gpu_match_one_process(build_train_arguments, cli):
    arguments = [*build_train_arguments, "--device", "cuda:0"]
    assert cli(*arguments, "--out", "one")[0] == 0
    Path("rank.py").write_text(GLOO_LAUNCHER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command = [*torchrun, *address, "rank.py", CLI, *arguments, "--out", "two"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_THREAD)
    assert process.returncode == 0, process.stderr
    assert "Ranks: 2" in process.stderr
    assert_close_runs("two", "one")
