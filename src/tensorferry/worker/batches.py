"""Turns a batch from TorchServe's `Service` into requests, and their outputs into replies.

`Service` can call the handler on every engine, so each engine's host extends `BatchHost`.
"""

from __future__ import annotations

import abc
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorferry import __version__
from tensorferry.errors import DecodeError, InvalidInput
from tensorferry.protocol import notices
from tensorferry.protocol.attachments import Attachments
from tensorferry.protocol.clocks import STAMP_FIELD
from tensorferry.protocol.deadlines import Deadlines
from tensorferry.protocol.failures import write_failure
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Limit, Request
from tensorferry.wire.encoder import Message
from tensorferry.worker import arrival, log, reporting, ts_internals
from tensorferry.worker.bodies import foreign
from tensorferry.worker.bodies.translation import FrontendExchange
from tensorferry.worker.exchange import Reader, unreadable
from tensorferry.worker.intermediate import STREAM_HEADER, end_early


class ServerLimits(NamedTuple):
    whole_reply: Limit
    # Chunks and shared memory bypass the frontend's limits, but must not exhaust its memory or the
    # worker's.
    large_reply: Limit
    large_request: Limit


class BatchHost(abc.ABC):
    """`batch_delay` is the longest that a request waits for its batch to fill, in seconds."""

    runner: Runner
    reader: Reader
    last_ended = 0.0

    def __init__(self, context: Any, limits: ServerLimits, batch_delay: float) -> None:
        self._context = context
        self._limits = limits
        self._batch_delay = batch_delay
        self._deadlines = Deadlines()
        self.reply_limit = limits.large_reply

    def adopt(self, service: Any) -> None:
        """Make TorchServe's `Service`, which has loaded the handler, leave requests as they are.

        TorchServe's envelopes fail a whole batch on any body but their own, our messages included,
        and KServe's two drop all but a batch's first request. So the handler reads those formats.
        """
        self._foreign.envelope = ts_internals.remove_envelope(service)
        # A handler that reads the fields itself expects them as TorchServe gives them.
        if not self.runner.own_hooks & {"handle", "preprocess"}:
            arrival.keep_fields_as_sent(service)

    def receive(self, data: Sequence[dict[str, Any]], context: Any) -> list[FrontendExchange]:
        self._batch_started = time.monotonic()
        return [self._receive(fields, context, index) for index, fields in enumerate(data)]

    def reply(self, exchanges: Sequence[FrontendExchange], context: Any) -> list[bytes]:
        bodies = []
        for index, exchange in enumerate(exchanges):
            bodies.append(self._reply(exchange, context, index))
            if exchange.options.values and any(e.options.values for e in exchanges[index + 1 :]):
                end_early(exchange, bodies[-1], context, index)
            if exchange.over_http:
                exchange.set_http_headers(context, index)
            else:
                # Without this header, a StreamPredictions call kills the worker. With it, an HTTP
                # call hangs.
                context.set_response_header(index, STREAM_HEADER, "false")
        self.last_ended = time.monotonic()
        return bodies

    def failed(self, request: Request, cause: BaseException) -> None:
        log.failure(request.id, *reporting.described(request, cause))

    def warn(self, text: str) -> None:
        log.write(text)

    @abc.abstractmethod
    def device_failed(self) -> None:
        """End the process after this batch's replies."""

    @abc.abstractmethod
    def _send_values(self, exchange: FrontendExchange, context: Any, index: int) -> None:
        """If the output is a stream, run it, and send each value as it comes."""

    def _body(self, exchange: FrontendExchange, reply: Message, context: Any, index: int) -> bytes:
        return reply.to_bytes()

    def _held_reply(self, ticket: str) -> Message | None:
        return None

    def _open_readers(self, attachments: Attachments) -> None:
        _, large_reply, large_request = self._limits
        self.reader = Reader(self.runner, large_request, large_reply, attachments)
        self._foreign = foreign.ForeignReader(self.runner, large_request.size)

    def _log_ready(self) -> None:
        warnings = (f"warning: {warning}" for warning in self.runner.warnings)
        for note in [*self.runner.notes, *warnings, "ready"]:
            log.note(note)

    def _receive(self, fields: dict[str, Any], context: Any, index: int) -> FrontendExchange:
        request = Request(context.get_request_id(index), self, self._limits.whole_reply)
        request.index = index
        headers = context.get_all_request_header(index)
        exchange = FrontendExchange(request, headers)
        exchange.path = "http" if exchange.over_http else "grpc"
        exchange.taken_at = self._batch_started
        with request.during("decode"):
            if headers.get("describe") == "True":
                exchange.answer_with(json.dumps({"tensorferry": __version__}).encode())
                return exchange
            if headers.get("explain") == "True":
                raise InvalidInput("this handler gives predictions, not explanations")
            try:
                if exchange.over_http:
                    message = self._foreign.read_http(exchange, fields, headers)
                else:
                    message = self._foreign.read_grpc(exchange, fields)
                if message is not None:
                    self._read(exchange, memoryview(message))
            except DecodeError as error:
                raise unreadable(error) from None
            if exchange.options.accept is not None:
                self._read_stamp(exchange, fields.get(STAMP_FIELD))
        return exchange

    def _read_stamp(self, exchange: FrontendExchange, stamp: object) -> None:
        sent_at, exchange.request.deadline = self._deadlines.of(stamp)
        if exchange.options.values:
            exchange.path = "stream"
        if sent_at is not None:
            # A request can only have queued while the worker was busy and while its batch filled.
            longest = max(self.last_ended - sent_at, 0) + self._batch_delay
            exchange.queue_seconds = max(min(exchange.taken_at - sent_at, longest), 0)

    def _read(self, exchange: FrontendExchange, message: memoryview) -> None:
        try:
            self.reader.read(exchange, message, exchange.over_http)
        except InvalidInput:
            if not self._foreign.read_tensor_proto(exchange, message):
                raise
        if exchange.options.ticket is not None:
            held = self._held_reply(exchange.options.ticket)
            exchange.answer_with(held or notices.notice(notices.NOT_HERE))

    def _reply(self, exchange: FrontendExchange, context: Any, index: int) -> bytes:
        limit = self._limits.whole_reply.size
        self._send_values(exchange, context, index)
        with exchange.request.during("encode"):
            reply = exchange.reply(limit)
            if isinstance(reply, bytes):
                body = reply
            elif exchange.translate:
                body = bytes(exchange.translated(reply))
            else:
                body = self._body(exchange, reply, context, index)
        if exchange.request.error is not None:  # encoding may have failed
            body = write_failure(exchange.request.error, limit)
        timing = exchange.timing()
        return body + timing if len(body) + len(timing) <= limit else body
