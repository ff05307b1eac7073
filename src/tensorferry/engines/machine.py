"""Finds Java, and counts the cores that this process may use."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tensorferry.errors import Error

_JAVA = 17


def java_home() -> Path:
    """The first Java that is new enough, from JAVA_HOME, PATH, or the .java that make installs."""
    on_path = shutil.which("java")
    homes = [os.environ.get("JAVA_HOME"), on_path and Path(on_path).parents[1]]
    for home in (Path(home) for home in [*homes, Path(sys.prefix).parent / ".java"] if home):
        try:
            said = subprocess.run([home / "bin" / "java", "-version"], capture_output=True).stderr
        except OSError:
            continue
        if (version := re.search(rb'version "(\d+)', said)) and int(version[1]) >= _JAVA:
            return home
    raise Error(
        f"TorchServe needs Java {_JAVA}, and none was found. Install it with: "
        f"sudo apt-get install openjdk-{_JAVA}-jre-headless "
        f"(or: conda install -c conda-forge openjdk={_JAVA})"
    )


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and (match := re.match(r"(\d+) (\d+)", quota.read_text())):
        limits.append(math.ceil(int(match[1]) / int(match[2])))
    return min(limits)
