"""A container's limits, from the kernel's files."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_CPU_FILES = [["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]]


def usable_cores() -> int:
    """Physical cores, within `usable_cpus`."""
    import psutil  # which the client alone lacks

    cpus = usable_cpus()
    return min(psutil.cpu_count(logical=False) or cpus, cpus)


def usable_cpus() -> int:
    """Within this process's affinity and its container's quota."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in groups("cpu"):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(n) for name in names for n in words(group / name))
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it. A container sees only some."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = _CGROUPS / controller if controllers else _CGROUPS
            own = Path(path.lstrip("/"))
            yield from (top / each for each in [own, *own.parents])


def words(path: Path) -> list[str]:
    return path.read_text().split()
