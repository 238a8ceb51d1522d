"""Tests of the map over worker processes: ordering, errors, clean-up and the fallback to threads."""

import operator
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from pipeline.utils.errors import FewshardError
from pipeline.utils.processes import PACKAGE_PARENT, map_in_processes


def test_results_are_ordered_and_may_exceed_the_pipe_buffer():
    sizes = [3 * 2**20, *range(10)]
    assert list(map(len, map_in_processes(bytes, sizes, 2))) == sizes


def test_standard_output_does_not_corrupt_results():
    assert list(map_in_processes(partial(os.write, 1), [b"text"], 1)) == [4]


def test_exception_is_raised_in_the_parent():
    with pytest.raises(ValueError, match="invalid literal"):
        list(map_in_processes(int, ["1", "x"], 1))


def test_worker_exit_is_reported():
    with pytest.raises(FewshardError, match="exited with status 3"):
        list(map_in_processes(os._exit, [3, 3], 1))


def test_closing_the_iterator_terminates_the_workers():
    results = map_in_processes(operator.call, [os.getpid] * 100, 1)
    worker_id = next(results)
    assert worker_id != os.getpid()
    results.close()
    assert not psutil.pid_exists(worker_id)


@pytest.mark.parametrize(
    ("name", "value"), [("executable", None), ("executable", "missing/python"), ("frozen", True), ("path", [])]
)
def test_threads_replace_workers_that_cannot_start(monkeypatch, name, value):
    with monkeypatch.context() as patch:
        patch.setattr(sys, name, value, raising=False)
        worker_ids = set(map_in_processes(operator.call, [os.getpid] * 4, 2))
    assert worker_ids == {os.getpid()}


def test_script_without_main_guard_runs_once_and_a_user_module_does_not_shadow_the_package():
    Path("pipeline.py").write_text("raise SystemExit(1)")
    Path("script.py").write_text(f"""
import operator, os, sys
sys.path.insert(0, {str(PACKAGE_PARENT)!r})
from pipeline.utils.processes import map_in_processes
sys.path.pop(0)
with open("runs.txt", "a") as file:
    file.write("run")
assert os.getpid() not in map_in_processes(operator.call, [os.getpid] * 4, 2)
""")
    subprocess.run([sys.executable, "script.py"], check=True)
    assert Path("runs.txt").read_text() == "run"
