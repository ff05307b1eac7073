"""A worker's side of the protocol: from a message to a runner's request, and back to a reply."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tensorferry import __version__
from tensorferry.errors import DecodeError, InvalidInput, TooLarge, quoted
from tensorferry.protocol import clocks, notices, segments
from tensorferry.protocol.attachments import Attachments, why_switched_off
from tensorferry.protocol.failures import write_failure
from tensorferry.protocol.options import CallOptions, options_in
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Events, Limit, Request
from tensorferry.runner.sessions.keeper import beside
from tensorferry.runner.sessions.session import Session
from tensorferry.wire.decoder import read_header, read_value
from tensorferry.wire.encoder import Message
from tensorferry.wire.header import MAX_CACHED_BYTES, Header
from tensorferry.wire.memory import Octets
from tensorferry.wire.pieces import Pieces
from tensorferry.wire.signature import signature_to_plain
from tensorferry.wire.structure import unwrapped

ENTRY_POINTS = ("handle", "preprocess", "inference", "postprocess")  # TorchServe's own


class Host(Events, Protocol):
    """What brings a `TensorHandler` its calls.

    `context` is TorchServe's context object, which the other hosts imitate.
    """

    runner: Runner

    def start(self) -> None:
        """Called once the runner is ready to take requests."""

    def receive(self, data: Sequence[dict[str, Any]], context: Any) -> Sequence[Exchange]:
        """Read each request of a batch."""

    def reply(self, exchanges: Sequence[Any], context: Any) -> list[bytes]:
        """Write each request's output or error."""


class Exchange:
    """One call: the runner's request, and the transport details that the runner does not need."""

    options = CallOptions()
    answer: Message | bytes | None = None  # set if the host replies without running the model
    request_memory: Callable[[], object] | None = None  # weak reference to its shared memory
    reply_memory: Octets | None = None
    request_size = reply_size = 0
    path = "grpc"  # how the call arrived, for the metrics
    taken_at = 0.0  # when the worker started on the call, by time.monotonic
    queue_seconds: float | None = None  # None if the caller did not say when it sent the call
    instances: Sequence[Request] = ()  # if the call holds several instances, a request for each
    reply_headers: Mapping[str, str] = {}  # of HTTP
    _held: Session | None = None

    def __init__(self, request: Request) -> None:
        self.request = request

    @property
    def state(self) -> bytes | None:
        """Its session's, if the front holds that. Set it once the call has been read."""
        return self._held.state if self._held else None

    @state.setter
    def state(self, state: bytes) -> None:
        request, *others = self.instances or [self.request]
        if others or request.session:
            self.instances = ()
            self.request.fail(InvalidInput("a call in a session holds one request, and no state"))
        else:
            self._held = request.session = Session(state)

    @property
    def next_state(self) -> bytes | None:
        """For the front to hold, if the call has succeeded."""
        return self._held.sealed() if self._held else None

    def answer_with(self, answer: Message | bytes) -> None:
        self.answer = answer
        self.request.settle(None)

    def reply(self, limit: int) -> Message | bytes:
        """The output, or in its place a notice, or an error of at most `limit` bytes."""
        request = self.request
        if request.error is not None:
            return write_failure(request.error, limit)
        if request.abandoned:
            return notices.notice(notices.LATE)
        reply = request.output if self.answer is None else self.answer
        if not isinstance(reply, Message):
            return reply if isinstance(reply, bytes) else notices.notice(notices.END)
        if self.options.session and request.session and self.answer is None:
            reply = beside(reply, request, state=request.session.sealed())
        size = self.reply_size = reply.size
        if self.reply_memory is None or size > self.reply_memory.size:
            return reply
        reply.write_into(self.reply_memory.data)
        reply = request.value = request.input = request.output = None
        # If the model has kept its input, the caller must not reuse that segment.
        kept = self.request_memory is not None and self.request_memory() is not None
        return notices.notice(notices.SHARED, size=size, request_kept=kept)

    def streamed(self, value: Message) -> Message | Pieces | bytes:
        """The body for one value of a stream."""
        self.reply_size += value.size
        return value

    def timing(self) -> bytes:
        """The bytes to append to the reply, if the caller asked for timing."""
        if not self.options.timing:
            return b""
        tag = self.options.timing.encode(errors="replace")
        stages = self.request.seconds.values()
        return clocks.TIMING.pack(tag, *stages, self.queue_seconds or 0, self.request.batch_size)


