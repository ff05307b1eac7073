"""Asks for the next lease in the background, so that no call waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import time
from typing import Any

from tensorferry.client.runtimes import Asyncio, Runtime, Work, run_now

TIMEOUT_S = 10.0

_threads: set[threading.Thread] = set()


class Renewals:
    """One at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._is_async = isinstance(runtime, Asyncio)
        self._task: Any = None
        self._started_at = 0.0

    def start(self, work: Work) -> None:
        if time.monotonic() < self._started_at + TIMEOUT_S:
            return
        self._started_at = time.monotonic()
        if self._is_async:
            self._task = asyncio.create_task(work())
            self._task.add_done_callback(self._finished)
            return
        with contextlib.suppress(RuntimeError):  # no thread starts while Python shuts down
            thread = threading.Thread(target=self._run, args=[work], name="tensorferry lease")
            thread.start()
            _threads.add(thread)
            _threads.difference_update([done for done in _threads.copy() if not done.is_alive()])

    def _run(self, work: Work) -> None:
        try:
            run_now(work())
        finally:
            self._finished()

    def _finished(self, _: object = None) -> None:
        self._started_at = -TIMEOUT_S


def _before_fork() -> None:
    """The program has no call in flight, so ours must not be why its child cannot use gRPC."""
    for thread in _threads.copy() - {threading.current_thread()}:
        thread.join(TIMEOUT_S)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
