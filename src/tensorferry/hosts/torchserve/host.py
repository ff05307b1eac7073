"""From the batch that TorchServe's frontend hands over, to requests, and back to its replies."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Sequence
from typing import Any

from ts.protocol import otf_message_handler

from tensorferry import __version__
from tensorferry.errors import (
    DecodeError,
    Error,
    InferenceError,
    InvalidInput,
    ModelNotFound,
    Unavailable,
)
from tensorferry.hosts.direct.host import DirectHost
from tensorferry.hosts.direct.registry import REMOVING, Registry
from tensorferry.hosts.exchange import Exchange, Reader, unreadable
from tensorferry.hosts.torchserve import arrival, foreign, log, streams, worker
from tensorferry.hosts.torchserve.context import describe_batch
from tensorferry.hosts.torchserve.direct import open_direct_path
from tensorferry.hosts.torchserve.foreign import FrontendExchange
from tensorferry.hosts.torchserve.frontend.limits import server_limits
from tensorferry.hosts.torchserve.frontend.settings import FrontendSettings
from tensorferry.hosts.torchserve.gate import Gate
from tensorferry.hosts.torchserve.held import HeldReplies
from tensorferry.hosts.torchserve.metrics import Metrics
from tensorferry.hosts.torchserve.reports import Reporter
from tensorferry.hosts.torchserve.threads import ThreadShare
from tensorferry.protocol import leases, notices
from tensorferry.protocol.clocks import STAMP_FIELD
from tensorferry.protocol.deadlines import Deadlines
from tensorferry.protocol.failures import write_failure
from tensorferry.protocol.options import options_in
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Limit, Request
from tensorferry.wire.decoder import read_header
from tensorferry.wire.encoder import Message

_HELD_REPLIES = 4  # of the largest size
_USUAL_BATCH_DELAY_MS = 100


class TorchServeHost:
    runner: Runner
    reader: Reader
    reply_limit: Limit
    last_ended = 0.0

    def __init__(self, context: Any) -> None:
        self._context = context
        self._version = str(context.manifest["model"].get("modelVersion", "1.0"))
        self._settings = FrontendSettings()  # before loading, while their file is as it was
        self._limits = server_limits(self._settings)
        self._envelope = arrival.bypass_envelope(context)
        self._threads = ThreadShare()
        worker.tune(context)

    def start(self) -> None:
        whole, large_reply, large_request = self._limits
        folder = worker.shared_folder(self.runner.folder)
        self.reply_limit = large_reply
        self.reader = Reader(self.runner, large_request, large_reply)
        self._foreign = foreign.Reader(self.runner, large_request.size, self._envelope)
        # A handler that reads the fields itself expects them as TorchServe gives them.
        if worker.script() and not self.runner.own_hooks & {"handle", "preprocess"}:
            arrival.keep_fields_as_sent()
        self._streams = streams.Sender(whole.size, large_reply)
        self._held = HeldReplies(folder, _HELD_REPLIES * large_reply.size)
        self._deadlines = Deadlines()
        self._batch_delay = _batch_delay(self._context)
        self._direct = open_direct_path(self, self._context, self._settings, folder)
        self._metrics = Metrics(self._context, self._version, Reporter(folder, self._facts()))
        self._gate, self._registry = Gate(folder), Registry(folder)
        if worker.script():
            worker.script().retrieve_msg = self._next_batch
        warnings = (f"warning: {warning}" for warning in self.runner.warnings)
        for note in [*self.runner.notes, *warnings, "ready"]:
            log.note(note)

    def receive(self, data: Sequence[dict[str, Any]], context: Any) -> list[FrontendExchange]:
        self._batch_started = time.monotonic()
        exchanges = [self._receive(fields, context, index) for index, fields in enumerate(data)]
        if self._registry.is_told(REMOVING):
            for exchange in exchanges:
                if exchange.answer is None and exchange.request.error is None:
                    exchange.request.fail(ModelNotFound("this version is being removed"))
        return exchanges

    def reply(self, exchanges: Sequence[FrontendExchange], context: Any) -> list[bytes]:
        if isinstance(self._direct, DirectHost):
            if any(exchange.options.values for exchange in exchanges):
                self._direct.step_aside()
            elif any(exchange.request.batch_size for exchange in exchanges):
                self._direct.note_batch(time.monotonic() - self._batch_started)
        bodies = []
        for index, exchange in enumerate(exchanges):
            bodies.append(self._reply(exchange, context, index))
            if exchange.options.values and any(e.options.values for e in exchanges[index + 1 :]):
                streams.end_early(exchange, bodies[-1], context, index)
            if exchange.over_http:
                exchange.set_http_headers(context, index)
            else:  # without it, a StreamPredictions call takes the worker down. HTTP hangs on it
                context.set_response_header(index, "ts_stream_next", "false")
        self.count(exchanges)
        return bodies

    def describe(self, ids: Sequence[str]) -> None:
        describe_batch(self._context, ids)

    def count(self, exchanges: Sequence[Exchange]) -> None:
        now = self.last_ended = time.monotonic()
        self._metrics.count(exchanges, now)
        self._threads.follow(now)

    def failed(self, request: Request, cause: BaseException) -> None:
        # Even where the request is blamed, the model's own exception may show that to be wrong.
        is_refusal = isinstance(cause, Error) and not isinstance(request.error, InferenceError)
        log.write(f"request {request.id} failed: {request.error}", None if is_refusal else cause)

    def warn(self, text: str) -> None:
        log.write(text)

    def device_failed(self) -> None:
        """Let the worker send this batch's replies, then exit as if the frontend had hung up."""
        log.write("the device has failed; this worker ends after its replies, to be restarted")
        if connection := getattr(self._context, "cl_socket", None):
            connection.shutdown(socket.SHUT_RD)

    def _facts(self) -> dict[str, Any]:
        return {
            "device": str(self.runner.handler.device),
            "shares_passes": bool(self.runner.batcher.plans),
            "direct": isinstance(self._direct, DirectHost),
        }

    def _next_batch(self, connection: socket.socket) -> Any:
        """In place of the worker's wait for its frontend."""
        self._gate.end_batch()
        if isinstance(self._direct, DirectHost):
            self._context.cl_socket = connection  # TorchServe sets it only with its first request
            self._direct.serve_until_readable(connection)
        batch = otf_message_handler.retrieve_msg(connection)
        self._gate.begin_batch()
        return batch

    def _receive(self, fields: dict[str, Any], context: Any, index: int) -> FrontendExchange:
        request = Request(context.get_request_id(index), self, self._limits.whole_reply)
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
            # It waited while this worker was busy, and then while the frontend filled the batch.
            longest = max(self.last_ended - sent_at, 0) + self._batch_delay
            exchange.queue_seconds = max(min(exchange.taken_at - sent_at, longest), 0)

    def _read(self, exchange: FrontendExchange, message: memoryview) -> None:
        exchange.request_size = len(message)
        try:
            header = read_header(message)
        except DecodeError:
            if self._foreign.read_tensor_proto(exchange, message):
                return
            raise
        options = options_in(header, exchange.over_http)
        self.reader.read(exchange, message, header, options)
        if options.ticket is not None:
            held = self._held.take(options.ticket)
            exchange.answer_with(held or notices.notice(notices.NOT_HERE))

    def _reply(self, exchange: FrontendExchange, context: Any, index: int) -> bytes:
        limit = self._limits.whole_reply.size
        self._streams.send_values(exchange, context, index)
        with exchange.request.during("encode"):
            reply = exchange.reply(limit)
            body = (
                reply if isinstance(reply, bytes) else self._body(exchange, reply, context, index)
            )
        if exchange.request.error is not None:  # perhaps only just now
            return write_failure(exchange.request.error, limit)
        for trailer in (self._offer(exchange), exchange.timing()):
            body += trailer if len(body) + len(trailer) <= limit else b""
        return body

    def _offer(self, exchange: Exchange) -> bytes:
        if exchange.options.lease is None or exchange.request.abandoned:
            return b""
        offer = self._direct.offer() if isinstance(self._direct, DirectHost) else self._direct
        return leases.write_offer(offer, exchange.options.lease)

    def _body(self, exchange: FrontendExchange, reply: Message, context: Any, index: int) -> bytes:
        """A reply goes whole, in chunks, or is kept until its caller comes back with a stream."""
        options = exchange.options
        if exchange.translate:
            return exchange.translated(foreign.value_in(reply))
        largest = min(self._limits.whole_reply.size, notices.LARGE_REPLY_BYTES)
        if options.accept is None or reply.size <= largest:
            return reply.to_bytes()
        if options.stream:
            return self._streams.send_chunks(reply, context, index)
        if ticket := self._held.hold(reply, exchange.request.deadline - time.monotonic()):
            return notices.notice(
                notices.HELD, size=reply.size, ticket=ticket, version=self._version
            )
        # A caller that sent a reference would take a whole reply for another handler's.
        if reply.size > self._limits.whole_reply.size or options.request_in:
            raise Unavailable(
                f"the worker has no room to keep a reply of {reply.size:,} bytes until it is "
                "fetched; try again, or free some space in the server's temporary folder"
            )
        return reply.to_bytes()


def _batch_delay(context: Any) -> float:
    """The longest that the frontend keeps a request, in seconds, to wait for its batch mates."""
    if (context.system_properties["batch_size"] or 1) == 1:
        return 0
    delay = (context.model_yaml_config or {}).get("maxBatchDelay")
    return (delay if type(delay) is int and delay > 0 else _USUAL_BATCH_DELAY_MS) / 1000
