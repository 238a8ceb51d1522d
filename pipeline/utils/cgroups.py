"""The memory and CPU limits that containers and job schedulers set, through cgroup v1 or v2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")
# The limit's file, and the key in memory.stat of the memory that the kernel cannot reclaim: v2, then v1.
MEMORY_FILES = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))
# The files that hold the quota and the period: v2, then v1.
CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def get_memory_headroom() -> float:
    """Return the bytes that can be allocated before some enclosing cgroup reaches its limit, or infinity."""
    headroom = math.inf
    for directory in _iterate_cgroup_directories("memory"):
        for limit_file, usage_key in MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                limit = int((directory / limit_file).read_text())
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                headroom = min(headroom, max(0, limit - int(statistics.get(usage_key, 0))))
    return headroom


def get_cpu_quota() -> float:
    """Return the CPU time that the enclosing cgroups allow, in cores, or infinity."""
    core_count = math.inf
    for directory in _iterate_cgroup_directories("cpu"):
        for file_names in CPU_FILES:
            with suppress(OSError, ValueError):
                text = " ".join((directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:  # v1 writes -1 for no limit
                    core_count = min(core_count, quota / period)
    return core_count


def _read_cgroup_paths(controller: str) -> dict[str, PurePosixPath]:
    """Return this process's cgroup for `controller`, by filesystem type."""
    cgroup_paths = {}
    for line in (PROC / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    return cgroup_paths


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup for `controller` and of its ancestors, whose limits also apply."""
    if not (PROC / "cgroup").exists():
        return
    cgroup_paths = _read_cgroup_paths(controller)
    for line in (PROC / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        root, mount_point = mount_fields.split()[3:5]
        filesystem, *_, options = filesystem_fields.split()
        cgroup_path = cgroup_paths.get(filesystem)
        has_controller = filesystem == "cgroup2" or controller in options.split(",")
        if cgroup_path and cgroup_path.is_relative_to(root) and has_controller:
            relative_path = cgroup_path.relative_to(root)
            yield from (Path(mount_point, path) for path in (relative_path, *relative_path.parents))
