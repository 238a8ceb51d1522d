"""Which GPUs are usable, and the limits that cgroups set."""

import math
import warnings
from pathlib import Path

import pytest
import torch

from fsl_train.experiments.sweep.scheduler import select_devices
from fsl_train.runtime.device import get_free_bytes, select_device
from pipeline.utils import cgroups, concurrency
from pipeline.utils.errors import FewshardError


def mock_gpus(monkeypatch, capabilities, has_driver=True):
    """Make torch report GPUs with these compute `capabilities`, which no test machine has."""

    def is_available():
        if not has_driver:
            warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Update it.", stacklevel=1)
        return has_driver

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda name: capabilities[torch.device(name).index])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"])


@pytest.mark.parametrize(
    ("capability", "has_driver", "cause"), [((7, 0), True, "capability 7.0"), ((9, 0), False, "too old")]
)
def test_select_device_skips_unsupported_gpu(monkeypatch, capsys, capability, has_driver, cause):
    mock_gpus(monkeypatch, [capability], has_driver)
    assert select_device("auto").type == "cpu"
    assert cause in capsys.readouterr().err
    assert select_devices("auto") == ["cpu"]
    with pytest.raises(FewshardError, match=cause):
        select_device("cuda")


def test_auto_selects_supported_gpus(monkeypatch):
    mock_gpus(monkeypatch, [(7, 0), (8, 9), (13, 0)])
    assert str(select_device("auto")) == "cuda:1"
    assert select_devices("auto") == ["cuda:1", "cuda:2"]


# Each has /proc/self/cgroup, the mounts as (root, directory, type and options), and the groups' files.
HIERARCHIES = {
    "v2, limited above the task as under Slurm": (
        "0::/slurm/job_1/step_0/task_0",
        [("/", "v2", "cgroup2 cgroup2 rw")],
        {
            "v2/slurm/job_1": {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3000", "cpu.max": "50000 100000"},
            "v2/slurm/job_1/step_0/task_0": {"memory.max": "max", "memory.stat": "anon 9", "cpu.max": "max 100000"},
        },
    ),
    "v1 in a container": (
        "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n2:cpuset:/other\n0::/",
        [("/docker/a", "memory", "cgroup cgroup rw,memory"), ("/docker/a", "cpu", "cgroup cgroup rw,cpu,cpuacct")],
        {
            "memory": {"memory.limit_in_bytes": "5000", "memory.stat": "rss 9\ntotal_rss 1000"},
            "cpu": {"cpu.cfs_quota_us": "50000", "cpu.cfs_period_us": "100000"},
        },
    ),
    "v1 on a host": (
        "4:memory:/job\n3:cpu:/job",
        [("/", "memory", "cgroup cgroup rw,memory"), ("/", "cpu", "cgroup cgroup rw,cpu")],
        {
            "memory": {"memory.limit_in_bytes": "9223372036854771712", "memory.stat": "total_rss 99999"},
            "memory/job": {"memory.limit_in_bytes": "5000", "memory.stat": "total_rss 1000"},
            "cpu": {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"},
            "cpu/job": {"cpu.cfs_quota_us": "50000", "cpu.cfs_period_us": "100000"},
        },
    ),
}


@pytest.mark.parametrize("name", HIERARCHIES)
def test_cgroup_limits_cap_memory_and_threads(monkeypatch, tmp_path, name):
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    assert cgroups.get_memory_headroom() == math.inf
    assert cgroups.get_cpu_quota() == math.inf
    membership, mounts, groups = HIERARCHIES[name]
    Path("cgroup").write_text(membership)
    lines = [f"30 1 0:26 {root} {tmp_path / path} rw shared:9 - {filesystem}\n" for root, path, filesystem in mounts]
    Path("mountinfo").write_text("".join(lines))
    for directory, files in groups.items():
        Path(directory).mkdir(parents=True)
        for file_name, text in files.items():
            Path(directory, file_name).write_text(f"{text}\n")
    monkeypatch.setattr("fsl_train.runtime.device.get_private_rss_bytes", lambda: 100)
    assert get_free_bytes(torch.device("cpu")) == 4100
    assert cgroups.get_cpu_quota() == 0.5
    assert concurrency.get_core_count.__wrapped__() == 1
