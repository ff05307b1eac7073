"""Carries out the steps that a route chooses: the I/O of one try, for one model on one replica."""

from __future__ import annotations

import secrets
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from tensorferry.client.call import Call
from tensorferry.client.direct import renewals
from tensorferry.client.direct.renewals import Renewals
from tensorferry.client.direct.transport import DirectTransport
from tensorferry.client.grpc.transport import GrpcTransport
from tensorferry.client.pool import Pool
from tensorferry.client.retries import LostDevice, Retryable, RetryNow
from tensorferry.client.route import Route, Send, Step, Trip, Way
from tensorferry.errors import DecodeError, Error, InvalidInput, quoted
from tensorferry.interop.replies import read_any_reply
from tensorferry.protocol import leases, notices
from tensorferry.protocol.failures import DeviceFailed, opens_as_json
from tensorferry.protocol.replies import Assembler, Reply, check_reply_size, read_reply, value_in
from tensorferry.protocol.segments import Segment, data_of
from tensorferry.wire.encoder import Message
from tensorferry.wire.lookalikes import identify, looks_like_message, looks_like_tensor_proto
from tensorferry.wire.tensors import Arrays

_LEASE_TAG = secrets.token_hex(8)


class Courier:
    def __init__(
        self,
        route: Route,
        grpc: GrpcTransport,
        direct: DirectTransport,
        pool: Pool,
        renewals: Renewals,
        limit: int,
        arrays: Arrays = "torch",
    ) -> None:
        self.route = route
        self._grpc, self.direct = grpc, direct
        self._pool, self._renewals, self._limit = pool, renewals, limit
        self._arrays = arrays

    async def call(self, call: Call, request: Message, options: dict[str, Any]) -> Any:
        trip = Trip(request.data_size, options.get("outputs", ()))
        try:
            return await self._run_trip(call, trip, request, _with_alone(call, options))
        except DeviceFailed as failure:
            raise _retried_alone(call, failure) from None

    async def greet(self, call: Call) -> None:
        """Wait until the handler answers, and learn what it can do."""
        await self._run_trip(call, Trip(), Message(None), {})

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> Any:
        return self._read_any(call, await self._grpc.send_fields(call, fields)).value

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
        options = _with_alone(call, options)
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
        except DeviceFailed as failure:
            raise _retried_alone(call, failure) from None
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
            if step.asks_for_lease:
                sent["lease"] = _LEASE_TAG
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
                    reply = await self._shared(call, step, message, sent, *segments)
                elif step.way is Way.CHUNKS:
                    reply = await self._in_chunks(call, step, message, sent)
                else:
                    reply = await self._whole(call, step, message, sent)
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
                        call.timing.update(direct=bool(step.lease), shared_memory=is_shared)
                    return reply.value

    async def _whole(
        self, call: Call, step: Step, message: Message, options: dict[str, Any]
    ) -> Reply:
        message.set_call(options)
        asked_at = time.monotonic()
        if step.lease:
            if self.route.holder.needs_renewal(asked_at):
                self._renew(call)
            reply = await self.direct.send(call, message, step.lease, lambda: self._renew(call))
            return read_reply(reply, self._limit, self._arrays, borrow=True)
        reply = await self._grpc.send(call, message)
        if step.asks_for_lease:
            reply, offer = leases.split_offer(reply, _LEASE_TAG)
            if offer or not opens_as_json(reply):  # an error reply never carries an offer
                self._record_offer(call, offer, asked_at)
        return self._read_any(call, reply)

    def _read_any(self, call: Call, reply: memoryview) -> Reply:
        """For a reply that any kind of handler may have sent."""
        try:
            return read_any_reply(reply, self._limit, self._arrays)
        except DecodeError as error:
            if looks_like_message(reply):
                raise
            cause = str(error) if looks_like_tensor_proto(reply) else _described(reply)
            raise DecodeError(
                f"the reply of model {quoted(call.model)} is not a tensorferry message: {cause}. "
                "To get its bytes as they came, pass raw=True"
            ) from None

    async def _in_chunks(
        self, call: Call, step: Step, message: Message, options: dict[str, Any]
    ) -> Reply:
        message.set_call({**options, "stream": True})
        assembler = Assembler(self._limit, self._arrays)
        reply, offer, asked_at = None, None, time.monotonic()
        chunks = self._grpc.stream(call, message)
        try:
            async for response in chunks:
                if reply:
                    raise DecodeError(f"the stream goes on past its reply of {reply.size:,} bytes")
                chunk, offer = leases.split_offer(response, _LEASE_TAG)
                reply = assembler.feed(chunk)
        finally:
            await chunks.aclose()
        if reply is None:
            raise Retryable(assembler.broken_off())
        if step.asks_for_lease:
            self._record_offer(call, offer, asked_at)
        return reply

    def _record_offer(self, call: Call, offer: leases.Offer | None, asked_at: float) -> None:
        now = time.monotonic()
        self.route.holder.answered(offer, asked_at, now)
        if self.route.holder.needs_renewal(now):  # the call took over half of the lease's time
            self._renew(call)

    def _renew(self, like: Call) -> None:
        """Renew through TorchServe, which then checks the key and notices a worker that hangs."""
        call = Call(like.model, like.version, renewals.TIMEOUT_S)

        async def renew() -> None:
            question = Message(None, {"ask": "ready", "accept": self._limit, "lease": _LEASE_TAG})
            try:
                _, offer = leases.split_offer(await self._grpc.send(call, question), _LEASE_TAG)
            except (Error, RetryNow):
                return  # the lease expires, and the next call reports the problem
            self.route.holder.answered(offer, call.started, time.monotonic())

        self._renewals.start(call, renew)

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
        step: Step,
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
            reply = await self._whole(call, step, message, options)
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
        borrow = self._pool.may_lend() and reply.size >= 0.8 * inbox.capacity
        memory = self._pool.lend(inbox).data
        return reply._replace(value=value_in(memory[: reply.size], self._arrays, borrow=borrow))


def _described(reply: memoryview) -> str:
    if not reply:
        return "it is empty"
    if seems := identify(reply):
        return f"it seems to be {seems}"
    start = reply[:16].tobytes()
    return f"it is {start!r}" if reply == start else f"its {len(reply):,} bytes start {start!r}"


def _with_alone(call: Call, options: dict[str, Any]) -> dict[str, Any]:
    return {**options, "alone": True} if call.alone else options


def _retried_alone(call: Call, failure: DeviceFailed) -> LostDevice:
    call.alone = True
    return LostDevice(str(failure))
