"""The host that a `TensorHandler` finds in its context. Other handlers ignore it."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Optional

from ts.context import RequestProcessor

from tensorferry.interop.fields import Field
from tensorferry.protocol.attachments import Attachments
from tensorferry.protocol.calls import EVENTS, Model, Response
from tensorferry.protocol.failures import write_failure
from tensorferry.protocol.ids import HEADER as ID_HEADER
from tensorferry.runner.request import Limit, Request
from tensorferry.wire.encoder import Message
from tensorferry.worker import reporting
from tensorferry.worker.arrival import by_name
from tensorferry.worker.batches import BatchHost, ServerLimits
from tensorferry.worker.bodies.translation import FrontendExchange
from tensorferry.worker.exchange import ENTRY_POINTS, Exchange, requests_of
from tensorferry.worker.jobs import Body, Job
from tensorferry.worker.streams import Stream

Batch = Sequence[tuple[Job, Optional[Sequence[Field]]]]  # no fields: the body is a message

_GAUGE_EVERY_S = 1.0


class Headers(dict[str, Any]):
    """Case-insensitive lookup, as our front lower-cases header names and TorchServe does not."""

    def __missing__(self, name: str) -> Any:
        if name == name.lower():
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, super().get(str(name).lower(), default))


class WorkerHost(BatchHost):
    """`no_sharing` says why callers cannot use shared memory, if they cannot."""

    is_used = False  # the handler is a TensorHandler
    runs_batches = False  # the handler has no entry point of its own, so `run` can stand in for it
    has_lost_device = False

    def __init__(self, context: Any, model: Model, no_sharing: str | None) -> None:
        request, whole, large = (
            Limit(size, f"over the server's max_{name}_size of {size:,}; raise that setting")
            for name, size in zip(("request", "response", "response"), model.limits)
        )
        super().__init__(context, ServerLimits(whole, large, request), model.batch_delay)
        self._no_sharing = no_sharing
        self._gauge_at = 0.0
        self.take_stream: Callable[[Stream], object] = Stream.run_to_its_end
        self.jobs: Mapping[str, Job] = {}  # by id, while TorchServe's `Service` runs them

    def start(self) -> None:
        self._open_readers(Attachments(self._no_sharing))
        self.is_used = True
        self._calls_models = bool(self.runner.settings.uses)
        self.runs_batches = self.runner.own_hooks.isdisjoint(ENTRY_POINTS)
        self._log_ready()

    def device_failed(self) -> None:
        self.has_lost_device = True

    def failed(self, request: Request, cause: BaseException) -> None:
        if self.is_used:  # `Job.count` passes it on
            request.for_log = reporting.described(request, cause)
        else:  # an example, at start-up
            super().failed(request, cause)

    def job_in_hook(self) -> Job | None:
        """The one that a hook is running for. None for an example."""
        if not self._context.request_ids:
            return None
        if self.jobs:
            return self.jobs[self._context.get_request_id(0)]
        job: Job | None = self._context.request_processor[0].job()
        return job

    def run(self, batch: Batch) -> None:
        """What `Service` and the handler's `handle` would do, without their copies of each body.

        Call it in inference mode.
        """
        context = self._context
        ids: dict[int, str] = {}
        processors: list[Any] = []
        exchanges = []
        context.request_ids = context.metrics.request_ids = ids
        context.request_processor = processors
        started = self._batch_started = time.monotonic()
        for index, (job, fields) in enumerate(batch):
            ids[index] = job.id
            if fields is None:
                processors.append(RequestProcessor({"data": {"content-type": ""}}))
                request = Request(job.id, self, self.reply_limit)
                request.index = index
                request.segment_for = job.segment_for
                exchange = Exchange(request)
                with request.during("decode"):
                    self.reader.read(exchange, job.body)
            else:
                processors.append(RequestProcessor(_headers_of(job, fields)))
                row = by_name((field.name, field.value) for field in fields)
                exchange = self._receive(row, context, index)
                if not (exchange.translate or exchange.request.segment_for):
                    exchange.request.segment_for = job.segment_for
            if self._calls_models:  # ids may repeat, and the context outlives the job's memory
                processors[index].job = weakref.ref(job)
            _note_arrival(job, exchange, started)
            exchanges.append(exchange)
        self.runner.admit(requests_of(exchanges))
        self.runner.run(requests_of(exchanges))
        streams = []
        for index, exchange in enumerate(exchanges):
            job = batch[index][0]
            if exchange.options.values:
                end = functools.partial(self._answer, job, exchange, index)
                streams.append(Stream(job, exchange, context, end))
            else:
                self._answer(job, exchange, index)
        for stream in streams:
            self.take_stream(stream)
        if started > self._gauge_at:
            self._gauge_at = started + _GAUGE_EVERY_S
            context.metrics.add_time("PredictionTime", (time.monotonic() - started) * 1000)

    def receive(self, data: Sequence[dict[str, Any]], context: Any) -> list[FrontendExchange]:
        exchanges = super().receive(data, context)
        for exchange in exchanges:
            _note_arrival(self.jobs[exchange.request.id], exchange, exchange.taken_at)
        return exchanges

    def reply(self, exchanges: Sequence[FrontendExchange], context: Any) -> list[bytes]:
        bodies = super().reply(exchanges, context)
        for exchange in exchanges:
            self.jobs[exchange.request.id].count(exchange)
        return bodies

    def _receive(self, fields: dict[str, Any], context: Any, index: int) -> FrontendExchange:
        exchange = super()._receive(fields, context, index)
        accept = exchange.over_http and context.get_request_header(index, "accept")
        if isinstance(accept, str) and EVENTS in accept.lower() and exchange.request.pending:
            exchange.send_as_events()
        return exchange

    def _send_values(self, exchange: FrontendExchange, context: Any, index: int) -> None:
        if isinstance(exchange.request.output, Generator):
            job = self.jobs[exchange.request.id]
            Stream(job, exchange, context, lambda: None).run_to_its_end()

    def _answer(self, job: Job, exchange: Exchange, index: int) -> None:
        request = exchange.request
        limit = self._limits.whole_reply.size
        other = exchange if isinstance(exchange, FrontendExchange) else None
        with request.during("encode"):
            reply: Body = exchange.reply(limit)
            if other and other.translate and isinstance(reply, Message):
                reply = other.translated(reply)
            body = job.place(reply)
        if request.error is not None:  # encoding may have failed
            body = write_failure(request.error, limit)
        job.count(exchange)
        if other is None or not other.over_http:
            job.reply(body, exchange.timing() if exchange.options.timing else b"")
            return
        other.set_http_headers(self._context, index)
        status, _ = self._context.get_response_status(index)
        given = self._context.get_response_headers(index)
        headers = {str(name).lower(): str(text) for name, text in given.items()}
        job.send(Response(body, int(status or 200), {ID_HEADER: job.id, **headers}))


def _note_arrival(job: Job, exchange: Exchange, now: float) -> None:
    for request in (exchange.request, *exchange.instances):
        request.has_left = job.has_left
        if job.deadline < request.deadline:
            request.deadline = job.deadline
    if job.state is not None:
        exchange.state = job.state
    if job.queued_at is not None:
        exchange.queue_seconds = now - job.queued_at


def _headers_of(job: Job, fields: Sequence[Field]) -> dict[str, Any]:
    """TorchServe lists each field among the headers."""
    headers = {field.name: {"content-type": field.content_type} for field in fields}
    return Headers({**headers, **job.headers}) if job.headers else headers
