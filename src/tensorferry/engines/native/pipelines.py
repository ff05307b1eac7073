"""A call that a worker makes to another model, by `call_model`. The worker waits for it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.reporting import reports
from tensorferry.front.transfers import Transfers
from tensorferry.protocol import calls, ids, link
from tensorferry.protocol.calls import Failure, Model
from tensorferry.protocol.ids import Origin

PATH = "model"  # for the metrics and the log


class Callee(Protocol):
    model: Model

    def check_running(self) -> None: ...

    def submit(self, job: Job) -> None: ...


class Server(Protocol):
    max_request: int
    transfers: Transfers

    def find(self, name: str) -> Callee: ...


class InnerCall:
    """`parent` is the call that the worker is answering. An example at start-up has none.

    `answer` takes the reply's body, or else a failure's status and text, and whether the worker may
    use its segments again.
    """

    _job: Job | None = None

    def __init__(
        self, server: Server, parent: Job | None, answer: Callable[[Any, Any, bool], object]
    ) -> None:
        self._server = server
        self.parent = parent
        self._answer = answer
        self.started_at = time.monotonic()

    def start(self, name: str, body: bytes | link.Place, reply_to: Any) -> None:
        """A full queue takes it too: its worker is held up, and each has only one such call."""
        server = self._server
        parent = self.parent
        origin = Origin(parent.id, parent.trace) if parent else Origin(ids.new())
        size = len(body) if isinstance(body, bytes) else body[3]
        try:
            if size > server.max_request:
                raise calls.too_large("request", server.max_request)
            version = server.find(name)
            version.check_running()
        except Failure as failure:
            self._fail(reports.refused(origin, PATH, failure, name))
            return
        deadline = parent.deadline if parent else math.inf
        about = origin.id, version.model, calls.MESSAGE, deadline, PATH, body, size
        job = self._job = Job(*about, server.transfers, self._take_response, self.cancel)
        job.trace = origin.trace
        job.reply_to = reply_to
        job.holds_up_a_worker = True
        version.submit(job)

    def cancel(self) -> None:
        self._fail(calls.from_handler("the caller has left", 504))

    def _take_response(self) -> None:
        assert self._job
        job = self._job
        response = job.take()
        if isinstance(response, Failure):
            self._fail(response)
        elif response and not response.is_final:
            self._fail(
                calls.from_handler("it streams its reply, which call_model cannot take", 500)
            )
        elif response:
            job.close()
            self._answer(response.body, None, not job.is_request_kept)

    def _fail(self, failure: Failure) -> None:
        if self._job:
            self._job.close()
        self._answer(None, (failure.status, failure.text), False)