class Reader:
    """Reads messages into requests for one runner.

    `reply_limit` applies only to callers that send the call option `accept`, as ours do.
    """

    def __init__(
        self,
        runner: Runner,
        request_limit: Limit,
        reply_limit: Limit,
        attachments: Attachments | None = None,
    ) -> None:
        self._runner = runner
        self._request_limit = request_limit
        self._reply_limit = reply_limit
        self._attachments = attachments or Attachments(why_switched_off())

    def read(self, exchange: Exchange, message: memoryview, over_http: bool = False) -> None:
        """Raises if the request is invalid. The tensors borrow `message` if it is writable."""
        request = exchange.request
        exchange.request_size = len(message)
        try:
            header = read_header(message)
            options = exchange.options = options_in(header, over_http)
            request.outputs = options.outputs
            request.wants_stream = options.values
            request.alone = options.alone
            if options.accept is not None:
                request.limit = self._reply_limit
                if options.accept < request.limit.size:
                    advice = f"over the client's max_reply_bytes of {options.accept:,}"
                    request.limit = Limit(options.accept, advice)
            if options.reply_to and (mapping := self._attachments.get(options.reply_to)):
                exchange.reply_memory = segments.data_of(mapping)
                request.segment_for = lambda size: mapping

            if options.ask is not None:
                exchange.answer_with(request.message_for(self._answer(exchange)))
            elif options.request_in:
                self._read_shared(exchange, options.request_in, options.request_size)
            else:
                _read_value(request, message, header)
            if options.session and request.pending:
                _take_state(request)
        except DecodeError as error:
            raise unreadable(error) from None

    def check_size(self, size: int) -> None:
        if size > self._request_limit.size:
            raise TooLarge(f"the request takes {size:,} bytes, {self._request_limit.advice}")

    def _answer(self, exchange: Exchange) -> object:
        if exchange.options.ask == "signature":
            return signature_to_plain(self._runner.signature)
        if exchange.options.ask == "session":
            return self._session_terms()
        if exchange.options.ask != "ready":
            question = quoted(exchange.options.ask)
            raise InvalidInput(f"this handler cannot answer the question {question}")
        refused = exchange.options.reply_to and exchange.reply_memory is None
        why = {"no_shared_memory": self._attachments.obstacle} if refused else {}
        return {"tensorferry": __version__, **why}

    def _session_terms(self) -> object:
        """What a client needs before it carries a session's state."""
        if obstacle := self._runner.sessions.obstacle:
            raise InvalidInput(obstacle)
        version = self._runner.handler.manifest["model"].get("modelVersion")
        return {"tensorferry": __version__, "version": str(version or "")}

    def _read_shared(self, exchange: Exchange, reference: segments.Reference, size: int) -> None:
        self.check_size(size)
        mapping = self._attachments.get(reference)
        if mapping is None or (exchange.options.reply_to and exchange.reply_memory is None):
            exchange.answer_with(notices.notice(notices.UNREAD, why=self._attachments.obstacle))
            return
        memory = segments.data_of(mapping)
        exchange.request_memory = weakref.ref(memory)
        message = memory.data[: max(size, 0)]
        exchange.request_size = len(message)
        _read_value(exchange.request, message, read_header(message))


def requests_of(exchanges: Sequence[Exchange]) -> list[Request]:
    """One failed instance fails its whole call, so the other instances need not run."""
    requests: list[Request] = []
    for exchange in exchanges:
        if not exchange.instances:
            requests.append(exchange.request)
        elif not any(instance.error for instance in exchange.instances):
            requests += exchange.instances
    return requests


def body_in(fields: Mapping[str, Any]) -> Any:
    """The field that holds the message, in a gRPC call or in a local call that imitates one."""
    body = fields.get("body", fields.get("data"))
    if body is None:
        got = f"the fields {quoted(', '.join(fields))}" if fields else "nothing"
        raise InvalidInput(f'expected a message under the gRPC input key "data", got {got}')
    return body


def unreadable(error: DecodeError) -> InvalidInput:
    return InvalidInput(f"cannot read the request: {error}")


def _take_state(request: Request) -> None:
    both = request.value
    if (
        type(both) is not dict
        or both.keys() != {"value", "state"}
        or type(both["state"]) is not bytes
    ):
        raise InvalidInput(
            'with the call option session, expected a "value" and a "state" of bytes'
        )
    request.session = Session(both["state"], is_carried=True)
    request.value = unwrapped(both["value"])
    request.form = None


def _read_value(request: Request, message: memoryview, header: Header) -> None:
    request.value = unwrapped(read_value(message, header, copy=message.readonly))
    request.form = header if header.data_start <= MAX_CACHED_BYTES else None
