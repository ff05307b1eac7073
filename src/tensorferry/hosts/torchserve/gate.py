"""Lets another process pause a worker between two batches from the frontend.

TorchServe ends a worker with `kill -9`, even during a call. So each worker has a file with two
locks. The worker holds the batch lock during a batch, and needs the entry lock to begin one. The
system releases a lock however its owner ends, so a command that is killed leaves no worker paused.
"""

from __future__ import annotations

import fcntl
import os
from pathlib import Path
from typing import BinaryIO

_ENTRY, _BATCH = 0, 1  # the locked bytes


class Gate:
    """The worker's side. `folder` is shared by the workers of one version."""

    def __init__(self, folder: Path) -> None:
        self._file = _path(folder, os.getpid()).open("wb")

    def begin_batch(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 2, _ENTRY)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _ENTRY)

    def end_batch(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _BATCH)


class Pause:
    """The pausing process's side. From the first `has_begun` until `close`, no batch starts."""

    def __init__(self, folder: Path, pid: int) -> None:
        self._file: BinaryIO = _path(folder, pid).open("r+b")

    def has_begun(self) -> bool:
        """Whether the worker has finished its current batch, and so is paused."""
        try:
            for byte in (_ENTRY, _BATCH):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        self._file.close()


def has_gate(folder: Path, pid: int) -> bool:
    return _path(folder, pid).exists()


def _path(folder: Path, pid: int) -> Path:
    return folder / f"gate-{pid}"
