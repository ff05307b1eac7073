"""Replies that are too large for a unary call, kept until their callers fetch them.

TorchServe may send the fetch to any worker, so the replies are files that every worker can read.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import secrets
import tempfile
import threading
import time
from pathlib import Path

from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message

_FOLDER_NAME = ".tensorferry-workers"
_LONGEST_S = 600.0  # for a caller that has no deadline
_SWEEP_S = 5.0


class HeldReplies:
    """Each file's modification time is set to the time at which its reply expires."""

    def __init__(self, model_dir: Path, capacity: int) -> None:
        self._folder = _shared_folder(model_dir)
        self._capacity = capacity
        self._sweeper: threading.Thread | None = None

    def hold(self, reply: Message, seconds: float) -> str | None:
        """Returns the ticket, or None if there is no room. Unexpired replies are never evicted."""
        if self._sweep() + reply.size > self._capacity:
            return None
        ticket = secrets.token_hex(16)
        expiry = time.time() + min(seconds, _LONGEST_S)
        draft = self._folder / f"draft-{os.getpid()}"
        try:
            with draft.open("wb") as file:
                file.writelines(reply.pieces())
            os.utime(draft, (expiry, expiry))
            draft.rename(self._folder / f"held-{ticket}")
        except OSError:
            draft.unlink(missing_ok=True)
            return None
        if not (self._sweeper and self._sweeper.is_alive()):
            self._sweeper = threading.Thread(target=self._keep_sweeping, daemon=True)
            self._sweeper.start()
        return ticket

    def take(self, ticket: str) -> Message | None:
        if not re.fullmatch("[0-9a-f]{32}", ticket):
            return None
        path = self._folder / f"held-{ticket}"
        try:
            with path.open("rb") as file:
                contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            path.unlink()
        except OSError:
            return None
        return Message(decode(memoryview(contents), copy=False))

    def _keep_sweeping(self) -> None:
        while self._sweep():
            time.sleep(_SWEEP_S)

    def _sweep(self) -> int:
        """Delete the expired replies, and return the total size of the rest."""
        size = 0
        for path in self._folder.glob("held-*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if status.st_mtime < time.time():
                    path.unlink()
                else:
                    size += status.st_size
        return size


def _shared_folder(model_dir: Path) -> Path:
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
