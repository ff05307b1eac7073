"""How a version's workers know of each other: a private folder, with a secret and a file for each.

A worker holds a lock on its file, which the system drops however the worker ends. The file says
since when the worker has been busy.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import mmap
import os
import secrets
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorferry.protocol.leases import Worker

FOLDER_NAME = ".tensorferry-workers"

_DRAINING = "draining"
_BUSY_SINCE = struct.Struct("d")  # by time.monotonic; infinite while the worker is idle
_POLL_S = 0.02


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
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    _, _, name, port = path.name.split("-")
                    yield Worker(name, int(port) or None), _BUSY_SINCE.unpack(file.read())[0]
                else:
                    path.unlink()

    def is_draining(self, pid: int | None = None) -> bool:
        """Whether all workers are, or with a `pid`, at least that one."""
        return self._flag(None).exists() or (pid is not None and self._flag(pid).exists())

    def start_draining(self, pid: int | None = None) -> None:
        self._flag(pid).touch()

    def forget_draining(self, pid: int) -> None:
        """Another worker may get that pid."""
        self._flag(pid).unlink(missing_ok=True)

    def _flag(self, pid: int | None) -> Path:
        return self._folder / (f"{_DRAINING}-{pid}" if pid else _DRAINING)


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


def drain(folders: Iterable[Path], seconds: float) -> None:
    """Stop the grants, and wait until every worker has answered its direct calls."""
    registries, deadline = list(map(Registry, folders)), time.monotonic() + seconds
    for registry in registries:
        with contextlib.suppress(OSError):  # its model has just gone
            registry.start_draining()
    while time.monotonic() < deadline and any(any(r.members()) for r in registries):
        time.sleep(_POLL_S)
