"""Counts the cores that this process may use."""

import math
import os
import re
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and (match := re.match(r"(\d+) (\d+)", quota.read_text())):
        limits.append(math.ceil(int(match[1]) / int(match[2])))
    return min(limits)
