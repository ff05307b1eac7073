"""Finds the TorchServe worker that this handler runs in, and cuts its overhead per call."""

import contextlib
import logging
import os
import socket
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

from ts.protocol import otf_message_handler as protocol

from tensorferry.wire.memory import keep_freed_memory

_FOLDER_NAME = ".tensorferry-workers"
_WORKER_SCRIPT = "model_service_worker.py"
_GAUGE_INTERVAL_S = 1.0


def is_this_process() -> bool:
    return (getattr(sys.modules["__main__"], "__file__", None) or "").endswith(_WORKER_SCRIPT)


def shared_folder(model_dir: Path) -> Path:
    """A folder for this version's workers alone, which TorchServe deletes with the model."""
    # For a model that is served from a plain folder, model_dir is a link in a folder of its own.
    folder = (model_dir.parent if model_dir.is_symlink() else model_dir) / _FOLDER_NAME
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return folder
    # A fallback that other workers cannot find.
    return Path(tempfile.mkdtemp(prefix="tensorferry-"))


def tune(context: Any) -> None:
    if not is_this_process():
        return
    _drop_arrival_lines()
    _thin_out_prediction_time(context.metrics)
    protocol._retrieve_buffer = _receive_exactly
    keep_freed_memory()


def _drop_arrival_lines() -> None:
    """Silence the line that a worker logs for each call. Every line wakes a frontend thread."""
    protocol.logging = types.SimpleNamespace(info=lambda *_: None, warning=logging.warning)


def _thin_out_prediction_time(metrics: Any) -> None:
    """Print PredictionTime at most once a second, as a gauge keeps only its last value."""
    add_time, due = metrics.add_time, 0.0

    def add_time_if_due(name: str, *args: Any, **kwargs: Any) -> None:
        nonlocal due
        if name == "PredictionTime":
            if time.monotonic() < due:
                return
            due = time.monotonic() + _GAUGE_INTERVAL_S
        add_time(name, *args, **kwargs)

    metrics.add_time = add_time_if_due


def _receive_exactly(connection: socket.socket, size: int) -> bytearray:
    """Replaces the worker's receive loop, which copies a large request twice more as it grows."""
    data = bytearray(size)
    filled = connection.recv_into(data, size, socket.MSG_WAITALL) if size else 0
    while filled < size:
        received = connection.recv_into(memoryview(data)[filled:], 0, socket.MSG_WAITALL)
        if not received:
            sys.exit(0)  # the frontend has gone
        filled += received
    return data
