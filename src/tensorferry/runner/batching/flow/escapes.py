"""Notices when a pass hands work to code whose operators torch does not show to this thread."""

from __future__ import annotations

import contextlib
import functools
import mmap
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from tensorferry.torch_internals import TO_DLPACK

# Every pool, queue and future of the standard library starts, wakes or awaits a thread by these.
_THREAD_CALLS = frozenset(
    function.__code__
    for function in (threading.Thread.start, threading.Condition.notify, threading.Condition.wait)
)
_THREAD_OBJECTS = (queue.SimpleQueue, type(threading.Lock()))
_THREAD_METHODS = ("put", "put_nowait", "get", "acquire")


@contextlib.contextmanager
def noting(note: Callable[[str], object]) -> Iterator[None]:
    """Within the block, call `note` with a description of each such piece of code."""

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code in _THREAD_CALLS:
            note("another thread")
        elif event == "c_call":
            if isinstance(function.__self__, _THREAD_OBJECTS):
                if function.__name__ in _THREAD_METHODS:
                    note("another thread")
            elif function.__name__ == TO_DLPACK or _is_extension(function.__module__):
                note(f"the compiled function {function.__name__}")

    profiler: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if hasattr(profiler, "enable"):  # cProfile
            profiler.enable()


@functools.cache
def _is_extension(module: str | None) -> bool:
    """Whether the module is linked to torch, and so can use a tensor's memory directly."""
    if module is None or module.partition(".")[0] in ("torch", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:  # as for one that torch.utils.cpp_extension has just built
        return True
    with Path(file).open("rb") as opened:
        contents = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    with contents:
        return contents.find(b"libtorch") >= 0
