"""Process-wide settings: who changes them, and their effect on the heap."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import fewshard
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.runtime import allocator, process
from fsl_train.runtime.device import create_device_config
from fsl_train.training.plan import build_training_plan

FRAGMENTING_RUN = """
import sys, psutil, torch, fewshard
from fsl_train.training.step import TrainStep

run_step = TrainStep.__call__
separators = []
rss_bytes = []

def fragment_heap_and_run_step(*arguments):
    memory = psutil.Process().memory_info()
    rss_bytes.append(memory.rss - memory.shared)
    temporary = torch.ones(10**7 + 10**5 * len(separators))  # larger than any free block
    separators.append(torch.empty(len(temporary)))  # never written, so it only stops free blocks from coalescing
    return run_step(*arguments)

TrainStep.__call__ = fragment_heap_and_run_step
fewshard.train(sys.argv[1], method="protonet", way=2, shot=1, query=1, steps=60, settings={"test.query": 1})
print(max(rss_bytes) / rss_bytes[3])
"""


@pytest.fixture
def glibc(monkeypatch):
    """A mock of the C library, which records the calls to mallopt."""
    monkeypatch.setattr(allocator, "GLIBC", Mock())
    return allocator.GLIBC


def get_process_settings():
    return {
        "environment": dict(os.environ),
        "thread_count": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


@pytest.mark.parametrize("recompute", [False, True])
def test_device_config_and_training_plan_change_no_process_setting(store, monkeypatch, glibc, recompute):
    configure_threads = Mock()  # the real function is cached, so only its first call would show
    monkeypatch.setattr(process, "_configure_threads", configure_threads)
    expected = get_process_settings()
    recipe = resolve_recipe(RecipeOverrides(method="protonet", settings={"recompute": recompute}), store)
    plan = build_training_plan(store, recipe, create_device_config("cpu"))
    assert plan.keeps_freed_memory is not recompute
    assert glibc.mock_calls == []
    configure_threads.assert_not_called()
    assert get_process_settings() == expected


@pytest.mark.parametrize("recompute", [False, True])
def test_train_keeps_freed_memory_unless_step_recomputes(store, glibc, recompute):
    fewshard.train(store, method="protonet", steps=1, device="cpu", settings={"recompute": recompute})
    final_values = dict(call.args for call in glibc.mallopt.call_args_list)
    keeps_freed_memory = final_values[allocator.M_MMAP_MAX] == 0
    assert keeps_freed_memory is not recompute


def test_heap_fragmentation_stays_bounded(store):
    environment = os.environ | {"PYTHONPATH": str(Path(fewshard.__file__).parent)}
    growth = subprocess.check_output([sys.executable, "-c", FRAGMENTING_RUN, store.path], env=environment)
    assert float(growth) < 1.7
