"""A process's shared segments: made as needed, lent out with results, and reused after."""

import collections
import os
import threading
import time
import weakref

from tensorferry.protocol.segments import Segment, data_of
from tensorferry.wire.memory import Octets

# Each segment takes a file descriptor. Past _MAX_LENT, results are copied out of their segments.
_MAX_LENT = 64
_MAX_IDLE = 64
_MAX_IDLE_BYTES = 2**30
_MAX_IDLE_S = 30
_SWEEP_S = 1.0
_SMALLEST = 2**16

_generation = 0  # goes up at each fork; segments of an earlier generation are not reused
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    """A segment that is not given back is never reused, and is freed with its last reference.

    A `lazy` pool's segments take memory only as they are written.
    """

    def __init__(self, *, lazy: bool = False) -> None:
        self._is_lazy = lazy
        self._lock = threading.Lock()
        self._idle: list[tuple[Segment, float]] = []  # oldest first
        # Filled by finalizers, which may run inside any code, so it takes no lock.
        self._returned: collections.deque[Segment] = collections.deque()
        self._generation_of: weakref.WeakKeyDictionary[Segment, int] = weakref.WeakKeyDictionary()
        self._lent: set[Segment] = set()
        self._sweeping = self._closed = False
        _pools.add(self)
        weakref.finalize(self, _make_private, self._lent).atexit = False  # if it is never closed

    def take(self, size: int) -> Segment:
        """A segment that nobody else is using. Raises OSError if none can be made."""
        capacity = _capacity_for(size)
        with self._lock:
            self._gather()
            for index in reversed(range(len(self._idle))):
                segment = self._idle[index][0]
                if segment.capacity == capacity and self._generation_of[segment] == _generation:
                    return self._idle.pop(index)[0]
            self._trim(room=capacity)
        segment = Segment(capacity, lazy=self._is_lazy)
        with self._lock:
            self._generation_of[segment] = _generation
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=_sweep, args=[weakref.ref(self)], daemon=True).start()
        return segment

    def give_back(self, segment: Segment) -> None:
        self._lent.discard(segment)
        if not self._closed:
            self._returned.append(segment)

    def may_lend(self) -> bool:
        return len(self._lent) < _MAX_LENT

    def lend(self, segment: Segment) -> Octets:
        """The segment's memory. The segment returns to the pool when its last view is freed."""
        memory = data_of(segment.mapping)
        self._lent.add(segment)
        weakref.finalize(memory, _give_back, weakref.ref(self), segment)
        if self._closed:
            segment.make_private()
        return memory

    def close(self) -> None:
        """Results that are still in use keep their memory, but no descriptor."""
        with self._lock:
            self._closed = True
            self._gather()
            self._trim(room=_MAX_IDLE_BYTES)
        _make_private(self._lent)

    def _gather(self) -> None:
        while self._returned:
            self._idle.append((self._returned.popleft(), time.monotonic()))

    def _trim(self, room: int) -> None:
        before = {segment for segment, _ in self._idle}
        oldest = time.monotonic() - _MAX_IDLE_S
        # After a fork, the other process may still hold a result that lies in a segment.
        self._idle = [
            (s, at) for s, at in self._idle if at > oldest and self._generation_of[s] == _generation
        ]
        del self._idle[:-_MAX_IDLE]
        while self._idle and sum(s.capacity for s, _ in self._idle) + room > _MAX_IDLE_BYTES:
            del self._idle[0]
        for segment in before.difference(s for s, _ in self._idle):
            segment.close()


def _give_back(reference: "weakref.ref[Pool]", segment: Segment) -> None:
    if pool := reference():
        pool.give_back(segment)


def _make_private(lent: set[Segment]) -> None:
    for segment in lent.copy():
        segment.make_private()


def _sweep(reference: "weakref.ref[Pool]") -> None:
    while pool := reference():
        with pool._lock:
            pool._gather()
            pool._trim(room=0)
            if pool._closed or not pool._generation_of:
                pool._sweeping = False
                return
        del pool
        time.sleep(_SWEEP_S)


def _capacity_for(size: int) -> int:
    """At most an eighth more, so that replies of nearly one size share segments."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return (size // step + 1) * step


def _retire_segments() -> None:
    global _generation
    _generation += 1


def _before_fork() -> None:
    """Make results copy-on-write, so that parent and child each see only their own writes."""
    _retire_segments()
    for pool in list(_pools):
        _make_private(pool._lent)


def _in_child() -> None:
    _retire_segments()
    for pool in _pools:
        pool._lock = threading.Lock()  # the other threads are gone
        pool._sweeping = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_retire_segments, after_in_child=_in_child
    )
