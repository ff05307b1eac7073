"""Inspects TorchServe's Java frontend from outside, as it tells its workers almost nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import psutil

_MAIN_CLASS = "org.pytorch.serve.ModelServer"
_LOG_NAME = "ts_log.log"
_CANCELLED = "already cancelled, not able to send this response for requestId: "


def process() -> psutil.Process | None:
    """The frontend's process. None in a test, or inside a sandbox. May raise psutil.Error."""
    return next((p for p in psutil.Process().parents() if _MAIN_CLASS in p.cmdline()), None)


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
            inode, read_to = current, 0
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
