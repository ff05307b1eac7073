"""One try of a call to a native server, over connections that are kept between calls.

Threads share a transport without a lock: each change is one atomic operation.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import math
import socket
import time
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

import grpc

from tensorferry.cgroups import usable_cpus
from tensorferry.client import statuses
from tensorferry.client.call import Call
from tensorferry.client.direct.connection import MAX_IDLE_S, Connection, Frame
from tensorferry.client.direct.dialer import Dialer
from tensorferry.client.grpc import envelope
from tensorferry.client.memory import Memory, abandon, cannot_share, expected_size, no_segment
from tensorferry.client.retries import Retryable, RetryNow
from tensorferry.errors import (
    DecodeError,
    Error,
    InvalidInput,
    ModelNotFound,
    Timeout,
    TooLarge,
    Unavailable,
    quoted,
)
from tensorferry.protocol import calls, frames, ids, notices
from tensorferry.protocol.replies import Reply, check_reply_size, read_reply
from tensorferry.protocol.segments import SHARE_FROM_BYTES, Reference, Segment
from tensorferry.wire.buffers import Buffers
from tensorferry.wire.encoder import Message

_HUGE_BYTES = 2**24
_MAX_HABITS = 1024
_MAX_LABEL_BYTES = 2 * ids.MAX_CHARS + len(ids.TRACE_HEADERS) * (1 + ids.MAX_TRACE_CHARS)
_REPLIES = frames.REPLY, frames.SHARED
_SLACK_BYTES = 2**16  # so that an error or a notice fits, however small max_reply_bytes is


class _Habit:
    """What the calls to one model, with requests of about one size, have in common."""

    def __init__(self, call: Call) -> None:
        self.meta = _meta(call, calls.MESSAGE)
        self.reply_size = 0


class DirectTransport:
    """A `Transport`. With another kind of server, it raises `NotOffered` and sends no call."""

    def __init__(self, dialer: Dialer, memory: Memory) -> None:
        self._dialer = dialer
        self._memory = memory
        self._limit = memory.limit
        self._allocate = _allocator(memory.buffers, memory.limit)
        self._idle: collections.deque[Connection] = collections.deque()
        self._busy: set[Connection] = set()
        self._habits: dict[object, _Habit] = {}
        self._twins: weakref.WeakSet[DirectTransport] = weakref.WeakSet()
        self._has_spare_core = usable_cpus() > 1
        self._is_closed = False

    async def send(self, call: Call, request: Message) -> Any:
        size = request.data_size
        outputs = ()
        if call.options or self._limit < notices.USUAL_LIMIT_BYTES:
            request.set_call({**call.options, "accept": self._limit})
            outputs = tuple(call.options.get("outputs", ()))
        elif call.tried_at:  # an earlier try may have gone by gRPC, with options of its own
            request.set_call(None)
        key = (
            call.model,
            call.version,
            call.has_replicas,
            call.in_session,
            size.bit_length(),
            outputs,
        )
        habit = self._habits.get(key) or self._new_habit(key, call)
        connection = self._take_idle(call) or await self._connect(call)
        expected = habit.reply_size
        is_large = expected >= SHARE_FROM_BYTES or size >= SHARE_FROM_BYTES
        if is_large and connection.no_sharing is None:
            reply = await self._call_sharing(call, connection, request, expected)
        else:
            _, _, body = await self._exchange(call, connection, habit.meta, request.pieces())
            if call.timing is not None:
                body = call.without_timing(body)
            reply = self._memory.read(call, body, borrow=True)
        reply_size, value, kind, notice = reply
        if kind is not None:
            unknown = DecodeError(f"the server sent an unknown notice: {quoted(notice)}")
            raise call.timed_out() if kind == notices.LATE else unknown
        if reply_size != expected:
            habit.reply_size = expected_size(expected, reply_size)
            if reply_size > max(expected, _HUGE_BYTES) and connection.no_sharing is None:
                self._memory.buffers.clear()  # the next such reply comes in a segment
        return value

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> memoryview:
        meta = _meta(call, calls.PROTOBUF)
        connection = self._take_idle(call) or await self._connect(call)
        request = memoryview(envelope.request_of_fields("", "", fields))
        _, _, reply = await self._exchange(call, connection, meta, [request])
        return reply

    async def holds_sessions(self, call: Call) -> bool:
        """On Ray the client carries the state, as the node that it calls may go at any time."""
        if not self._dialer.engine:
            self._keep(await self._connect(call))
        return self._dialer.engine != "ray"

    async def send_turn(self, call: Call) -> str:
        """Start or end a session, as the call's label says. Returns the id of a new one."""
        connection = self._take_idle(call) or await self._connect(call)
        _, _, reply = await self._exchange(call, connection, _meta(call, calls.MESSAGE), ())
        return str(reply, "latin-1")

    async def stream(self, call: Call, request: Message) -> AsyncGenerator[Any, None]:
        request.set_call({**call.options, "accept": self._limit, "stream": True, "values": True})
        meta = _meta(call, calls.STREAM)
        pieces = request.pieces()
        which = "first"
        connection = self._take_idle(call) or await self._connect(call)
        is_open = False  # the stream goes on, and nothing else will close its connection
        try:
            while True:
                is_open = False
                kind, _, body = await self._exchange(call, connection, meta, pieces, is_stream=True)
                is_open = kind == frames.VALUE
                reply = read_reply(body, self._limit, self._memory.arrays, borrow=True)
                if reply.kind == notices.END:
                    return
                if reply.has_value:
                    yield reply.value
                if not is_open:
                    raise Retryable("the stream broke off before its end")
                call.restart_clock()
                meta = b""
                which = "next"
        except Timeout as error:
            if error.request_id:
                raise
            raise call.stream_timed_out(which) from None
        finally:
            if is_open:
                self._discard(connection)

    def twin(self) -> DirectTransport:
        """A transport to the same address with connections of its own, which closes with this."""
        twin = DirectTransport(self._dialer, self._memory)
        self._twins.add(twin)
        twin._is_closed = self._is_closed
        return twin

    def close(self) -> None:
        self._is_closed = True
        for twin in list(self._twins):
            twin.close()
        self._close_idle()
        for connection in self._busy.copy() | self._dialer.dialing.copy():
            connection.interrupt()

    def _new_habit(self, key: object, call: Call) -> _Habit:
        if len(self._habits) >= _MAX_HABITS:
            self._habits = {}
        return self._habits.setdefault(key, _Habit(call))

    async def _call_sharing(
        self, call: Call, connection: Connection, request: Message, expected: int
    ) -> Reply:
        """With a segment for a large reply, and another for a large request."""
        pool = self._memory.pool
        size = request.size
        inbox = None
        try:
            inbox = pool.take(expected) if expected >= SHARE_FROM_BYTES else None
            outbox = pool.take(size) if SHARE_FROM_BYTES <= size <= connection.max_request else None
        except OSError as error:
            abandon(inbox)
            if self._memory.shared:
                self._keep(connection)
                raise cannot_share(no_segment(error)) from None
            inbox = outbox = None
        try:
            if outbox:
                request.write_into(outbox.data)
            meta = _meta(call, calls.MESSAGE, inbox, outbox, size if outbox else 0)
            pieces = () if outbox else request.pieces()
            kind, meta, body = await self._exchange(call, connection, meta, pieces)
            shared_size, is_request_kept = _memory_in(meta)
        except BaseException:
            abandon(inbox, outbox)
            raise
        if outbox and is_request_kept:
            outbox.close()
        elif outbox:
            pool.give_back(outbox)
        if call.timing is not None:
            body = call.without_timing(body)
            call.timing.update(shared_memory=kind == frames.SHARED or bool(outbox))
        if inbox and kind == frames.SHARED:
            return self._memory.read_segment(call, inbox, shared_size)
        if inbox:
            pool.give_back(inbox)
        return self._memory.read(call, body, borrow=True)

    async def _exchange(
        self,
        call: Call,
        connection: Connection,
        meta: bytes,
        body: Sequence[memoryview],
        *,
        is_stream: bool = False,
    ) -> Frame:
        """Send a call, and return its first frame. With no `meta`, return a stream's next one.

        Afterwards the connection is closed or idle, unless the frame is a stream's value.
        """
        self._busy.add(connection)
        connection.deadline = call.deadline
        # Other calls' threads would have to share the interpreter with it.
        connection.may_stay_awake = self._has_spare_core and len(self._busy) == 1
        call.on_cancel = connection.interrupt
        if call.timing is not None:
            call.timing["direct"] = True
        try:
            if self._is_closed or call.is_cancelled:
                raise ConnectionAbortedError
            head = b""
            if meta:
                size = sum(map(len, body))
                left = call.deadline - time.monotonic()
                if size > connection.max_request or left <= 0:
                    raise self._too_large(size, connection) if left > 0 else call.timed_out()
                meta += call.label.encode()
                head = frames.head(frames.CALL, size, meta, math.inf if is_stream else left)
            frame = await connection.exchange(head, body)
        except BaseException as error:
            self._discard(connection)
            if isinstance(error, OSError) and not isinstance(error, Error):
                raise self._explain(call, connection, error) from None
            raise
        finally:
            call.on_cancel = None
        kind = frame[0]
        if kind in _REPLIES or kind == frames.FAILURE:
            self._busy.discard(connection)
            if not call.is_cancelled:  # another thread may still shut the connection down
                self._keep(connection)
            if kind == frames.FAILURE:
                status = _status_in(frame[2], self._dialer.engine)
                raise statuses.explain(status, call, self._dialer.address, 0, "")
        elif kind != frames.VALUE or not is_stream:
            self._discard(connection)
            raise self._unexpected(call, kind)
        return frame

    def _explain(self, call: Call, connection: Connection, error: OSError) -> Exception:
        if self._is_closed:
            return Unavailable("the client has been closed")
        call.raise_if_cancelled()
        self._close_idle()  # the network may have dropped them all
        if isinstance(error, socket.timeout) and error.errno is None:
            return call.timed_out()
        if not connection.is_sent:  # a server starts a call only once it has the whole frame
            return self._unexpected(call, frames.CLOSING)
        return Retryable(
            f"the connection to {self._dialer.server} was lost during the call: {error.strerror}"
        )

    def _unexpected(self, call: Call, kind: int) -> Exception:
        server = self._dialer.server
        if kind == frames.CLOSING:
            self._close_idle()  # they may have an old key too
            call.was_turned_away = True
            return RetryNow(Unavailable(f"{server} keeps ending its connections"))
        if kind == frames.VALUE:
            return InvalidInput(
                f"the handler of model {quoted(call.model)} streams its reply, which only HTTP and "
                "the RPC StreamPredictions can take from a handler that is not a TensorHandler"
            )
        return DecodeError(f"{server} sent a frame of the unknown kind {kind}")

    def _too_large(self, size: int, connection: Connection) -> TooLarge:
        return TooLarge(
            f"the request takes {size:,} bytes, over the max_request_size of "
            f"{self._dialer.server}, which is {connection.max_request:,}; raise that"
        )

    def _discard(self, connection: Connection) -> None:
        """Closing a connection cancels its call."""
        self._busy.discard(connection)
        connection.close()

    def _keep(self, connection: Connection) -> None:
        idle = self._idle
        now = connection.idle_since = time.monotonic()
        idle.append(connection)
        if self._is_closed:
            self._close_idle()
        elif len(idle) > 1:
            with contextlib.suppress(IndexError):  # left over from a time with more calls at once
                if now - idle[0].idle_since > MAX_IDLE_S:
                    idle.popleft().close()

    def _close_idle(self) -> None:
        """Dropping them is not enough, as an error's traceback may still refer to one."""
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take_idle(self, call: Call) -> Connection | None:
        if call.was_turned_away:
            call.was_turned_away = False
            return None
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if connection.is_reusable():
                return connection
            connection.close()

    async def _connect(self, call: Call) -> Connection:
        if self._is_closed:
            raise Unavailable("the client has been closed")
        segment = None  # for the server to try whether it can share memory
        why = "it is turned off"
        if self._memory.shared is not False:
            try:
                segment = self._memory.pool.take(1)
            except OSError as error:
                why = no_segment(error)
        try:
            named = ",".join(map(str, segment.reference)) if segment else ""
            connection = await self._dialer.upgrade(call, self._allocate, named)
        finally:
            abandon(segment)
        if segment is None:
            connection.no_sharing = why
        if self._memory.shared and connection.no_sharing is not None:
            connection.close()
            raise cannot_share(connection.no_sharing)
        return connection


