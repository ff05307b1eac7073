"""A client's dealings with one model: which way each call goes. No I/O happens here.

Each method is a generator that yields the RPCs to make and is sent their responses.

A call starts on Predictions, with options that any other handler ignores. What comes back teaches
the route: whether the handler is ours, whether it shares our memory, and how large the reply to
such a request is. Later calls then take the best way at once. Threads share a route without a
lock, as a stale belief costs a round trip and never an answer.
"""

import contextlib
import time
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from tensorferry.client import calls
from tensorferry.client.pool import Pool
from tensorferry.client.replies import Assembler, Reply, read_response, value_in
from tensorferry.errors import (
    DecodeError,
    Error,
    InferenceError,
    InvalidInput,
    TooLarge,
    Unavailable,
    quoted,
)
from tensorferry.wire import notices
from tensorferry.wire.encoder import Message
from tensorferry.wire.segments import Segment, data_of

_SHARE_FROM_BYTES = 2**16
_TRUST_S = 5  # a stream kills any other handler's worker, and a model can be replaced
_SHARE_AGAIN_S = 60
_FETCH_TRIES = 16  # TorchServe picks the worker, so finding the one with our reply takes luck
_MAX_STEPS = 4 * _FETCH_TRIES
_READY = {"ask": "ready"}


class NotShared(Unavailable):
    """Shared memory was demanded and cannot be had. Waiting will not help."""


class Rpc(NamedTuple):
    """Predictions; or, with a `stream` to feed the responses to, StreamPredictions."""

    request: bytes
    stream: Assembler | None = None


Steps = Generator[Rpc, bytes, Any]


class Route:
    def __init__(
        self, model: str, version: str, pool: Pool, shared_memory: bool | None, limit: int
    ) -> None:
        self.model, self.version = model, version
        self._pool = pool
        self._wish = shared_memory
        self._limit = limit
        self.forget()

    def forget(self) -> None:
        """For when the server may have changed."""
        self._reply_sizes: dict[object, int] = {}
        self._seen_ours_at: float | None = None
        self._shares = False
        self._share_again_at = 0.0

    def send_fields(self, fields: Mapping[str, bytes | str]) -> Steps:
        request = calls.request_of_fields(self.model, self.version, fields)
        return read_response((yield Rpc(request)), self._limit).value

    def greet(self) -> Steps:
        """Ask whether the handler is ready, and learn what it can do."""
        reply = yield from self._once(Message(None), _READY, 0, offer=True)
        if isinstance(reply.value, dict) and "tensorferry" in reply.value:
            self._seen_ours_at = time.monotonic()

    def call(self, value: Any, options: dict[str, Any]) -> Steps:
        if self._wish and not self._shares:
            yield from self.greet()
        request = Message(value)
        calls.check_size(request.data_size)
        try:
            return (yield from self._converse(request, options))
        except TooLarge as error:
            # The frontend refused to carry it, but it may not have to.
            if error.request_id or self._shares or not self._may_share():
                raise
            try:
                yield from self.greet()
            except Error:
                raise error from None
            if not self._shares:
                raise
            return (yield from self._converse(request, options))

    def _converse(self, request: Message, options: dict[str, Any]) -> Steps:
        kind = request.data_size.bit_length(), *options.get("outputs", ())
        expected = self._reply_sizes.get(kind, 0)
        ticket, misses = None, 0
        for _ in range(_MAX_STEPS):
            if ticket is None:
                reply = yield from self._once(request, options, expected)
            else:
                reply = yield from self._once(Message(None), {"ticket": ticket}, expected)

            if reply.notice is None or reply.kind == notices.HELD:
                # Sizes that waver are met with the largest of them.
                expected = reply.size if reply.size < expected // 2 else max(reply.size, expected)
                self._reply_sizes[kind] = expected
            if reply.notice is None:
                return reply.value
            if reply.kind == notices.HELD:
                ticket, misses = reply.notice.get("ticket"), 0
            elif reply.kind == notices.NOT_HERE:
                misses += 1
                ticket = ticket if misses < _FETCH_TRIES else None
            elif reply.kind != notices.UNREAD:
                raise DecodeError(f"the server sent an unknown notice: {quoted(reply.notice)}")
        raise Unavailable(
            f"the workers of {quoted(self.model)} keep losing this call's large reply"
        )

    def _once(
        self, request: Message, options: dict[str, Any], expected: int, *, offer: bool = False
    ) -> Generator[Rpc, bytes, Reply]:
        options = {**options, "accept": self._limit}
        is_large = max(expected, request.data_size) >= _SHARE_FROM_BYTES
        if (is_large or offer) and self._may_share():
            try:
                segments = self._segments_for(request, expected)
            except OSError as error:
                self._stop_sharing(f"no segment could be made: {error.strerror or error}")
            else:
                return (yield from self._shared(request, options, *segments))

        if expected > notices.LARGE_REPLY_BYTES or "ticket" in options:
            if self._seen_ours_at and time.monotonic() - self._seen_ours_at > _TRUST_S:
                self._seen_ours_at = None
                with contextlib.suppress(InferenceError, InvalidInput, DecodeError):
                    yield from self.greet()
            if self._seen_ours_at:
                stream = Assembler(self._limit)
                yield Rpc(self._framed(request, {**options, "stream": True}), stream)
                self._seen_ours_at = time.monotonic()
                return stream.result()
        return self._read((yield Rpc(self._framed(request, options))))

    def _segments_for(self, request: Message, expected: int) -> tuple[Segment, Segment | None]:
        # Another handler would take the reference for the request, so that waits for proof.
        by_reference = self._shares and request.data_size >= _SHARE_FROM_BYTES
        if by_reference:
            request.set_call(None)
        return self._pool.take(expected), self._pool.take(request.size) if by_reference else None

    def _shared(
        self, request: Message, options: dict[str, Any], inbox: Segment, outbox: Segment | None
    ) -> Generator[Rpc, bytes, Reply]:
        """After any failure the segments are dropped, as a worker may yet write to them."""
        options["reply_to"] = inbox.reference
        if outbox:
            request.write_into(data_of(outbox.mapping).data)
            options |= {"request_in": outbox.reference, "request_size": request.size}
            request = Message(None)
        reply = self._read((yield Rpc(self._framed(request, options))))

        if reply.notice and reply.kind == notices.SHARED:
            self._shares = True
            if outbox and not reply.notice.get("request_kept"):
                self._pool.give_back(outbox)
            borrow = self._pool.may_lend() and reply.size >= 0.8 * inbox.capacity
            return Reply(reply.size, value_in(self._pool.lend(inbox), reply.size, borrow=borrow))
        self._pool.give_back(inbox)
        if reply.kind != notices.NOT_HERE and reply.size <= inbox.capacity:
            said = reply.notice or (reply.value if options.get("ask") else None)
            why = (
                said.get("why") or said.get("no_shared_memory") if isinstance(said, dict) else None
            )
            self._stop_sharing(why or "the handler did not use the memory that it was offered")
        return reply

    def _read(self, response: bytes) -> Reply:
        reply = read_response(response, self._limit)
        if reply.notice:
            self._seen_ours_at = time.monotonic()
        return reply

    def _framed(self, request: Message, options: dict[str, Any]) -> bytes:
        request.set_call(options)
        return calls.request_of_message(self.model, self.version, request)

    def _may_share(self) -> bool:
        return self._wish is not False and time.monotonic() >= self._share_again_at

    def _stop_sharing(self, why: str) -> None:
        self._shares = False
        if self._wish:
            raise NotShared(f"shared_memory=True, but {why}")
        self._share_again_at = time.monotonic() + _SHARE_AGAIN_S
