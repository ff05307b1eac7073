"""Notices when a device has failed for good, and decides which requests are to blame.

A GPU reports a fault late, at whatever call comes next. So every request that has run since the
last successful wait is a suspect. A lone suspect is the cause. Several are each told to try again
alone, and such a request is waited for by itself, which tells the cause from its batch mates.
"""

from __future__ import annotations

import time

from tensorferry.protocol.failures import DeviceFailed
from tensorferry.runner import causes
from tensorferry.runner.devices import Transfer
from tensorferry.runner.request import Events, Request


class Faults:
    def __init__(self, transfer: Transfer, events: Events) -> None:
        self._transfer, self._events = transfer, events
        self._suspects: dict[Request, None] = {}
        self._fault: str | None = None

    def before(self, request: Request) -> bool:
        """A hook is about to run for it. False if the device has failed, and so the request."""
        if request.alone:
            self.check()
        if self._fault is None:
            self._suspects[request] = None
        elif request.error is None:
            self._excuse(request)
        return self._fault is None

    def after(self, request: Request) -> None:
        """Any exception may have been the device's, whatever a hook has made of it."""
        if request.alone or request.error is not None:
            self.check()

    def check(self, *others: Request) -> None:
        """Wait for the device. The suspects' outputs are then complete, or they have failed."""
        suspects, self._suspects = self._suspects, {}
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
                    self._excuse(request)
                elif request.error is None:
                    request.fail(fault)
            self._events.device_failed()
        waited = time.perf_counter() - started
        for request in suspects:
            request.seconds["forward"] += waited

    def _excuse(self, request: Request) -> None:
        request.fail(
            DeviceFailed(
                "the device has failed, perhaps on another request, and only a new process can "
                "use it. A server starts one by itself; with tensorferry.load, restart your "
                f"program. {self._fault}"
            )
        )
