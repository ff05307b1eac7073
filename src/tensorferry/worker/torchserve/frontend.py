"""Inspects TorchServe's Java frontend from outside, as it tells its workers almost nothing."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import psutil

from tensorferry.worker.ts_internals import WORKER_SCRIPT

_MAIN_CLASS = "org.pytorch.serve.ModelServer"
_LOG_NAME = "ts_log.log"
_CANCELLED = "already cancelled, not able to send this response for requestId: "
_OPTION_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_MEMORY_OPTION = re.compile(
    r"-Xmx\w+|-XX:(M(ax|in)RAM\w*|MaxHeapSize|MaxDirectMemorySize)=\S+|-XX:[+-]UseContainerSupport"
)
_JAVA_S = 10


def process() -> psutil.Process | None:
    """The frontend's process. None in a test, or inside a sandbox. May raise psutil.Error."""
    return next((p for p in psutil.Process().parents() if _MAIN_CLASS in p.cmdline()), None)


def worker_count() -> int:
    """The workers of all its models, with those that are still starting."""
    count = 0
    with contextlib.suppress(psutil.Error):
        frontend = process()
        for child in frontend.children() if frontend else ():
            with contextlib.suppress(psutil.Error):
                count += any(word.endswith(WORKER_SCRIPT) for word in child.cmdline())
    return max(count, 1)


@functools.cache
def buffer_memory() -> int | None:
    """The JVM's limit for direct buffers, in bytes, or None if it cannot be found.

    The limit depends on the JVM's options, the machine and the container, so we ask Java for it.
    """
    # Other options could start an agent or open a port, so Java gets only those about memory.
    environment = dict(os.environ)
    tool, launcher, last = (environment.pop(name, "").split() for name in _OPTION_VARIABLES)
    try:
        frontend = process()
        if frontend is None:
            return None
        options = filter(_MEMORY_OPTION.fullmatch, [*tool, *launcher, *frontend.cmdline(), *last])
        command = [frontend.exe(), *options, "-XX:+PrintFlagsFinal", "-version"]
        flags = subprocess.run(command, env=environment, capture_output=True, timeout=_JAVA_S)
    except (OSError, psutil.Error, subprocess.TimeoutExpired):
        return None
    sizes = dict(re.findall(rb" (MaxDirectMemorySize|MaxHeapSize) +:?= (\d+)", flags.stdout))
    return int(sizes.get(b"MaxDirectMemorySize", 0)) or int(sizes.get(b"MaxHeapSize", 0)) or None


def watch_caller(request_id: str) -> Callable[[], bool]:
    """Returns a function that says whether a stream's caller has left.

    The frontend does not tell its workers, but it logs each response that it cannot deliver. If we
    miss a line because the log is rotated, the next response causes another.
    """
    try:
        path = _log_path()
    except (OSError, psutil.Error):
        return lambda: False
    sign = (_CANCELLED + request_id).encode()
    inode, read_to = _inode_and_size(path)

    def has_left() -> bool:
        nonlocal inode, read_to
        current, size = _inode_and_size(path)
        if current != inode or size < read_to:  # rotated, or emptied in place
            inode = current
            read_to = 0
        if size == read_to:
            return False
        start, read_to = max(read_to - len(sign), 0), size
        with contextlib.suppress(OSError), path.open("rb") as log:
            log.seek(start)
            return sign in log.read()
        return False

    return has_left


def _inode_and_size(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:  # it is missing for a moment during a rotation
        return 0, 0
    return status.st_ino, status.st_size


@functools.cache
def _log_path() -> Path:
    """Raises if the log is not open, as during a rotation, so that the failure is not cached."""
    frontend = process()
    for file in frontend.open_files() if frontend else ():
        if Path(file.path).name == _LOG_NAME:
            return Path(file.path)
    raise FileNotFoundError(_LOG_NAME)
