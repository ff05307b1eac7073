"""Calls to one model's workers on one replica, over connections that are kept between calls."""

from __future__ import annotations

import collections
import itertools
import math
import socket
import time
from collections.abc import Callable

from tensorferry.client.call import Call
from tensorferry.client.direct.connection import Connection
from tensorferry.client.direct.dialer import Dialer
from tensorferry.client.grpc import forks
from tensorferry.client.retries import Declined, QueueFull, Unreachable, WorkerDied
from tensorferry.errors import DecodeError, Unavailable
from tensorferry.protocol import frames, notices
from tensorferry.protocol.leases import Lease, Worker
from tensorferry.protocol.replies import check_reply_size
from tensorferry.wire.buffers import Buffers
from tensorferry.wire.encoder import Message

_MAX_IDLE_S = 30.0  # well within the worker's own limit
_AVOID_S = 1.0  # how long to avoid a worker that timed out; later leases omit it if still busy
_MAX_UNANSWERED = 3
_SLACK_BYTES = 2**16  # so that an error or a notice fits, however small max_reply_bytes is
_LATE = notices.notice(notices.LATE)


class _Peer:
    """One worker. Threads share these without a lock: each change is one atomic operation."""

    def __init__(self) -> None:
        self.idle: collections.deque[Connection] = collections.deque()
        self.calls: set[Call] = set()
        self.avoid_until = 0.0
        self.unanswered = 0  # greetings in a row that got no answer
        self.counted_at = 0.0  # when it last answered, or an unanswered greeting was counted

    def answered(self, connection: Connection) -> None:
        self.unanswered = 0
        self.counted_at = connection.idle_since = time.monotonic()

    def take_idle(self, now: float) -> Connection | None:
        while True:
            try:
                connection = self.idle.pop()
            except IndexError:
                return None
            if now - connection.idle_since < _MAX_IDLE_S and connection.is_quiet():
                return connection
            connection.close()


class DirectTransport:
    def __init__(self, dialer: Dialer, buffers: Buffers, limit: int) -> None:
        self._dialer = dialer
        self._allocate = _allocator(buffers, limit)
        self._peers: dict[Worker, _Peer] = {}
        self._busy: set[Connection] = set()
        self._turns = itertools.count()
        self._is_closed = False

    async def send(
        self, call: Call, message: Message, lease: Lease, on_wait: Callable[[], None]
    ) -> memoryview:
        """`on_wait` is called twice a second for as long as the worker keeps us waiting."""
        forks.check()
        if message.size > lease.max_request:  # the frontend then says what the limit is
            raise Declined("the request is too large")
        if self._dialer.is_async:  # other tasks may write to the arrays while we wait
            message.detach()
        now = time.monotonic()
        worker, peer = self._choose(lease, now)
        call.waiting_since = call.waiting_since or now
        peer.calls.add(call)
        forks.direct_calls.add(call)
        try:
            connection = peer.take_idle(now) or await self._dial(call, lease, worker, peer)
            connection.deadline, connection.on_wait = call.deadline, on_wait
            reply = await self._exchange(call, message, lease, connection, peer)
        except socket.timeout:
            peer.avoid_until = now + _AVOID_S
            peer.idle.clear()  # the network may have dropped them all
            raise (call.timed_out() if call.left() <= 0 else Declined("no answer")) from None
        finally:
            peer.calls.discard(call)
            forks.direct_calls.discard(call)
        reply, call.waiting_since = call.without_timing(reply), None
        if len(reply) == len(_LATE) and reply == _LATE:
            raise call.timed_out()
        return reply

    def close(self) -> None:
        self._is_closed, self._peers = True, {}
        for connection in self._busy.copy():
            connection.interrupt()

    def _choose(self, lease: Lease, now: float) -> tuple[Worker, _Peer]:
        """The worker with the fewest calls from this client. Ties go round robin."""
        peers, workers = self._peers, lease.workers
        if tuple(peers) != workers:
            peers = self._peers = {worker: peers.get(worker) or _Peer() for worker in workers}
        worker = workers[0]
        if len(workers) > 1:
            first = next(self._turns) % len(workers)
            in_turn = workers[first:] + workers[:first]
            worker = min(in_turn, key=lambda w: (now < peers[w].avoid_until, len(peers[w].calls)))
        if now < peers[worker].avoid_until and peers[worker].unanswered:
            raise Declined("the worker is busy")
        return worker, peers[worker]

    async def _dial(self, call: Call, lease: Lease, worker: Worker, peer: _Peer) -> Connection:
        began = time.monotonic()
        try:
            connection = await self._dialer.dial(lease, worker, self._allocate, call.deadline)
        except socket.timeout:
            # Concurrent greetings time out for the same reason, so they count as one.
            if call.left() > 0 and began >= peer.counted_at:
                peer.unanswered, peer.counted_at = peer.unanswered + 1, time.monotonic()
            if peer.unanswered >= _MAX_UNANSWERED:
                peer.unanswered = 0
                raise Unreachable([worker], "a worker's socket never answers") from None
            raise
        except OSError as error:
            raise Declined(f"no connection could be made just now: {error}") from None
        peer.answered(connection)
        return connection

    async def _exchange(
        self, call: Call, message: Message, lease: Lease, connection: Connection, peer: _Peer
    ) -> memoryview:
        self._busy.add(connection)
        call.on_cancel, is_sent, kind = connection.interrupt, False, None
        try:
            if self._is_closed or call.is_cancelled:
                raise ConnectionAbortedError
            seconds = math.inf if call.timeout is None else call.left()
            if seconds <= 0:
                raise socket.timeout
            pause = (call.waiting_since or connection.idle_since) - connection.idle_since
            pieces = frames.frame(frames.CALL, message.pieces(), seconds, lease.token, pause)
            await connection.send(pieces)
            is_sent = True
            head, reply = await connection.receive()
            kind = head.kind
        except OSError as error:
            if isinstance(error, socket.timeout) and call.left() <= 0:
                raise
            if self._is_closed or call.is_cancelled:
                what = "client has been closed" if self._is_closed else "call was cancelled"
                raise Unavailable(f"the {what}") from None
            # A worker starts a call only once it has the whole frame.
            raise (WorkerDied.during(call) if is_sent else Declined("disconnected")) from None
        finally:
            call.on_cancel = connection.on_wait = None
            self._busy.discard(connection)
            # A cancel in another thread may still shut the connection down, so do not reuse it.
            is_over = self._is_closed or call.is_cancelled
            if kind in (frames.REPLY, frames.QUEUE_FULL) and not is_over:
                peer.answered(connection)
                peer.idle.append(connection)
            else:
                connection.close()
        if kind == frames.DECLINED:
            raise Declined("the worker has declined the call")
        if kind == frames.QUEUE_FULL:
            raise QueueFull.of(call)
        assert reply is not None
        return reply


def _allocator(buffers: Buffers, limit: int) -> frames.Allocate:
    def allocate(head: frames.Head) -> memoryview:
        if head.kind not in (frames.REPLY, frames.DECLINED, frames.QUEUE_FULL):
            raise DecodeError(f"the worker sent a frame of the unknown kind {head.kind}")
        if head.size > limit + _SLACK_BYTES:
            check_reply_size(head.size, limit)
        return buffers.take(head.size)

    return allocate
