"""A client's shared segments: made as needed, lent out with results, and reused after."""

import collections
import os
import threading
import time
import weakref

from tensorferry.wire.memory import Octets
from tensorferry.wire.segments import Segment, data_of

_MAX_LENT = 64  # each takes two descriptors, so results past this are copied out
_MAX_IDLE_BYTES = 2**30
_MAX_IDLE_S = 30
_SMALLEST = 2**16

_forks = 0
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def _count_fork() -> None:
    global _forks
    _forks += 1


def _in_child() -> None:
    _count_fork()
    for pool in _pools:
        pool._lock = threading.Lock()  # the thread that may hold the old one is gone


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork, after_in_child=_in_child)


class Pool:
    """A segment that is not given back is dropped, which is always safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[Segment, float]] = []  # oldest first
        # Filled by finalizers, which may run inside any code, so it takes no lock.
        self._returned: collections.deque[Segment] = collections.deque()
        self._born: weakref.WeakKeyDictionary[Segment, int] = weakref.WeakKeyDictionary()
        self._lent: set[int] = set()
        self._closed = False
        _pools.add(self)

    def take(self, size: int) -> Segment:
        """A segment that nobody else is using. Raises OSError if none can be made."""
        capacity = _capacity_for(size)
        with self._lock:
            now = time.monotonic()
            while self._returned:
                self._idle.append((self._returned.popleft(), now))
            # After a fork, the other process may still hold a result that lies in a segment.
            self._idle = [
                (segment, since)
                for segment, since in self._idle
                if now - since < _MAX_IDLE_S and self._born[segment] == _forks
            ]
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0].capacity == capacity:
                    return self._idle.pop(index)[0]
            while (
                self._idle and sum(s.capacity for s, _ in self._idle) > _MAX_IDLE_BYTES - capacity
            ):
                del self._idle[0]
        segment = Segment(capacity)
        self._born[segment] = _forks
        return segment

    def give_back(self, segment: Segment) -> None:
        self._lent.discard(id(segment))
        if not self._closed:
            self._returned.append(segment)

    def may_lend(self) -> bool:
        return len(self._lent) < _MAX_LENT

    def lend(self, segment: Segment) -> Octets:
        """The segment's memory. It comes back when the last tensor or view on that has gone."""
        memory = data_of(segment.mapping)
        self._lent.add(id(segment))
        weakref.finalize(memory, self.give_back, segment)
        return memory

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._idle.clear()
            self._returned.clear()


def _capacity_for(size: int) -> int:
    """At most an eighth more, so that replies of nearly one size share segments."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return (size // step + 1) * step
