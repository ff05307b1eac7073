"""The cores and the memory that this process may use, within its container's limits."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_MOST_RESERVE_BYTES = 2**29
# The files of a limit and of the usage, and the prefix of the totals in memory.stat.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),  # cgroup v2
    ("memory.high", "memory.current", ""),  # where the kernel starts to throttle
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
]
_CPU_FILES = [["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]]


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _groups("cpu"):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(n) for name in names for n in _words(group / name))
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def spare_memory() -> int:
    """The bytes that a new worker may take. Negative once the reserve is in use.

    The reserve is a tenth of the limit, up to 512 MiB. It is for the calls of running models, and
    for their code, which is in the page cache. That counts as free, as the kernel can drop it.
    """
    machine = psutil.virtual_memory()
    spare: list[int] = [machine.available - _reserve(machine.total)]
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError, LookupError):  # it has no such limit
                limit = int((group / limit_file).read_text())
                if limit < machine.total:
                    used = int((group / usage_file).read_text()) - _page_cache(group, prefix)
                    spare.append(limit - used - _reserve(limit))
    return min(spare)


def _reserve(limit: int) -> int:
    return min(limit // 10, _MOST_RESERVE_BYTES)


def _page_cache(group: Path, prefix: str) -> int:
    """Without shared memory and tmpfs, which the kernel cannot drop."""
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2]))
    return int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])


def _groups(controller: str) -> Iterator[Path]:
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


def _words(path: Path) -> list[str]:
    return path.read_text().split()
