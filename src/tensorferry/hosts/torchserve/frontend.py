"""The TorchServe frontend that this worker belongs to."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

_MAIN_CLASS = "org.pytorch.serve.ModelServer"
_LOG_NAME = "ts_log.log"
_CANCELLED = "already cancelled, not able to send this response for requestId: "


def process() -> psutil.Process | None:
    """None in a test, or inside a sandbox. May raise psutil.Error."""
    return next((p for p in psutil.Process().parents() if _MAIN_CLASS in p.cmdline()), None)


@contextlib.contextmanager
def watch_caller(request_id: str) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether a stream's caller has left.

    The frontend does not tell its workers. It does log each reply that it cannot deliver.
    """
    try:
        log = _log_path().open("rb", buffering=0)
    except (OSError, psutil.Error):
        yield lambda: False
        return
    sign, seen = (_CANCELLED + request_id).encode(), b""

    def has_left() -> bool:
        nonlocal seen
        seen = seen[-len(sign) :] + log.read()
        return sign in seen

    with log:
        log.seek(0, os.SEEK_END)
        yield has_left


@functools.cache
def _log_path() -> Path:
    frontend = process()
    paths = (Path(file.path) for file in (frontend.open_files() if frontend else ()))
    return next((path for path in paths if path.name == _LOG_NAME), Path(os.devnull))
