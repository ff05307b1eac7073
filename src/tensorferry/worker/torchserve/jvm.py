"""How much memory the frontend has to buffer responses that callers have not yet read."""

from __future__ import annotations

import functools
import os
import re
import subprocess

import psutil

from tensorferry.worker.torchserve import frontend

_OPTION_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_MEMORY_OPTION = re.compile(
    r"-Xmx\w+|-XX:(M(ax|in)RAM\w*|MaxHeapSize|MaxDirectMemorySize)=\S+|-XX:[+-]UseContainerSupport"
)
_TIMEOUT_S = 10


@functools.cache
def buffer_memory() -> int | None:
    """The JVM's limit for direct buffers, in bytes, or None if it cannot be found.

    The limit depends on the JVM's options, the machine and the container, so we ask Java for it.
    """
    # Other options could start an agent or open a port, so Java gets only those about memory.
    environment = dict(os.environ)
    tool, launcher, last = (environment.pop(name, "").split() for name in _OPTION_VARIABLES)
    try:
        process = frontend.process()
        if process is None:
            return None
        options = filter(_MEMORY_OPTION.fullmatch, [*tool, *launcher, *process.cmdline(), *last])
        command = [process.exe(), *options, "-XX:+PrintFlagsFinal", "-version"]
        flags = subprocess.run(command, env=environment, capture_output=True, timeout=_TIMEOUT_S)
    except (OSError, psutil.Error, subprocess.TimeoutExpired):
        return None
    sizes = dict(re.findall(rb" (MaxDirectMemorySize|MaxHeapSize) +:?= (\d+)", flags.stdout))
    return int(sizes.get(b"MaxDirectMemorySize", 0)) or int(sizes.get(b"MaxHeapSize", 0)) or None
