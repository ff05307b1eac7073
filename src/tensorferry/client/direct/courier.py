"""One try of a call to a native server, over connections that are kept between calls.

Threads share a courier without a lock: each change is one atomic operation.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import math
import socket
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

import grpc

from tensorferry.client.call import Call
from tensorferry.client.direct.connection import Connection
from tensorferry.client.direct.dialer import Dialer, NotOffered
from tensorferry.client.grpc import envelope, statuses
from tensorferry.client.reading import read_any, read_lent
from tensorferry.client.retries import Retryable, RetryNow
from tensorferry.client.route import FROM_OTHER_HANDLERS, expected_size
from tensorferry.errors import (
    DecodeError,
    InvalidInput,
    ModelNotFound,
    Timeout,
    TooLarge,
    Unavailable,
    quoted,
)
from tensorferry.protocol import calls, frames, notices
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.replies import check_reply_size, read_reply
from tensorferry.protocol.segments import SHARE_FROM_BYTES, Reference, Segment, data_of
from tensorferry.wire.buffers import Buffers
from tensorferry.wire.encoder import Message
from tensorferry.wire.tensors import Arrays

Frame = tuple[frames.Head, memoryview]

_MAX_IDLE_S = 60.0  # a firewall may have dropped an older connection
_TRY_AGAIN_S = 5.0
_TRY_GRPC_SERVER_AGAIN_S = 600.0
_MAX_SIZES = 1024
_SLACK_BYTES = 2**16  # so that an error or a notice fits, however small max_reply_bytes is


class DirectCourier:
    is_offered = False

    def __init__(
        self,
        dialer: Dialer,
        pool: Pool,
        buffers: Buffers,
        shared_memory: bool | None,
        limit: int,
        arrays: Arrays,
    ) -> None:
        self._dialer = dialer
        self._pool = pool
        self._allocate = _allocator(buffers, limit)
        self._shared_memory = shared_memory
        self._limit = limit
        self._arrays = arrays
        self._idle: collections.deque[Connection] = collections.deque()
        self._busy: set[Connection] = set()
        self._reply_sizes: dict[object, int] = {}
        self._refusal: NotOffered | None = None
        self._try_at = 0.0
        self._is_closed = False

    async def try_out(self, call: Call) -> NotOffered | None:
        """Why the replica does not offer the direct protocol, if it does not."""
        if time.monotonic() < self._try_at:
            return self._refusal
        try:
            self._keep(await self._dial(call))
        except NotOffered as refusal:
            return refusal
        return None

    def forget(self) -> None:
        """For when the server may have changed."""
        self._try_at = 0.0

    async def call(self, call: Call, request: Message, options: dict[str, Any]) -> Any:
        request.set_call({**options, "accept": self._limit})
        key = call.model, call.version, request.data_size.bit_length(), *options.get("outputs", ())
        expected = self._reply_sizes.get(key, 0)
        connection = self._take_idle() or await self._connect(call)
        inbox = outbox = None
        if expected >= SHARE_FROM_BYTES or request.data_size >= SHARE_FROM_BYTES:
            inbox, outbox = self._segments(connection, request, expected)
        try:
            if outbox:
                meta = _meta(call, calls.MESSAGE, inbox, outbox, request.size)
                head, body = await self._exchange(call, connection, meta, [])
            else:
                call.before_waiting()
                meta = _meta(call, calls.MESSAGE, inbox)
                head, body = await self._exchange(call, connection, meta, request.pieces())
            said = _fields_in(head.meta) if head.meta else {}
        except BaseException:
            # Reuse neither: the worker may still write the reply, or its model keep the request.
            for segment in filter(None, (inbox, outbox)):
                segment.close()
            raise
        if outbox and said.get("request_kept"):
            outbox.close()
        elif outbox:
            self._pool.give_back(outbox)
        is_shared = head.kind == frames.SHARED
        if call.timing is not None:
            body = call.without_timing(body)
            call.timing.update(direct=True, shared_memory=is_shared or bool(outbox))
        if is_shared:
            if not inbox or type(size := said.get("size")) is not int or size < 0:
                raise DecodeError("the server names shared memory that it was not offered")
            reply = read_lent(call, self._pool, inbox, size, self._limit, self._arrays)
        else:
            if inbox:
                self._pool.give_back(inbox)
            reply = read_any(call, body, self._limit, self._arrays, borrow=True)
        if reply.kind == notices.LATE:
            raise call.timed_out()
        if reply.kind is not None:
            raise DecodeError(f"the server sent an unknown notice: {quoted(reply.notice)}")
        if reply.size != expected:
            if len(self._reply_sizes) >= _MAX_SIZES:
                self._reply_sizes = {}
            self._reply_sizes[key] = expected_size(expected, reply.size)
        return reply.value

    async def greet(self, call: Call) -> None:
        with contextlib.suppress(*FROM_OTHER_HANDLERS):
            await self.call(call, Message(None), {"ask": "ready"})

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> Any:
        reply = await self._send_fields(call, fields)
        return read_any(call, reply, self._limit, self._arrays, borrow=True).value

    async def send_raw(self, call: Call, fields: Mapping[str, bytes]) -> bytes:
        reply = await self._send_fields(call, fields)
        check_reply_size(len(reply), self._limit)
        return reply.tobytes()

    async def values(
        self, call: Call, request: Message, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        """Each value that the handler yields. The call's timeout starts anew with each."""
        call.before_waiting()
        request.set_call({**options, "accept": self._limit, "stream": True, "values": True})
        meta, which, has_ended = _meta(call, calls.STREAM), "first", False
        connection = self._take_idle() or await self._connect(call)
        try:
            frame = await self._begin(call, connection, meta, request.pieces(), math.inf)
            while True:
                if has_ended := frame[0].kind != frames.VALUE:
                    self._end(call, connection, frame)
                reply = read_reply(frame[1], self._limit, self._arrays, borrow=True)
                if reply.kind == notices.END:
                    return
                if reply.has_value:
                    yield reply.value
                if has_ended:
                    raise Retryable("the stream broke off before its end")
                call.restart_clock()
                which = "next"
                frame = await self._receive(call, connection)
        except Timeout as error:
            if error.request_id:
                raise
            raise Timeout(
                f"model {quoted(call.model)} sent no {which} value within {call.timeout:g} s; "
                "raise timeout="
            ) from None
        finally:
            if not has_ended:
                self._discard(connection)

    def close(self) -> None:
        self._is_closed = True
        self._idle.clear()
        for connection in self._busy.copy() | self._dialer.dialing.copy():
            connection.interrupt()

    async def _send_fields(self, call: Call, fields: Mapping[str, bytes]) -> memoryview:
        request = memoryview(envelope.request_of_fields("", "", fields))
        connection = self._take_idle() or await self._connect(call)
        _, reply = await self._exchange(call, connection, _meta(call, calls.PROTOBUF), [request])
        if call.timing is not None:
            call.timing["direct"] = True
        return reply

    def _segments(
        self, connection: Connection, request: Message, expected: int
    ) -> tuple[Segment | None, Segment | None]:
        """One for a large reply, and one with a large request written to it."""
        if connection.no_sharing is not None or request.size > connection.max_request:
            return None, None
        try:
            inbox = self._pool.take(expected) if expected >= SHARE_FROM_BYTES else None
            outbox = self._pool.take(request.size) if request.size >= SHARE_FROM_BYTES else None
        except OSError as error:
            if self._shared_memory:
                raise _cannot_share(f"no segment could be made: {error.strerror}") from None
            return None, None
        if outbox:
            request.write_into(data_of(outbox.mapping).data)
        return inbox, outbox

    async def _exchange(
        self, call: Call, connection: Connection, meta: bytes, body: Sequence[memoryview]
    ) -> Frame:
        try:
            frame = await self._begin(call, connection, meta, body, call.deadline)
        except BaseException:
            self._discard(connection)
            raise
        if frame[0].kind == frames.VALUE:
            self._discard(connection)
            raise InvalidInput(
                f"the handler of model {quoted(call.model)} streams its reply, which only HTTP and "
                "the RPC StreamPredictions can take from a handler that is not a TensorHandler"
            )
        self._end(call, connection, frame)
        return frame

    async def _begin(
        self,
        call: Call,
        connection: Connection,
        meta: bytes,
        body: Sequence[memoryview],
        deadline: float,
    ) -> Frame:
        """Send a call, and return its first frame."""
        self._busy.add(connection)
        if (size := sum(map(len, body))) > connection.max_request:
            raise TooLarge(
                f"the request takes {size:,} bytes, over the max_request_size of the native server "
                f"at {self._dialer.address}, which is {connection.max_request:,}; raise that"
            )
        if call.left() <= 0:
            raise call.timed_out()
        head = memoryview(frames.head(frames.CALL, size, meta, deadline - time.monotonic()))
        frame = await self._receive(call, connection, [head, *body])
        if frame[0].kind == frames.CLOSING:
            raise self._not_started()
        return frame

    async def _receive(
        self, call: Call, connection: Connection, unsent: Sequence[memoryview] = ()
    ) -> Frame:
        connection.deadline = call.deadline
        call.on_cancel = connection.interrupt
        try:
            if self._is_closed or call.is_cancelled:
                raise ConnectionAbortedError
            if unsent:
                await connection.send(unsent)
                unsent = ()
            return await connection.receive()  # type: ignore[return-value]
        except OSError as error:
            if self._is_closed:
                raise Unavailable("the client has been closed") from None
            call.raise_if_cancelled()
            self._idle.clear()  # the network may have dropped them all
            if isinstance(error, socket.timeout) and error.errno is None:
                raise call.timed_out() from None
            if unsent:  # a server starts a call only once it has the whole frame
                raise self._not_started() from None
            raise Retryable(
                f"the connection to the native server at {self._dialer.address} was lost during "
                f"the call: {error.strerror}"
            ) from None
        finally:
            call.on_cancel = None

    def _end(self, call: Call, connection: Connection, frame: Frame) -> None:
        """Keep the connection for another call. Raises the error in a failure's frame."""
        head, body = frame
        self._busy.discard(connection)
        if call.is_cancelled:  # another thread may still shut the connection down
            connection.close()
        else:
            self._keep(connection)
        if head.kind == frames.FAILURE:
            said = _fields_in(body.tobytes())
            code = grpc.StatusCode.__members__.get(str(said.get("code")), grpc.StatusCode.UNKNOWN)
            status = statuses.Status(code, str(said.get("message")), "native")
            raise statuses.explain(status, call, self._dialer.address, 0, "")
        if head.kind == frames.CLOSING:
            raise Retryable(f"the native server at {self._dialer.address} ended the connection")

    def _not_started(self) -> RetryNow:
        address = self._dialer.address
        return RetryNow(Unavailable(f"the native server at {address} keeps ending its connections"))

    def _discard(self, connection: Connection) -> None:
        """Closing a connection cancels its call."""
        self._busy.discard(connection)
        connection.close()

    def _keep(self, connection: Connection) -> None:
        now = connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if self._is_closed:
            self._idle.clear()
        with contextlib.suppress(IndexError):  # left over from a time with more calls at once
            if now - self._idle[0].idle_since > _MAX_IDLE_S:
                self._idle.popleft().close()

    def _take_idle(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - connection.idle_since < _MAX_IDLE_S and connection.is_quiet():
                return connection
            connection.close()

    async def _connect(self, call: Call) -> Connection:
        try:
            return await self._dial(call)
        except NotOffered as refusal:  # another kind of server is there now, or none
            raise RetryNow(Unavailable(str(refusal))) from None

    async def _dial(self, call: Call) -> Connection:
        call.before_waiting()
        segment, why = None, "it is turned off"
        if self._shared_memory is not False:
            try:
                segment = self._pool.take(1)
            except OSError as error:
                why = f"no segment could be made: {error.strerror}"
        try:
            named = ",".join(map(str, segment.reference)) if segment else ""
            connection = await self._dialer.upgrade(call, self._allocate, named)
        except NotOffered as refusal:
            wait = _TRY_GRPC_SERVER_AGAIN_S if refusal.is_certain else _TRY_AGAIN_S
            self._refusal = NotOffered(str(refusal), is_certain=refusal.is_certain)
            self._try_at = time.monotonic() + wait
            self.is_offered = False
            raise
        finally:
            if segment:
                segment.close()
        self.is_offered = True
        if segment is None:
            connection.no_sharing = why
        if self._shared_memory and connection.no_sharing is not None:
            raise _cannot_share(connection.no_sharing)
        return connection


def _meta(
    call: Call,
    encoding: str,
    inbox: Segment | None = None,
    outbox: Segment | None = None,
    size: int = 0,
) -> bytes:
    memory = inbox and inbox.reference, outbox and outbox.reference, size
    return _written_meta(call.model, call.version, encoding, call.has_replicas, *memory)


@functools.lru_cache(maxsize=1024)
def _written_meta(
    model: str,
    version: str,
    encoding: str,
    if_ready: bool,
    reply_to: Reference | None,
    request_in: Reference | None,
    request_size: int,
) -> bytes:
    fields = {name: value for name, value in locals().items() if value}
    meta = json.dumps(fields, separators=(",", ":")).encode()
    if len(meta) > frames.MAX_META_BYTES:
        raise ModelNotFound(f"no model has so long a name and version as {quoted(model)}")
    return meta


def _fields_in(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise DecodeError("the server sent a frame with malformed JSON")


def _cannot_share(why: str) -> Unavailable:
    return Unavailable(f"shared_memory=True, but {why}")


def _allocator(buffers: Buffers, limit: int) -> frames.Allocate:
    def allocate(head: frames.Head) -> memoryview:
        if not frames.REPLY <= head.kind <= frames.CLOSING:
            raise DecodeError(f"the server sent a frame of the unknown kind {head.kind}")
        if head.size > limit + _SLACK_BYTES:
            check_reply_size(head.size, limit)
        return buffers.take(head.size)

    return allocate
