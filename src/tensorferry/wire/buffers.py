"""Memory for messages that arrive on a socket.

The page faults of new memory cost more than the copy that fills it, so large buffers are reused.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from tensorferry.wire.memory import aligned_empty

_REUSED_FROM_BYTES = 2**16
_MAX_BUFFERS = 64
_MAX_BYTES = 2**29
_MAX_IDLE_S = 15

_all: weakref.WeakSet[Buffers] = weakref.WeakSet()


class Buffers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Least recently used first. A buffer is free once its weak reference is dead.
        self._known: list[tuple[memoryview, Callable[[], object]]] = []
        self._sweeper: threading.Thread | None = None
        self._is_in_use = False
        _all.add(self)

    def take(self, size: int) -> memoryview:
        """Writable memory. It is not reused until every view and tensor on it has been freed."""
        if size < _REUSED_FROM_BYTES:
            return memoryview(bytearray(size))
        with self._lock:
            self._is_in_use = True
            for index in reversed(range(len(self._known))):
                memory, lent = self._known[index]
                if size <= len(memory) <= size + size // 4 and lent() is None:
                    del self._known[index]
                    break
            else:
                memory = aligned_empty(size + size // 16).data
                del self._known[:-_MAX_BUFFERS]
                while self._known and sum(len(m) for m, _ in self._known) + size > _MAX_BYTES:
                    del self._known[0]
                if not (self._sweeper and self._sweeper.is_alive()):
                    self._sweeper = threading.Thread(target=self._sweep, daemon=True)
                    self._sweeper.start()
            loan = np.frombuffer(memory, np.uint8, size)
            self._known.append((memory, weakref.ref(loan)))
        return loan.data

    def clear(self) -> None:
        """Each buffer is freed now, or as soon as it is no longer in use."""
        with self._lock:
            self._known.clear()

    def _sweep(self) -> None:
        while self._is_in_use or self._known:
            self._is_in_use = False
            time.sleep(_MAX_IDLE_S)
            if not self._is_in_use:
                self.clear()


def _in_child() -> None:
    for buffers in _all:
        buffers._lock = threading.Lock()  # the thread that held it is gone


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
