"""Training on several ranks, as real processes over gloo."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.helpers.distributed import CLI, ONE_THREAD, assert_close_runs, build_train_arguments, find_free_port

__all__ = ["build_train_arguments"]  # a fixture


def test_two_ranks_under_torchrun_match_one_process(build_train_arguments, cli):
    assert cli(*build_train_arguments, "--out", "one")[0] == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command = [*torchrun, *address, CLI, *build_train_arguments, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_THREAD)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Run: ") == 1
    assert len(os.listdir("runs")) == 1
    assert_close_runs(json.loads(result.stdout)["run"], "one")


def test_lost_rank_is_reported_and_run_resumes_in_one_process(build_train_arguments, cli):
    environment = ONE_THREAD | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    Path("other machine").mkdir()
    processes = [
        subprocess.Popen(
            [sys.executable, CLI, *build_train_arguments, "--out", "two"],
            cwd=directory,
            env=os.environ | environment | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, directory in enumerate([".", "other machine"])
    ]
    metrics_path = Path("two/metrics.jsonl")
    while processes[0].poll() is None and not (metrics_path.exists() and '"b"' in metrics_path.read_text()):
        time.sleep(0.002)
    processes[1].send_signal(signal.SIGKILL)
    main_stderr, other_stderr = (process.communicate(timeout=60)[1] for process in processes)
    assert processes[0].returncode == 1
    assert "Another rank has died" in main_stderr
    assert "Traceback" not in main_stderr
    assert "Run: " not in other_stderr
    assert not os.listdir("other machine")
    assert cli(*build_train_arguments, "--out", "two", "--resume")[0] == 0
    assert cli(*build_train_arguments, "--out", "one")[0] == 0
    assert_close_runs("two", "one")
