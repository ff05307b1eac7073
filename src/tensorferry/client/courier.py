"""Carries out the steps that a route chooses: one try by gRPC, for one model on one replica."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from tensorferry.client.call import Call
from tensorferry.client.grpc.transport import GrpcTransport
from tensorferry.client.reading import read_any, read_lent
from tensorferry.client.retries import Retryable, RetryNow
from tensorferry.client.route import Route, Send, Step, Trip, Way
from tensorferry.errors import DecodeError, Error, InvalidInput, quoted
from tensorferry.protocol import notices
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.replies import Assembler, Reply, check_reply_size
from tensorferry.protocol.segments import Segment, data_of
from tensorferry.wire.encoder import Message
from tensorferry.wire.tensors import Arrays


class GrpcCourier:
    def __init__(
        self,
        route: Route,
        grpc: GrpcTransport,
        pool: Pool,
        limit: int,
        arrays: Arrays = "torch",
    ) -> None:
        self.route = route
        self._grpc = grpc
        self._pool = pool
        self._limit = limit
        self._arrays = arrays

    async def call(self, call: Call, request: Message, options: dict[str, Any]) -> Any:
        trip = Trip(request.data_size, options.get("outputs", ()))
        return await self._run_trip(call, trip, request, options)

    async def greet(self, call: Call) -> None:
        """Wait until the handler answers, and learn what it can do."""
        await self._run_trip(call, Trip(), Message(None), {})

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> Any:
        return read_any(
            call, await self._grpc.send_fields(call, fields), self._limit, self._arrays
        ).value

    async def send_raw(self, call: Call, fields: Mapping[str, bytes]) -> bytes:
        reply = await self._grpc.send_fields(call, fields)
        check_reply_size(len(reply), self._limit)
        return reply.tobytes()

    async def values(
        self, call: Call, request: Message, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        """Each value that the handler yields."""
        now = time.monotonic()
        if not self.route.may_stream(now):
            await self.greet(call)
        if not self.route.may_stream(now):
            raise InvalidInput(
                f"only a TensorHandler can stream, and the handler of {quoted(call.model)} "
                "is not one; use predict"
            )
        request.set_call({**options, "accept": self._limit, "stream": True, "values": True})
        assembler, has_ended = Assembler(self._limit, self._arrays), False
        chunks = self._grpc.stream(call, request, paced=True)
        try:
            async for chunk in chunks:
                reply = assembler.feed(chunk)
                if reply and reply.has_value:
                    yield reply.value
                elif reply and reply.kind == notices.END:
                    has_ended = True
                    if reply.notice.get("early"):  # the RPC stays open until its whole batch ends
                        break
        finally:
            await chunks.aclose()
        if not has_ended:
            raise Retryable(assembler.broken_off())

    async def _run_trip(
        self, call: Call, trip: Trip, request: Message, options: dict[str, Any]
    ) -> Any:
        while True:
            step = self.route.next_step(trip, time.monotonic())
            call.held_by = trip.held_by
            message, sent = request, {**options, "accept": self._limit}
            if step.send is Send.GREETING:
                message, sent = Message(None), {"ask": "ready", "accept": self._limit}
            elif step.send is Send.TICKET:
                message, sent["ticket"] = Message(None), trip.ticket
            try:
                if "ask" in sent and not self.route.has_tensor_handler:
                    await self._grpc.before_probe(call)
            except InvalidInput as error:
                if self.route.failed(trip, step, error, time.monotonic()):
                    return None
                continue
            try:
                segments = self._segments_for(step, message) if step.room else None
            except OSError as error:
                why = f"no segment could be made: {error.strerror or error}"
                self.route.cannot_share(why, time.monotonic())
                continue
            try:
                if segments:
                    reply = await self._shared(call, message, sent, *segments)
                elif step.way is Way.CHUNKS:
                    reply = await self._in_chunks(call, message, sent)
                else:
                    reply = await self._whole(call, message, sent)
            except RetryNow:
                if trip.ticket is None:
                    raise  # otherwise the model has run, and only the fetch is repeated
            except Error as error:
                if self.route.failed(trip, step, error, time.monotonic()):
                    return None
            else:
                if self.route.replied(trip, step, reply, time.monotonic()):
                    if call.timing is not None:
                        is_shared = reply.kind == notices.SHARED or step.way is Way.SHARED_BOTH
                        call.timing.update(shared_memory=is_shared)
                    return reply.value

    async def _whole(self, call: Call, message: Message, options: dict[str, Any]) -> Reply:
        message.set_call(options)
        return read_any(call, await self._grpc.send(call, message), self._limit, self._arrays)

    async def _in_chunks(self, call: Call, message: Message, options: dict[str, Any]) -> Reply:
        message.set_call({**options, "stream": True})
        assembler, reply = Assembler(self._limit, self._arrays), None
        chunks = self._grpc.stream(call, message)
        try:
            async for chunk in chunks:
                if reply:
                    raise DecodeError(f"the stream goes on past its reply of {reply.size:,} bytes")
                reply = assembler.feed(chunk)
        finally:
            await chunks.aclose()
        if reply is None:
            raise Retryable(assembler.broken_off())
        return reply

    def _segments_for(self, step: Step, message: Message) -> tuple[Segment, Segment | None]:
        """A segment for the reply and, for SHARED_BOTH, another with the request written to it."""
        inbox = self._pool.take(step.room)
        if step.way is not Way.SHARED_BOTH:
            return inbox, None
        message.set_call(None)
        outbox = self._pool.take(message.size)
        message.write_into(data_of(outbox.mapping).data)
        return inbox, outbox

    async def _shared(
        self,
        call: Call,
        message: Message,
        options: dict[str, Any],
        inbox: Segment,
        outbox: Segment | None,
    ) -> Reply:
        options["reply_to"] = inbox.reference
        if outbox:
            options |= {"request_in": outbox.reference, "request_size": message.size}
            message = Message(None)
        try:
            reply = await self._whole(call, message, options)
        except BaseException:
            # Reuse neither: the worker may still write the reply, or its model keep the request.
            for segment in filter(None, (inbox, outbox)):
                segment.close()
            raise
        is_shared = reply.kind == notices.SHARED
        if outbox and is_shared and not reply.notice.get("request_kept"):
            self._pool.give_back(outbox)
        elif outbox:
            outbox.close()
        if not is_shared:
            self._pool.give_back(inbox)
            return reply
        shared = read_lent(call, self._pool, inbox, reply.size, self._limit, self._arrays)
        return reply._replace(value=shared.value)
