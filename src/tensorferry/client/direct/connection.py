"""One connection to a native server. It carries one call at a time."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import socket
import ssl
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tensorferry import sockets
from tensorferry.client.runtimes import Blocking, Runtime
from tensorferry.protocol import frames

Frame = tuple[int, bytes, memoryview]  # its kind, meta and body

MAX_IDLE_S = 60.0  # a firewall may have dropped an older connection

_JUST_USED_S = 0.0005  # a call takes about as long to reach the server, which may close meanwhile
_LONGEST_WAIT_S = 3600
_MAX_HEAD_BYTES = 2**14

_all: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection:
    """Methods raise OSError if it fails, and socket.timeout once `deadline` has passed."""

    deadline = 0.0
    idle_since = 0.0
    is_sent = False  # the whole of the latest call
    may_stay_awake = False  # while it waits for a reply
    max_request = 0
    _is_spoiled = False
    no_sharing: str | None = None  # why the server cannot use this process's shared memory

    def __init__(self, family: int, runtime: Runtime, allocate: frames.Allocate) -> None:
        self._runtime = runtime
        self._blocks = isinstance(runtime, Blocking)
        self._unseen: Callable[[], int] = int  # the bytes that TLS holds, which poll cannot see
        self._reader = frames.FrameReader(allocate)
        self._socket = socket.socket(family)
        sockets.tune(self._socket)
        self._input = sockets.Input(self._socket)
        _all.add(self)

    async def connect(self, address: Any) -> None:
        code = self._socket.connect_ex(address)
        if code == errno.EINPROGRESS:
            await self._wait(to_write=True)
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    def end_on_silence(self) -> None:
        sockets.end_on_silence(self._socket)

    async def start_tls(self, context: ssl.SSLContext, name: str) -> None:
        secure = context.wrap_socket(
            self._socket, server_hostname=name, do_handshake_on_connect=False
        )
        self._socket = secure
        self._unseen = secure.pending
        while True:
            try:
                return secure.do_handshake()
            except sockets.WOULD_BLOCK as blocked:
                await self._wait(to_write=isinstance(blocked, ssl.SSLWantWriteError))

    def is_local(self) -> bool:
        own = self._socket.getsockname()[0]
        other = self._socket.getpeername()[0]
        return bool(own == other) or ipaddress.ip_address(other).is_loopback

    async def receive_head(self) -> bytes:
        """An HTTP response's head, or the first bytes of whatever else comes."""
        buffer = memoryview(bytearray(_MAX_HEAD_BYTES))
        filled = 0
        while True:
            filled += await self._receive_into(buffer[filled:])
            head, end, rest = buffer[:filled].tobytes().partition(b"\r\n\r\n")
            if end or filled == len(buffer) or not head.startswith(b"HTTP/"[:filled]):
                self._is_spoiled = bool(rest)
                return head

    async def send(self, pieces: Sequence[Any]) -> None:
        while pieces := sockets.send_some(self._socket, pieces):
            await self._wait(to_write=True)

    async def exchange(self, head: bytes = b"", body: Sequence[memoryview] = ()) -> Frame:
        """Send a call's frame, if one is given, and return the next frame that comes."""
        reader = self._reader
        if head:
            self.is_sent = False
            if unsent := sockets.send_some(self._socket, [head, *body]):
                await self.send(unsent)
            self.is_sent = True
        elif reader.buffered and (frame := reader.advance(0)):
            return _plain(*frame)
        left = self.deadline - time.monotonic()
        if self._blocks and 0 < left < _LONGEST_WAIT_S and not self._unseen():
            self._input.wait(left, self.may_stay_awake)
        while True:
            try:
                count = self._socket.recv_into(reader.space)
            except sockets.WOULD_BLOCK:
                count = 0
            count = count or await self._receive_into(reader.space)
            if whole := reader.take_whole(count):
                return whole[0], whole[1], memoryview(whole[2])
            if frame := reader.advance(count):
                return _plain(*frame)

    def is_reusable(self) -> bool:
        """If it is readable between calls, the server is closing it."""
        idle = time.monotonic() - self.idle_since
        if self._is_spoiled or self._reader.buffered or idle >= MAX_IDLE_S:
            return False
        return idle < _JUST_USED_S or not self._input.is_ready()

    def interrupt(self) -> None:
        """Wake the call that is waiting on this connection. Any thread may call this."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's own drops TLS

    def close(self) -> None:
        self._is_spoiled = True
        self._socket.close()

    async def _receive_into(self, space: memoryview) -> int:
        while True:
            try:
                if count := self._socket.recv_into(space):
                    return count
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
            except sockets.WOULD_BLOCK as blocked:
                to_write = isinstance(blocked, ssl.SSLWantWriteError)
            await self._wait(to_write=to_write)

    async def _wait(self, *, to_write: bool) -> None:
        while True:  # poll once even past the deadline, in case the reply has already arrived
            left = self.deadline - time.monotonic()
            seconds = max(0, min(left, _LONGEST_WAIT_S))
            if await self._runtime.is_ready(self._socket, seconds, to_write=to_write):
                return
            if left <= seconds:
                raise socket.timeout

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # a client need not be closed
            self.close()


def _plain(head: frames.Head, body: memoryview | None) -> Frame:
    assert body is not None
    return head.kind, head.meta, body


def _close_inherited() -> None:
    """Close a forked child's copies of the sockets. The parent's connections stay open."""
    for connection in list(_all):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
