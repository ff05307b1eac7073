"""Keeps streams apart while a worker steps them in turn, and runs other calls in between.

torch's modes and the random generators are global, so a stream's own are put aside while something
else runs. What cannot be put aside is an obstacle, and such a stream has to run on to its end.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import SemLock
from typing import Any

import numpy as np
import torch

from tensorferry.runner.state.snapshot import HandlerState, State
from tensorferry.torch_internals import modes_entered

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and to write it
_AUTOCAST: list[tuple[Any, Any]] = [
    (torch.is_autocast_enabled, torch.set_autocast_enabled),
    (torch.get_autocast_dtype, torch.set_autocast_dtype),
]
_LOCKS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Semaphore,
    SemLock,
)


class Turns:
    """The handler as it was when its open streams began. None of them has changed it."""

    def __init__(self, handler: HandlerState, device: torch.device) -> None:
        self._handler = handler
        self._device = device
        self._state: State | None = None
        self._locks: list[Any] = []

    def take_handler_as_it_is(self) -> None:
        """Call only while no stream is open."""
        if self._state is None or self._state.changes():
            self._state = self._snapshot()
            # Another call would wait for ever for one that a stream has taken.
            reached = self._handler.reach().objects()
            self._locks = [each for each in reached if issubclass(type(each), _LOCKS)]

    def changes(self) -> list[str]:
        return self._state.changes() if self._state else []

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[bool]:
        """Undo the changes within the block. Gives False if some cannot be undone."""
        assert self._state
        later = self._snapshot()
        try:
            yield self._state.restore()
        finally:
            later.restore(partly=True)

    def begin(self) -> Turn:
        """Call just before a stream's first step."""
        return Turn(self._device, self._locks)

    def _snapshot(self) -> State:
        """Without the random generators, of which each stream has its own."""
        draws: list[Any] = [random.random, np.random.random]
        ours = [*(draw.__self__ for draw in draws), *_torch_generators(self._device)]
        return self._handler.snapshot("quick", [(id(each), None) for each in ours])


class Turn:
    """What one stream has for itself."""

    def __init__(self, device: torch.device, locks: list[Any]) -> None:
        self._device = device
        self._locks = locks
        self._modes = _modes(device)
        self._other_modes = [read() for read, _ in self._modes]
        self._other_seeds: list[Any] | None = None
        self._held = self._read_held()
        self._threads = _threads_at_work()

    def obstacle(self) -> str | None:
        """What the stream has that cannot be put aside."""
        if _threads_at_work().items() - self._threads.items():
            return "it has a thread at work between its values"
        if held := [what for what, now in self._read_held().items() if now != self._held[what]]:
            return f"it yields inside {held[0]}"
        return None

    def swap(self) -> None:
        """Put the stream's modes and random state aside, or else back."""
        self._other_modes = _exchanged(self._modes, self._other_modes)
        torch.clear_autocast_cache()  # its weights are in the other's dtype
        generators = _generators(self._device)
        if self._other_seeds is None:
            # With the same state, the others would draw the stream's own numbers again.
            self._other_seeds = [read() for read, _ in generators]
            _reseed(self._device)
        else:
            self._other_seeds = _exchanged(generators, self._other_seeds)

    def _read_held(self) -> dict[str, object]:
        is_cuda = self._device.type == "cuda"
        return {
            # Its text says whether it is taken, but a semaphore's only from Python 3.11 on.
            "a lock": [(repr(lock), getattr(lock, "_value", None)) for lock in self._locks],
            "another working folder": os.stat(os.curdir).st_ino,  # noqa: PTH116
            "a mode of torch": (torch.is_inference_mode_enabled(), modes_entered()),
            "a CUDA stream or device": is_cuda and torch.cuda.current_stream(),
            "a choice of torch's kernels": _kernel_choices(),
        }


def _exchanged(settings: list[_Setting], values: list[Any]) -> list[Any]:
    before = [read() for read, _ in settings]
    for (_, write), value in zip(settings, values):
        write(value)
    return before


@functools.cache
def _modes(device: torch.device) -> list[_Setting]:
    modes: list[_Setting] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
    ]
    for kind in {"cpu", device.type} & {"cpu", "cuda"}:
        for read, write in _AUTOCAST:
            modes.append((functools.partial(read, kind), functools.partial(write, kind)))
    return modes


def _kernel_choices() -> tuple[object, ...]:
    backends: Any = torch.backends
    precision = None
    with contextlib.suppress(RuntimeError):  # if it has been set for each backend
        precision = torch.get_float32_matmul_precision()
    return (
        precision,
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.mem_efficient_sdp_enabled(),
        backends.cuda.math_sdp_enabled(),
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
        torch.are_deterministic_algorithms_enabled(),
    )


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators * (device.type == "cuda"))]


def _generators(device: torch.device) -> list[_Setting]:
    return [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        *((each.get_state, each.set_state) for each in _torch_generators(device)),
    ]


def _reseed(device: torch.device) -> None:
    random.seed()
    np.random.seed()
    for generator in _torch_generators(device):
        generator.seed()


def _threads_at_work() -> dict[int | None, tuple[object, ...]]:
    """Where each of the handler's other threads is. An idle one stays in the same place."""
    frames = sys._current_frames()
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    return {
        thread.ident: tuple(
            (frame.f_code, line) for frame, line in traceback.walk_stack(frames[thread.ident])
        )
        for thread in others
        if thread.ident in frames and not _is_ours(thread)
    }


def _is_ours(thread: threading.Thread) -> bool:
    module = getattr(vars(thread).get("_target"), "__module__", None)
    return str(module).startswith("tensorferry.")
