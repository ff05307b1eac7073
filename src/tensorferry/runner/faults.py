"""Detects that a device has failed permanently, and decides which requests are to blame.

A GPU reports a fault asynchronously, in some later call. So every request that has run since the
last successful synchronisation is a suspect. A single suspect is the cause, and gets the error. If
there are several, each caller is told to retry with `alone` set. The device is synchronised before
and after such a request, which shows whether it is the cause.
"""

from __future__ import annotations

import time

from tensorferry.protocol.failures import DeviceFailed
from tensorferry.runner import causes
from tensorferry.runner.devices import Transfer
from tensorferry.runner.request import Events, Request


class Faults:
    def __init__(self, transfer: Transfer, events: Events) -> None:
        self._transfer = transfer
        self._events = events
        self._suspects: dict[Request, None] = {}
        self._fault: str | None = None

    def before(self, request: Request) -> bool:
        """Call before a hook runs. If the device has failed, fail the request and return False."""
        if request.alone:
            self.check()
        if self._fault is None:
            self._suspects[request] = None
        elif request.error is None:
            self._fail_as_retryable(request)
        return self._fault is None

    def after(self, request: Request) -> None:
        """Call after a hook. Any error may be a device fault that the hook has wrapped."""
        if request.alone or request.error is not None:
            self.check()

    def check(self, *others: Request) -> None:
        """Synchronise the device. Each suspect then has a complete output or an error."""
        suspects = self._suspects
        self._suspects = {}
        if self._transfer.is_host or self._fault is not None or not (suspects or others):
            return
        suspects.update(dict.fromkeys(others))
        started = time.perf_counter()
        try:
            self._transfer.wait()
        except RuntimeError as fault:
            self._fault = causes.summary(fault).partition("\n")[0]
            for request in suspects:
                if len(suspects) > 1:
                    self._fail_as_retryable(request)
                elif request.error is None:
                    request.fail(fault)
            self._events.device_failed()
        waited = time.perf_counter() - started
        for request in suspects:
            request.seconds["forward"] += waited

    def _fail_as_retryable(self, request: Request) -> None:
        request.fail(
            DeviceFailed(
                "the device has failed, perhaps on another request, and only a new process can "
                "use it. A server starts one by itself; with tensorferry.load, restart your "
                f"program. {self._fault}"
            )
        )
