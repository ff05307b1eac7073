"""Pins shared segments, so that a GPU can write a reply straight into one.

This calls CUDA's driver, and not torch's `cudart()`. There a refusal stays behind as the last
error, and would fail the next kernel that torch launches.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import threading
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from tensorferry.wire.memory import Octets, address

_MAX_BYTES = 2**30
_MAX_IDLE_S = 10.0
_SWEEP_S = 1.0
_MOST_FOR_A_REPLY = 4  # times its size, as a caller chooses the size of its segment
_PORTABLE = 1  # for every GPU


class _Pin(NamedTuple):
    # This keeps the segment mapped. If another took its address while CUDA still knew that
    # address, the GPU would write to the old pages.
    memory: Octets
    context: ctypes.c_void_p

    @property
    def start(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(address(self.memory))


class PinnedSegments:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pins: dict[mmap.mmap, _Pin] = {}
        self._used_at: weakref.WeakKeyDictionary[mmap.mmap, float] = weakref.WeakKeyDictionary()
        self._refused: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._is_sweeping = False
        self._are_in_use = False

    def take(self, segment: mmap.mmap, size: int) -> bool:
        """Whether the segment is pinned. If so, it stays pinned at least until `release`."""
        with self._lock:
            now = time.monotonic()
            # Pinning costs more than one copy saves, so it waits for a segment's second reply.
            is_reused = now - self._used_at.get(segment, -math.inf) < _MAX_IDLE_S
            self._used_at[segment] = now
            if segment not in self._pins and is_reused and self._may_pin(segment, size):
                self._pin(segment)
            is_pinned = segment in self._pins
            self._are_in_use |= is_pinned
            return is_pinned

    def release(self) -> None:
        """Call once the device has finished every copy."""
        self._are_in_use = False

    def _may_pin(self, segment: mmap.mmap, size: int) -> bool:
        room = _MAX_BYTES - sum(map(len, self._pins))
        return len(segment) <= min(room, size * _MOST_FOR_A_REPLY) and segment not in self._refused

    def _pin(self, segment: mmap.mmap) -> None:
        pin = _Pin(np.frombuffer(segment, np.uint8), ctypes.c_void_p())
        whole_pages = ctypes.c_size_t(len(segment) + -len(segment) % mmap.PAGESIZE)
        driver = _driver()
        if (
            driver is None
            or driver.cuCtxGetCurrent(ctypes.byref(pin.context)) != 0
            or driver.cuMemHostRegister_v2(pin.start, whole_pages, _PORTABLE) != 0
        ):
            self._refused.add(segment)
            return
        self._pins[segment] = pin
        if not self._is_sweeping:
            self._is_sweeping = True
            threading.Thread(target=self._sweep, daemon=True).start()

    def _sweep(self) -> None:
        """A pin keeps a segment's memory in use, even after its owner has closed it."""
        while True:
            time.sleep(_SWEEP_S)
            with self._lock:
                if not self._are_in_use:
                    self._unpin_idle()
                if not self._pins:
                    self._is_sweeping = False
                    return

    def _unpin_idle(self) -> None:
        oldest = time.monotonic() - _MAX_IDLE_S
        for segment, pin in list(self._pins.items()):
            if self._used_at[segment] < oldest:
                _driver().cuCtxSetCurrent(pin.context)
                if _driver().cuMemHostUnregister(pin.start) == 0:
                    del self._pins[segment]


@functools.cache
def _driver() -> Any:
    """None where torch's "cuda" is another maker's GPU."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
