"""The front's end of one replica: its connections, and the calls that it holds."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import Mapping
from typing import Any, Protocol

from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.reporting.metrics import Tally
from tensorferry.engines.ray import link
from tensorferry.engines.ray.table import Place
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Failure, Response
from tensorferry.protocol.link import LEFT, PAUSED

_CONNECT_S = 5.0


class Owner(Protocol):
    """The deployment that a replica belongs to."""

    most_unread: int  # bytes of one stream

    def dispatch(self) -> None:
        """The replica has room for a call."""

    def has_ended(self, job: Job) -> None: ...

    def take_back(self, job: Job, replica: Remote) -> None:
        """The replica has not run the job."""

    def has_lost(self, replica: Remote) -> None:
        """It takes no more calls, but may still answer those that it holds."""


class Remote:
    """To the metrics and the OpenAPI page, it looks like a native worker."""

    is_ready = False  # it has been reached
    is_leaving = False

    def __init__(self, place: Place, owner: Owner, tally: Tally, tls: ssl.SSLContext | None):
        self.place = place
        self.owner = owner
        self.tally = tally
        self._tls = tls
        self.facts: Mapping[str, Any] = {"shares_passes": place.has_tensor_handler or None}
        self.jobs: set[_Connection] = set()  # those that carry a call
        self._idle: list[_Connection] = []
        self._connecting: asyncio.Future[None] | None = None
        self._connect()

    @property
    def has_room(self) -> bool:
        return bool(self._idle) and len(self.jobs) < self.place.room

    def run(self, job: Job, *, may_refuse: bool) -> None:
        connection = self._idle.pop()
        self.jobs.add(connection)
        connection.run(job, may_refuse)
        self._connect()

    def leave(self) -> None:
        if not self.is_leaving:
            self.is_leaving = True
            while self._idle:
                self._idle.pop().transport.close()
            self.owner.has_lost(self)

    def release(self, connection: _Connection) -> None:
        self.jobs.discard(connection)
        if self.is_leaving:
            connection.transport.close()
        else:
            self._idle.append(connection)

    def adopt(self, connection: _Connection) -> None:
        self._connecting = None
        self.is_ready = True
        self.release(connection)
        self.owner.dispatch()

    def _connect(self) -> None:
        """One connection is always spare, for the next call and to show when the replica ends."""
        if not self._idle and not self._connecting:
            self._connecting = asyncio.ensure_future(self._add_connection())

    async def _add_connection(self) -> None:
        connecting = asyncio.get_running_loop().create_connection(
            lambda: _Connection(self), self.place.host, self.place.port, ssl=self._tls
        )
        try:
            await asyncio.wait_for(connecting, _CONNECT_S)
        except (OSError, asyncio.TimeoutError):
            self.leave()


class _Connection(link.Link):
    _job: Job | None = None

    def __init__(self, replica: Remote) -> None:
        super().__init__(replica.place.secrets[1])
        self._replica = replica

    def run(self, job: Job, may_refuse: bool) -> None:
        self._job = job
        job.holder = self
        job.tally = self._replica.tally
        now = job.started_at = time.monotonic()
        body, *_ = job.for_worker(shares=False)
        times = now - job.queued_at, job.deadline - now  # as each node has a clock of its own
        self.send(link.CALL, (may_refuse, job.id, job.encoding, job.http, job.state, *times), body)

    def tell(self, job: Job, state: int) -> None:
        if state == LEFT:
            self.send(link.LEFT)
        elif state == PAUSED:  # the replica cannot wait, as other fronts' calls may be behind it
            job.cut(calls.too_large("response", self._replica.owner.most_unread))

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.prove(self._replica.place.secrets[0])

    def opened(self) -> None:
        self._replica.adopt(self)

    def received(self, kind: int, description: Any, body: memoryview) -> None:
        if kind == link.RESPONSE:
            self._deliver(body, *description)
        elif kind == link.REFUSED:
            self._replica.owner.take_back(self._release(), self._replica)
        else:
            self._replica.leave()

    def connection_lost(self, error: Exception | None) -> None:
        self._replica.leave()
        if self._job:
            self._end_call().fail(calls.worker_died())

    def _deliver(
        self,
        body: memoryview,
        fields: Any,
        failure: Any,
        counts: Any,
        details: Any,
        state: Any,
        metrics: Any,
    ) -> None:
        job = self._job
        assert job
        response = fields and Response(body, *fields)
        if metrics:
            job.tally.add_handler_metrics(metrics)
        if response and not response.is_final:
            job.put(response, self._replica.owner.most_unread)
            return
        self._end_call()
        self._replica.owner.dispatch()
        if not response:
            job.fail(Failure(*failure))
            return
        if state is not None:
            job.take_state(state)
        if not job.has_ended:
            job.put(response)
            job.count_answer(body, response.status, counts, details, time.monotonic())

    def _release(self) -> Job:
        job, self._job = self._job, None
        assert job
        job.holder = None
        self._replica.release(self)
        return job

    def _end_call(self) -> Job:
        job = self._release()
        job.release_body()
        self._replica.owner.has_ended(job)
        return job
