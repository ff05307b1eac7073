"""One try of a call by gRPC: carries out the steps that the model's route chooses."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from tensorferry.client.call import Call
from tensorferry.client.grpc.route import Route, Send, Step, Trip, Way
from tensorferry.client.grpc.rpcs import Rpcs
from tensorferry.client.memory import Memory, abandon, no_segment
from tensorferry.client.retries import Retryable, RetryNow
from tensorferry.errors import DecodeError, Error, InvalidInput, quoted
from tensorferry.protocol import notices
from tensorferry.protocol.replies import Assembler, Reply
from tensorferry.protocol.segments import Segment, data_of
from tensorferry.wire.encoder import Message

_MAX_ROUTES = 1024


class _NoSegment(Exception):
    """Nothing was sent, so the step can be taken another way."""


class GrpcTransport:
    """A `Transport`."""

    def __init__(self, rpcs: Rpcs, memory: Memory) -> None:
        self._rpcs = rpcs
        self._memory = memory
        self._routes: dict[tuple[str, str], Route] = {}

    def route(self, call: Call) -> Route:
        if route := self._routes.get(key := (call.model, call.version)):
            return route
        if len(self._routes) >= _MAX_ROUTES:
            self._routes = {}  # one call rebuilds what a route knew
        return self._routes.setdefault(key, Route(self._memory.shared))

    async def send(self, call: Call, request: Message) -> Any:
        if call.options.get("ask") == "ready":
            return await self._travel(call, Trip(), request)
        trip = Trip(request.data_size, call.options.get("outputs", ()))
        return await self._travel(call, trip, request)

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> memoryview:
        return await self._rpcs.send_fields(call, fields)

    async def stream(self, call: Call, request: Message) -> AsyncGenerator[Any, None]:
        route = self.route(call)
        now = time.monotonic()
        if not route.may_stream(now):
            await self._travel(call, Trip(), request)
        if not route.may_stream(now):
            raise InvalidInput(
                f"only a TensorHandler can stream, and the handler of {quoted(call.model)} "
                "is not one; use predict"
            )
        limit = self._memory.limit
        request.set_call({**call.options, "accept": limit, "stream": True, "values": True})
        assembler = Assembler(limit, self._memory.arrays)
        has_ended = False
        chunks = self._rpcs.stream(call, request, call.version, paced=True)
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

    async def _travel(self, call: Call, trip: Trip, request: Message) -> Any:
        route = self.route(call)
        while True:
            step = route.next_step(trip, time.monotonic())
            try:
                reply = await self._take_step(call, route, trip, step, request)
            except _NoSegment as why:
                route.cannot_share(str(why), time.monotonic())
            except RetryNow:
                if step.send is not Send.TICKET:
                    raise  # otherwise the model has run, and only the fetch is repeated
            except Error as error:
                if route.failed(trip, step, error, time.monotonic()):
                    return None
            else:
                if route.replied(trip, step, reply, time.monotonic()):
                    if call.timing is not None:
                        is_shared = reply.kind == notices.SHARED or step.way is Way.SHARED_BOTH
                        call.timing.update(shared_memory=is_shared)
                    return reply.value

    async def _take_step(
        self, call: Call, route: Route, trip: Trip, step: Step, request: Message
    ) -> Reply:
        message = request if step.send is Send.REQUEST else Message(None)
        asked = {"ask": "ready"} if step.send is Send.GREETING else call.options
        options = {**asked, "accept": self._memory.limit}
        if step.send is Send.TICKET:
            options["ticket"] = trip.ticket
        if "ask" in options and not route.has_tensor_handler:
            await self._rpcs.before_probe(call)
        version = trip.held_by or call.version
        if step.way is Way.WHOLE:
            return await self._whole(call, message, options, version)
        if step.way is Way.CHUNKS:
            return await self._in_chunks(call, message, options, version)
        return await self._shared(call, message, options, version, step)

    async def _whole(
        self, call: Call, message: Message, options: dict[str, Any], version: str
    ) -> Reply:
        message.set_call(options)
        return self._memory.read(call, await self._rpcs.send(call, message, version))

    async def _in_chunks(
        self, call: Call, message: Message, options: dict[str, Any], version: str
    ) -> Reply:
        message.set_call({**options, "stream": True})
        assembler = Assembler(self._memory.limit, self._memory.arrays)
        reply = None
        chunks = self._rpcs.stream(call, message, version)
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

    async def _shared(
        self, call: Call, message: Message, options: dict[str, Any], version: str, step: Step
    ) -> Reply:
        """With a segment for the reply and, for SHARED_BOTH, another for the request."""
        inbox = self._segment(step.room)
        outbox = None
        options["reply_to"] = inbox.reference
        try:
            if step.way is Way.SHARED_BOTH:
                message.set_call(None)
                outbox = self._segment(message.size)
                message.write_into(data_of(outbox.mapping).data)
                options |= {"request_in": outbox.reference, "request_size": message.size}
                message = Message(None)
            reply = await self._whole(call, message, options, version)
        except BaseException:
            abandon(inbox, outbox)
            raise
        is_shared = reply.kind == notices.SHARED
        if outbox and is_shared and not reply.notice.get("request_kept"):
            self._memory.pool.give_back(outbox)
        elif outbox:
            outbox.close()
        if not is_shared:
            self._memory.pool.give_back(inbox)
            return reply
        return reply._replace(value=self._memory.read_segment(call, inbox, reply.size).value)

    def _segment(self, size: int) -> Segment:
        try:
            return self._memory.pool.take(size)
        except OSError as error:
            raise _NoSegment(no_segment(error)) from None
