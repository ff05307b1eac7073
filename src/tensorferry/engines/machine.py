"""The memory that this process may use, within its container's limits."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from tensorferry.cgroups import groups, words

_MOST_RESERVE_BYTES = 2**29
# The files of a limit and of the usage, and the prefix of the totals in memory.stat.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),  # cgroup v2
    ("memory.high", "memory.current", ""),  # where the kernel starts to throttle
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
]


def spare_memory() -> int:
    """The bytes that a new worker may take. Negative once the reserve is in use.

    The reserve is a tenth of the limit, up to 512 MiB. It is for the calls of running models, and
    for their code, which is in the page cache. That counts as free, as the kernel can drop it.
    """
    machine = psutil.virtual_memory()
    spare: list[int] = [machine.available - _reserve(machine.total)]
    for group in groups("memory"):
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
    cells = words(group / "memory.stat")
    counts = dict(zip(cells[::2], cells[1::2]))
    return int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