def _meta(
    call: Call,
    encoding: str,
    inbox: Segment | None = None,
    outbox: Segment | None = None,
    size: int = 0,
) -> bytes:
    memory = inbox and inbox.reference, outbox and outbox.reference, size
    return _written_meta(
        call.model, call.version, encoding, call.has_replicas, call.in_session, *memory
    )


@functools.lru_cache(maxsize=1024)
def _written_meta(
    model: str,
    version: str,
    encoding: str,
    if_ready: bool,
    session: bool,
    reply_to: Reference | None,
    request_in: Reference | None,
    request_size: int,
) -> bytes:
    fields = {name: value for name, value in locals().items() if value}
    meta = (json.dumps(fields, separators=(",", ":")) + frames.SEPARATOR).encode()
    if len(meta) > frames.MAX_META_BYTES - _MAX_LABEL_BYTES:
        raise ModelNotFound(f"no model has so long a name and version as {quoted(model)}")
    return meta


@functools.lru_cache(maxsize=1024)
def _memory_in(meta: bytes) -> tuple[int, bool]:
    """The size of a reply in shared memory, and whether the model has kept the request."""
    fields = _fields_in(meta) if meta else {}
    if type(size := fields.get("size", 0)) is not int or size < 0:
        raise DecodeError(f"expected a reply's size, got {quoted(size)}")
    return size, bool(fields.get("request_kept"))


def _status_in(body: memoryview, engine: str) -> statuses.Status:
    fields = _fields_in(body.tobytes())
    code = grpc.StatusCode.__members__.get(str(fields.get("code")), grpc.StatusCode.UNKNOWN)
    return statuses.Status(code, str(fields.get("message")), engine)


def _fields_in(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise DecodeError("the server sent a frame with malformed JSON")


def _allocator(buffers: Buffers, limit: int) -> frames.Allocate:
    def allocate(head: frames.Head) -> memoryview:
        if head.size > limit + _SLACK_BYTES:
            check_reply_size(head.size, limit)
        return buffers.take(head.size)

    return allocate
