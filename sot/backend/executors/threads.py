"""Determines the number of threads for generated kernels."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")


def get_thread_count() -> int:
    """Return `OMP_NUM_THREADS`, capped by the CPU affinity and by the cgroup's CPU quota.

    Idle workers spin, so a thread without a CPU of its own delays the others.
    """
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not outermost.isdecimal() or int(outermost) <= 1:
        return 1
    return min(int(outermost), _count_available_cpus(), *_read_cpu_quotas())


def _count_available_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _read_cpu_quotas() -> Iterator[int]:
    """Yield each quota that applies to this process, rounded up to whole CPUs."""
    for directory in _find_cgroup_directories():
        version_1 = [directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us"]
        fields = _read_text(directory / "cpu.max") or " ".join(map(_read_text, version_1))
        match fields.split():  # without a limit, the quota is "max" or "-1"
            case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
                yield max(1, math.ceil(int(quota) / int(period)))


def _find_cgroup_directories() -> Iterator[Path]:
    """Yield the directories of this process's CPU cgroup and of its visible ancestors."""
    cgroups = {}  # by file system type
    for line in _read_text(_PROCESS_DIRECTORY / "cgroup").splitlines():
        match line.split(":", 2):
            case [_, "", path]:
                cgroups["cgroup2"] = PurePosixPath(path)
            case [_, controllers, path] if "cpu" in controllers.split(","):
                cgroups["cgroup"] = PurePosixPath(path)
    for line in _read_text(_PROCESS_DIRECTORY / "mountinfo").splitlines():
        match line.split():
            case [_, _, _, root, mount_point, *_, "-", file_system, _, _] if file_system in cgroups:
                yield Path(mount_point)
                if cgroups[file_system].is_relative_to(root):
                    parts = cgroups[file_system].relative_to(root).parts
                    yield from (Path(mount_point, *parts[: n + 1]) for n in range(len(parts)))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
