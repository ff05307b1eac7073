"""One caller's connection, as the worker sees it. No method blocks, even on a stalled caller.

    GREETING -> IDLE -> WAITING -> SENDING -> IDLE ...

A connection carries one call at a time. Anything unexpected raises OSError or `DecodeError`, and
the listener then closes it.
"""

from __future__ import annotations

import math
import socket
import ssl
import time
from collections.abc import Callable, Sequence

from tensorferry import sockets
from tensorferry.errors import DecodeError
from tensorferry.protocol import frames, leases
from tensorferry.wire.buffers import Buffers
from tensorferry.wire.memory import copy_bytes

STALL_S = 10.0
_IDLE_S = 60.0
_LONGEST_PAUSE_S = 600.0  # how long a caller with no deadline may pause in reading a reply
_LONGEST_WAIT_S = 600  # the longest wait that a caller may report, as it goes into the metrics
# Bytes a second, so that a slow upload cannot start a call long after its lease has expired.
_MIN_RATE = 2**18


class State:
    """Plain constants, because looking up an Enum's members would slow down a small call."""

    GREETING = "greeting"  # in the TLS handshake, or yet to show a lease
    IDLE = "idle"  # between calls, or still receiving one
    WAITING = "waiting"  # the call has arrived, and waits for the model
    SENDING = "sending"


class Connection:
    """`has_room(size)` says whether the worker may buffer that many more bytes now."""

    def __init__(
        self,
        accepted: socket.socket,
        worker: str,
        issuer: leases.Issuer,
        max_request: int,
        buffers: Buffers,
        has_room: Callable[[int], bool],
    ) -> None:
        self.socket = accepted
        self._worker, self._issuer = worker, issuer
        self._max_request, self._buffers, self._has_room = max_request, buffers, has_room
        self.state = State.GREETING
        self.active_at = time.monotonic()
        self.wants_to_write = self.is_finished = False
        self.moved_bytes = 0  # by the latest read or write, if the frame is still incomplete
        self.held_bytes = 0  # the size of the call, and later of the unsent part of the reply
        self.message: memoryview | None = None
        self.deadline = math.inf  # for the call to arrive; after that, the caller's own deadline
        self.sent_at = self.active_at  # when the caller started its call
        self._flushed_at = self.active_at  # when our last frame was sent in full

        self._needs_tls = isinstance(accepted, ssl.SSLSocket)
        self._greeting = b""
        self._token, self._expiry = b"", 0.0
        self._reader: frames.FrameReader | None = None
        self._unsent: Sequence[memoryview] = ()
        self._owner: object = None  # keeps the model's output alive until it is sent or copied
        self._is_last = False

    def is_overdue(self, now: float) -> bool:
        quiet = now - self.active_at
        if self.state is State.WAITING:
            return False
        if self.state is State.SENDING:  # the model has run, so wait until the caller's deadline
            return quiet > (STALL_S if now > self.deadline else _LONGEST_PAUSE_S)
        if self._reader and not self._reader.is_mid_frame:
            return quiet > _IDLE_S
        return quiet > STALL_S or now > self.deadline

    def proceed(self, now: float) -> bool:
        """Read or write, as the socket is ready. Returns whether a complete call has arrived."""
        try:
            if self.state is State.IDLE:
                return self._receive(now)
            if self.state is State.SENDING:
                self._flush()
            elif self.state is State.GREETING:
                self._greet(now)
            else:
                self.socket.recv(1)
                raise ConnectionError("the caller has left, or sent a second call")
        except sockets.WOULD_BLOCK as blocked:
            self.wants_to_write = isinstance(blocked, ssl.SSLWantWriteError)
        return False

    def send(self, pieces: Sequence[memoryview], owner: object = None) -> None:
        self.state, self.message, self._unsent, self._owner = State.SENDING, None, pieces, owner
        self._flush()

    def decline_and_finish(self) -> None:
        """Tell the caller that no call on this connection will run, and then close it."""
        self._is_last = True
        self.send(frames.frame(frames.DECLINED))

    def detach(self) -> None:
        """Copy what is unsent, as the model may write over its output when it next runs."""
        if self._owner is not None:
            copy, at = self._buffers.take(self.held_bytes), 0
            for piece in self._unsent:
                copy_bytes(copy[at : at + len(piece)], piece)
                at += len(piece)
            self._unsent, self._owner = [copy], None

    def close(self) -> None:
        self.socket.close()
        self._reader = self.message = self._owner = None
        self._unsent = ()

    def _greet(self, now: float) -> None:
        if self._needs_tls:
            self.socket.do_handshake()  # type: ignore[attr-defined]
            self._needs_tls = self.wants_to_write = False
        while len(self._greeting) < leases.GREETING.size:
            if not (part := self.socket.recv(leases.GREETING.size - len(self._greeting))):
                raise ConnectionError("the caller has left")
            self._greeting += part
        proof, is_live = self._issuer.answer(self._greeting, self._worker, now)
        self._reader, self._is_last = frames.FrameReader(self._buffer_for), not is_live
        self.send([memoryview(proof)])

    def _receive(self, now: float) -> bool:
        assert self._reader
        self.active_at, self.moved_bytes, whole = now, 0, None
        while whole is None:
            if not (count := self.socket.recv_into(self._reader.space)):
                raise ConnectionError("the caller has left")
            self.moved_bytes += count
            whole = self._reader.advance(count)
        (head, self.message), self.moved_bytes = whole, 0
        if self._reader.has_surplus:
            raise DecodeError("a second call came before the first was answered")
        if self.message is None:
            self.decline_and_finish()
            return False
        self.state, self.deadline = State.WAITING, time.monotonic() + head.seconds
        has_pause = head.pause and head.pause > -_LONGEST_WAIT_S
        self.sent_at = self._flushed_at + head.pause if has_pause else now
        return True

    def _buffer_for(self, head: frames.Head) -> memoryview | None:
        if head.token != self._token:
            self._token, self._expiry = head.token, self._issuer.expiry_of(head.token)
        if head.kind != frames.CALL or head.size > self._max_request:
            raise DecodeError("expected a call within the size limit")
        self.deadline = self.active_at + STALL_S + head.size / _MIN_RATE
        if self.active_at > self._expiry or not self._has_room(head.size):
            return None
        self.held_bytes = head.size
        return self._buffers.take(head.size)

    def _flush(self) -> None:
        self._unsent = sockets.send_some(self.socket, self._unsent)
        self.active_at, self.wants_to_write = time.monotonic(), bool(self._unsent)
        if self._unsent:
            left = sum(map(len, self._unsent))
            self.moved_bytes, self.held_bytes = self.held_bytes - left, left
        else:
            self.state, self._owner, self.is_finished = State.IDLE, None, self._is_last
            self.moved_bytes, self.held_bytes, self.deadline = 0, 0, math.inf
            self._flushed_at = self.active_at
