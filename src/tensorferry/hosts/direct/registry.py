"""How a version's workers know of each other: a private folder, with a secret and a file for each.

A worker holds a lock on its file, which the system drops however the worker ends. The file says
since when the worker has been busy. Another process tells the workers to drain in the same way, by
holding a lock, so they go back to work if that process is killed.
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

# Why all of the workers drain. While they are leaving, the frontend's calls are still answered.
STOPPING, LEAVING, REMOVING = _REASONS = "stopping", "leaving", "removing"

_BUSY_SINCE = struct.Struct("d")  # by time.monotonic; infinite while the worker is idle


class Registry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def secret(self) -> bytes:
        path, draft = self._folder / "secret", self._folder / f"draft-{os.getpid()}"
        draft.write_bytes(secrets.token_bytes(32))
        with contextlib.suppress(FileExistsError):  # the first worker's stands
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
        """Whether all workers are, or with a `pid`, at least that one."""
        return any(map(self.is_draining_for, _REASONS)) or bool(pid and self.is_draining_for(pid))

    def is_draining_for(self, what: str | int) -> bool:
        if not os.access(path := f"{self._folder}/drain-{what}", os.F_OK):
            return False
        with contextlib.suppress(FileNotFoundError), Path(path).open("rb", buffering=0) as file:
            return _is_locked(file)
        return False

    @contextlib.contextmanager
    def draining(self, what: str | int) -> Iterator[None]:
        """Meanwhile the workers, or the one with that pid, answer their direct calls and leave."""
        with (self._folder / f"drain-{what}").open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:  # a child that was forked meanwhile would keep it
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
