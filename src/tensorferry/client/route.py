"""A client's dealings with one model on one replica: which way each call goes.

A call starts on Predictions, with options that any other handler ignores. What comes back teaches
the route: whether the handler is ours, whether it shares our memory, and how large the reply to
such a request is. Later calls then take the best way at once. Threads share a route without a
lock, as a stale belief costs a round trip and never an answer.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from tensorferry.client import calls
from tensorferry.client.grpc.statuses import Passing
from tensorferry.client.grpc.transport import Link
from tensorferry.client.pool import Pool
from tensorferry.errors import (
    DecodeError,
    Error,
    InferenceError,
    InvalidInput,
    TooLarge,
    Unavailable,
    quoted,
)
from tensorferry.protocol import notices
from tensorferry.protocol.replies import Assembler, Reply, read_reply, value_in
from tensorferry.protocol.segments import Segment, data_of
from tensorferry.wire.encoder import Message

_SHARE_FROM_BYTES = 2**16
_TRUST_S = 5  # a stream kills any other handler's worker, and a model can be replaced
_SHARE_AGAIN_S = 60
_FETCH_TRIES = 16  # TorchServe picks the worker, so finding the one with our reply takes luck
_MAX_STEPS = 4 * _FETCH_TRIES
_READY = {"ask": "ready"}

FROM_OTHER_HANDLERS = (DecodeError, InferenceError, InvalidInput)
"""What a live handler that is no TensorHandler makes of our questions."""


class Route:
    def __init__(self, pool: Pool, shared_memory: bool | None, limit: int) -> None:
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

    async def send_fields(self, link: Link, fields: Mapping[str, bytes | str]) -> Any:
        request = calls.request_of_fields(link.call.model, link.call.version, fields)
        return read_reply(await link.send(request), self._limit).value

    async def greet(self, link: Link) -> None:
        """Ask whether the handler is ready, and learn what it can do."""
        reply = await self._once(link, Message(None), _READY, 0, offer=True)
        if isinstance(reply.value, dict) and "tensorferry" in reply.value:
            self._seen_ours_at = time.monotonic()

    async def call(self, link: Link, request: Message, options: dict[str, Any]) -> Any:
        if self._wish and not self._shares:
            await self.greet(link)
        try:
            return await self._converse(link, request, options)
        except TooLarge as error:
            # The frontend refused to carry it, but it may not have to.
            if error.request_id or self._shares or not self._may_share():
                raise
            try:
                await self.greet(link)
            except Error:
                raise error from None
            if not self._shares:
                raise
            return await self._converse(link, request, options)

    async def values(
        self, link: Link, request: Message, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        """Each value that the handler yields."""
        if not await self._is_ours(link):
            raise InvalidInput(
                f"only a TensorHandler can stream, and the handler of {quoted(link.call.model)} "
                "is not one; use predict"
            )
        options = {**options, "accept": self._limit, "stream": True, "values": True}
        assembler, ended = Assembler(self._limit), False
        chunks = link.stream(_framed(link, request, options), paced=True)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                reply = assembler.feed(chunk)
                if reply and reply.notice is None:
                    yield reply.value
                elif reply and reply.notice and reply.kind == notices.END:
                    ended = True
                    if reply.notice.get("early"):  # the RPC ends only with its batch
                        break
        if not ended:
            raise assembler.broken_off()

    async def _converse(self, link: Link, request: Message, options: dict[str, Any]) -> Any:
        kind = request.data_size.bit_length(), *options.get("outputs", ())
        expected = self._reply_sizes.get(kind, 0)
        ticket, misses = None, 0
        for _ in range(_MAX_STEPS):
            if ticket is None:
                reply = await self._once(link, request, options, expected)
            else:
                fetch = {**options, "ticket": ticket}
                reply = await self._once(link, Message(None), fetch, expected)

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
        raise Passing(f"the workers of {quoted(link.call.model)} keep losing this large reply")

    async def _once(
        self,
        link: Link,
        request: Message,
        options: dict[str, Any],
        expected: int,
        *,
        offer: bool = False,
    ) -> Reply:
        options = {**options, "accept": self._limit}
        is_large = max(expected, request.data_size) >= _SHARE_FROM_BYTES
        if (is_large or offer) and self._may_share():
            try:
                segments = self._segments_for(request, expected)
            except OSError as error:
                self._stop_sharing(f"no segment could be made: {error.strerror or error}")
            else:
                return await self._shared(link, request, options, *segments)

        wants_chunks = expected > notices.LARGE_REPLY_BYTES or "ticket" in options
        if wants_chunks and self._seen_ours_at and await self._is_ours(link):
            chunks = link.stream(_framed(link, request, {**options, "stream": True}))
            async with contextlib.aclosing(chunks):
                reply = await Assembler(self._limit).only_reply(chunks)
            self._seen_ours_at = time.monotonic()
            return reply
        return self._read(await link.send(_framed(link, request, options)))

    async def _is_ours(self, link: Link) -> bool:
        if self._seen_ours_at and time.monotonic() - self._seen_ours_at < _TRUST_S:
            return True
        asked_at = time.monotonic()
        with contextlib.suppress(*FROM_OTHER_HANDLERS):
            await self.greet(link)
        if (self._seen_ours_at or 0) < asked_at:
            self._seen_ours_at = None
        return self._seen_ours_at is not None

    def _segments_for(self, request: Message, expected: int) -> tuple[Segment, Segment | None]:
        # Another handler would take the reference for the request, so that waits for proof.
        by_reference = self._shares and request.data_size >= _SHARE_FROM_BYTES
        if not by_reference:
            return self._pool.take(expected), None
        request.set_call(None)
        # With room for any reply that could come whole, one that does is not our handler's.
        inbox = self._pool.take(max(expected, notices.LARGE_REPLY_BYTES))
        return inbox, self._pool.take(request.size)

    async def _shared(
        self,
        link: Link,
        request: Message,
        options: dict[str, Any],
        inbox: Segment,
        outbox: Segment | None,
    ) -> Reply:
        options["reply_to"] = inbox.reference
        if outbox:
            request.write_into(data_of(outbox.mapping).data)
            options |= {"request_in": outbox.reference, "request_size": request.size}
            request = Message(None)
        try:
            reply = self._read(await link.send(_framed(link, request, options)))
        except BaseException as failure:
            # A worker may yet write to the one, and its model may have kept the other.
            for segment in filter(None, (inbox, outbox)):
                segment.close()
            if outbox and isinstance(failure, FROM_OTHER_HANDLERS) and not failure.request_id:
                return self._misunderstood()
            raise

        is_shared = reply.kind == notices.SHARED
        if outbox and is_shared and reply.notice and not reply.notice.get("request_kept"):
            self._pool.give_back(outbox)
        elif outbox:
            outbox.close()
        if is_shared:
            self._shares = True
            borrow = self._pool.may_lend() and reply.size >= 0.8 * inbox.capacity
            return Reply(reply.size, value_in(self._pool.lend(inbox), reply.size, borrow=borrow))
        self._pool.give_back(inbox)
        if outbox and reply.notice is None:
            return self._misunderstood()
        if reply.kind != notices.NOT_HERE and reply.size <= inbox.capacity:
            said = reply.notice or (reply.value if options.get("ask") else None)
            why = (
                said.get("why") or said.get("no_shared_memory") if isinstance(said, dict) else None
            )
            self._stop_sharing(why or "the handler did not use the memory that it was offered")
        return reply

    def _misunderstood(self) -> Reply:
        """Another handler has taken over, and took our reference for the request."""
        self.forget()
        return Reply(0, notice={"kind": notices.UNREAD})

    def _read(self, prediction: memoryview) -> Reply:
        reply = read_reply(prediction, self._limit)
        if reply.notice:
            self._seen_ours_at = time.monotonic()
        return reply

    def _may_share(self) -> bool:
        return self._wish is not False and time.monotonic() >= self._share_again_at

    def _stop_sharing(self, why: str) -> None:
        self._shares = False
        if self._wish:
            raise Unavailable(f"shared_memory=True, but {why}")
        self._share_again_at = time.monotonic() + _SHARE_AGAIN_S


def _framed(link: Link, request: Message, options: dict[str, Any]) -> bytes:
    request.set_call(options)
    return calls.request_of_message(link.call.model, link.call.version, request, link.stamp())
