"""How the workers of one model version find each other, through a private folder.

The folder holds a shared secret, and a file for each worker that says since when it has been busy.
A worker locks its file, and the system releases the lock however the worker ends. Another process
asks the workers to drain by holding a lock too, so they resume if that process is killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import mmap
import os
import secrets
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensorferry.protocol.leases import Worker

FOLDER_NAME = ".tensorferry-workers"

# The reasons to drain all workers. With LEAVING, calls from the frontend are still answered.
STOPPING, LEAVING, REMOVING = _REASONS = "stopping", "leaving", "removing"

_BUSY_SINCE = struct.Struct("d")  # by time.monotonic; infinite while the worker is idle


class Registry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def secret(self) -> bytes:
        path, draft = self._folder / "secret", self._folder / f"draft-{os.getpid()}"
        draft.write_bytes(secrets.token_bytes(32))
        with contextlib.suppress(FileExistsError):  # another worker wrote the secret first
            os.link(draft, path)
        draft.unlink()
        return path.read_bytes()

    def join(self, worker: Worker) -> Membership:
        draft = self._folder / f"draft-{os.getpid()}"
        membership = Membership(draft)
        draft.rename(self._folder / f"worker-{os.getpid()}-{worker.name}-{worker.port or 0}")
        return membership

    def members(self, pid: int | None = None) -> Iterator[tuple[Worker, float]]:
        """Each live worker, or only that process, and since when it has been busy."""
        for path in self._folder.glob(f"worker-{pid or '*'}-*"):
            with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                if _is_locked(file):
                    _, _, name, port = path.name.split("-")
                    yield Worker(name, int(port) or None), _BUSY_SINCE.unpack(file.read())[0]
                else:
                    path.unlink()

    def is_draining(self, pid: int | None = None) -> bool:
        """Whether all workers are asked to drain, or the worker with this `pid` is."""
        return any(map(self.is_draining_for, _REASONS)) or bool(pid and self.is_draining_for(pid))

    def is_draining_for(self, what: str | int) -> bool:
        if not os.access(path := f"{self._folder}/drain-{what}", os.F_OK):
            return False
        with contextlib.suppress(FileNotFoundError), Path(path).open("rb", buffering=0) as file:
            return _is_locked(file)
        return False

    @contextlib.contextmanager
    def draining(self, what: str | int) -> Iterator[None]:
        """Within the block, workers finish their direct calls and take no new ones.

        `what` is a reason, to drain all workers, or the pid of one worker.
        """
        with (self._folder / f"drain-{what}").open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:  # a child that was forked meanwhile would keep the lock
                fcntl.flock(file, fcntl.LOCK_UN)


class Membership:
    def __init__(self, path: Path) -> None:
        self._file = path.open("w+b", buffering=0)
        self._file.write(_BUSY_SINCE.pack(math.inf))
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._shared = mmap.mmap(self._file.fileno(), 0)

    def set_busy_since(self, moment: float) -> None:
        if not self._shared.closed:
            self._shared[:] = _BUSY_SINCE.pack(moment)

    def leave(self) -> None:
        self._shared.close()
        self._file.close()


def _is_locked(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
