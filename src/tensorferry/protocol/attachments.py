"""Other processes' segments, kept mapped because mapping one costs more than a copy."""

from __future__ import annotations

import mmap
import os
import threading
import time

from tensorferry.protocol.segments import SWITCH, Attachment, Reference, attach

_MAX_MAPPINGS = 192
_SWEEP_S = 1.0

# Every failure gets the same text, so callers learn nothing about this host's processes.
OUT_OF_REACH = (
    "the worker cannot reach the caller's memory: it is on another host, in another "
    "container, or runs as another user"
)


def why_switched_off(variable: str = SWITCH) -> str | None:
    """The reason to give callers, if this environment variable turns its feature off."""
    is_off = os.environ.get(variable, "").lower() in ("0", "false", "no", "off")
    return f"the server has turned it off with {variable}" if is_off else None


class Attachments:
    """`obstacle` turns shared memory off, and is the reason that callers are given."""

    def __init__(self, obstacle: str | None = None) -> None:
        self._enabled = obstacle is None
        self._mapped: dict[tuple[int, int, str], Attachment] = {}  # least recently used first
        self._lock = threading.Lock()
        self._sweeping = False
        self.obstacle = obstacle or OUT_OF_REACH

    def get(self, reference: tuple[int, int, str]) -> mmap.mmap | None:
        if not self._enabled:
            return None
        with self._lock:
            try:
                attachment = self._mapped.pop(reference, None) or attach(Reference(*reference))
            except (OSError, ValueError):
                return None
            self._mapped[reference] = attachment
            if len(self._mapped) > _MAX_MAPPINGS:
                del self._mapped[next(iter(self._mapped))]
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=self._sweep, daemon=True).start()
        return attachment.mapping

    def _sweep(self) -> None:
        """Unmap segments that their owners have closed, as a mapping keeps the memory in use."""
        while True:
            time.sleep(_SWEEP_S)
            with self._lock:
                self._mapped = {r: a for r, a in self._mapped.items() if _is_still_open(r, a)}
                if not self._mapped:
                    self._sweeping = False
                    return


def _is_still_open(reference: tuple[int, int, str], attachment: Attachment) -> bool:
    try:
        return os.stat(Reference(*reference).path).st_ino == attachment.inode  # noqa: PTH116
    except OSError:
        return False
