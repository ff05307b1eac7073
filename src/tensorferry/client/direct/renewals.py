"""Asks for the next lease in the background, so that no call waits for it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
from typing import Any

from tensorferry.client.call import Call
from tensorferry.client.runtimes import Asyncio, Runtime, Work, run_now

TIMEOUT_S = 10.0
_LEAVE_S = 1.0

_running: dict[threading.Thread, Call] = {}


class Renewals:
    """Runs at most one renewal at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._is_async = isinstance(runtime, Asyncio)
        self._task: Any = None
        self._call: Call | None = None

    def start(self, call: Call, work: Work) -> None:
        if (latest := self._call) and latest.left() > 0:
            return
        self._call = call
        if self._is_async:
            self._task = asyncio.create_task(work())
            self._task.add_done_callback(self._finished)
            return
        thread = threading.Thread(target=self._run, args=[work], daemon=True)
        _running[thread] = call
        try:
            thread.start()
        except RuntimeError:  # Python is shutting down, or has no more threads
            del _running[thread]

    def _run(self, work: Work) -> None:
        try:
            run_now(work())
        finally:
            self._finished()
            _running.pop(threading.current_thread(), None)

    def _finished(self, _: object = None) -> None:
        self._call = None


def _end_all() -> None:
    """Cancel all renewals. A thread inside gRPC can hang a forked child, or crash at exit."""
    running = _running.copy()
    for call in running.values():
        call.cancel()
    for thread in running.keys() - {threading.current_thread()}:
        with contextlib.suppress(RuntimeError):  # it has yet to start
            thread.join(_LEAVE_S)


atexit.register(_end_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_all, after_in_child=_running.clear)
