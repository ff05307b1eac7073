"""A replica's end of its links: the calls that fronts send it, and their responses."""

from __future__ import annotations

import asyncio
import queue
import secrets
import threading
import time
from typing import Any

from tensorferry.engines.ray import link
from tensorferry.protocol.calls import Failure, Response
from tensorferry.worker import reporting
from tensorferry.worker.exchange import Exchange
from tensorferry.worker.jobs import Job

_SECRET_BYTES = 32
_POLL_S = 0.02


class Inbox:
    """The event loop fills `jobs`, and the handler's thread takes them."""

    room = 1  # how many calls it holds, before it refuses those that could go elsewhere
    is_closing = False
    answered_at = 0.0

    def __init__(self) -> None:
        self.secrets = secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES)
        self.jobs: queue.SimpleQueue[LinkJob] = queue.SimpleQueue()
        self.held = 0
        self.connections: set[_Connection] = set()
        self.metrics: list[Any] = []  # the handler's own, until the next response takes them
        self.loop = asyncio.get_running_loop()

    async def listen(self, host: str) -> int:
        """Returns the port."""
        tls = link.tls_context(is_server=True)
        self._server = await self.loop.create_server(lambda: _Connection(self), host, 0, ssl=tls)
        return int(self._server.sockets[0].getsockname()[1])

    async def drain(self) -> None:
        """A front hangs up once it has its last response."""
        self.is_closing = True
        self._server.close()
        for connection in self.connections:
            connection.send(link.CLOSING)
        while self.connections:
            await asyncio.sleep(_POLL_S)


class LinkJob(Job):
    is_answered = False
    is_left = False
    has_failed = False
    _counts: tuple[Any, ...] | None = None
    _details: Any = None  # with these, the front reports the call
    _next_state: Any = None

    def __init__(self, inbox: Inbox, connection: _Connection, about: Any, body: memoryview):
        self._inbox = inbox
        self._connection = connection
        self.body = body
        self.id, self.encoding, http, self.state, waited, seconds = about
        if http:
            self.headers, self.query = http
        self.arrived_at = time.monotonic()
        self.queued_at = self.arrived_at - waited
        self.deadline = self.arrived_at + seconds

    def has_left(self) -> bool:
        return self.is_left or self.is_answered

    def count(self, exchange: Exchange) -> None:
        self._counts, self._details = reporting.report_of(exchange)
        if self._counts[0] == "answered":
            self._next_state = exchange.next_state

    def send(self, response: Response | Failure) -> None:
        if self.is_answered:
            return
        inbox = self._inbox
        inbox.answered_at = time.monotonic()
        metrics, inbox.metrics = inbox.metrics, []
        if isinstance(response, Failure):
            self.is_answered = True
            self.has_failed = True
            body, fields, failure = b"", None, response.args
        else:
            self.is_answered = response.is_final
            body, status, headers, *rest = response
            fields, failure = (status, dict(headers), *rest), None
            if status >= 400:
                self.has_failed = True
                self._details = self._details or ("", [], {})
        about = fields, failure, self._counts, self._details, self._next_state, metrics
        self._connection.respond(about, body, self.is_answered)


class _Connection(link.Link):
    _job: LinkJob | None = None
    _is_paused = False

    def __init__(self, inbox: Inbox) -> None:
        super().__init__(inbox.secrets[0])
        self._inbox = inbox
        self._is_sent = threading.Event()

    def respond(self, about: Any, body: Any, is_final: bool) -> None:
        """The handler's thread calls this. A stream waits, so that its values cannot pile up."""
        self._is_sent.clear()
        self._inbox.loop.call_soon_threadsafe(self._write, about, body, is_final)
        if not is_final:
            self._is_sent.wait()

    def received(self, kind: int, description: Any, body: memoryview) -> None:
        inbox = self._inbox
        if kind == link.LEFT:
            self._abandon()
            return
        may_refuse, *about = description
        if inbox.is_closing or (may_refuse and inbox.held >= inbox.room):
            self.send(link.REFUSED)
            return
        inbox.held += 1
        self._job = LinkJob(inbox, self, about, body)
        inbox.jobs.put(self._job)

    def opened(self) -> None:
        self.prove(self._inbox.secrets[1])
        self._inbox.connections.add(self)
        if self._inbox.is_closing:
            self.send(link.CLOSING)

    def connection_lost(self, error: Exception | None) -> None:
        self._inbox.connections.discard(self)
        self._abandon()
        self.resume_writing()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._is_sent.set()

    def _abandon(self) -> None:
        if self._job:
            self._job.is_left = True

    def _write(self, about: Any, body: Any, is_final: bool) -> None:
        self.send(link.RESPONSE, about, body)
        if is_final:
            self._job = None
            self._inbox.held -= 1
        elif not self._is_paused:
            self._is_sent.set()
