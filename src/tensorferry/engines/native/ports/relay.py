"""Passes a connection's bytes to and from grpcio, which cannot adopt an accepted socket."""

from __future__ import annotations

import asyncio
import itertools
import math
import socket
import time
from pathlib import Path
from typing import Any

from tensorferry.engines.native.ports.goaway import Frames
from tensorferry.engines.native.ports.listeners import Listeners, Peer
from tensorferry.front.transfers import Transfer, Transfers

_buffer = memoryview(bytearray(2**18))  # one serves all, as each read is copied at once
_numbers = itertools.count()

# gRPC buffers a whole request, even for a health check, which needs no key.
_STRANGER_BYTES = 2**18
# For all of them together. A request keeps coming for a while after its key has been refused.
_SPARE_BYTES = 2**24
_TO_SHOW_A_KEY_S = 2.0
_MOST_CONTROL_BYTES = 2**10  # more at once is part of a reply


class Relays:
    """`path` is the Unix socket of a gRPC server, in the server's private folder."""

    def __init__(self, path: str, listeners: Listeners, transfers: Transfers) -> None:
        self.path = path
        self.transfers = transfers
        self._listeners = listeners
        self.is_closed = False
        self.spare_bytes = _SPARE_BYTES
        self.open: set[_Caller] = set()  # the callers' ends
        self._by_name: dict[str, _Caller] = {}  # by the name under which gRPC knows them

    def protocol_for(self, peer: Peer) -> asyncio.BaseProtocol:
        """For a port that carries nothing but gRPC."""
        return _Caller(self, peer, b"")

    def adopt(self, transport: Any, peer: Peer, start: bytes) -> None:
        caller = _Caller(self, peer, start)
        transport.set_protocol(caller)
        caller.connection_made(transport)

    def retire(self) -> None:
        """Tell each caller to send no further call on its connection."""
        self.is_closed = True
        for caller in self.open:
            caller.other.retire()

    def trust(self, context: Any) -> _Caller:
        """The connection of this RPC, which has shown a key."""
        if (caller := self._by_name.get(context.peer())) is None:
            raise asyncio.CancelledError  # it has ended, as gRPC is about to notice
        if caller.is_stranger:
            self._listeners.trust(caller.peer)
            caller.trust()
        return caller

    def connect(self, caller: _Caller) -> tuple[socket.socket, str]:
        connection = socket.socket(socket.AF_UNIX)
        name = Path(f"peer-{next(_numbers)}")
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
            connection.bind(str(name))
            name.unlink()
            connection.connect(self.path)
        except OSError:
            connection.close()
            raise
        self._by_name[f"unix:{name}"] = caller
        return connection, f"unix:{name}"

    def forget(self, caller: _Caller, name: str) -> None:
        self.open.discard(caller)
        self._by_name.pop(name, None)


class _End(asyncio.BufferedProtocol):
    transport: Any = None
    other: _End

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def get_buffer(self, size_hint: int) -> memoryview:
        return _buffer

    def buffer_updated(self, count: int) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.write(_buffer[:count].tobytes())

    def pause_writing(self) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if self.other.transport:
            self.other.transport.close()


class _Grpc(_End):
    other: _Caller

    def __init__(self, relays: Relays) -> None:
        self._relays = relays
        self._frames = Frames()

    def buffer_updated(self, count: int) -> None:
        if not self.other.transport.is_closing():
            data = _buffer[:count].tobytes()
            self.other.transport.write(data)
            self._frames.follow(data)
            if count > _MOST_CONTROL_BYTES:
                self.other.unread.moved_at = time.monotonic()
            if self._relays.is_closed:
                self.retire()

    def retire(self) -> None:
        if not self.other.transport.is_closing() and (notice := self._frames.notice()):
            self.other.transport.write(notice)


class _Caller(_End):
    """`start` is what has been read from the connection already.

    gRPC does not say how much it holds for a call. So arriving bytes are divided evenly among the
    requests that are being read, and unread replies are counted for the connection as a whole.
    """

    other: _Grpc
    is_stranger = True

    def __init__(self, relays: Relays, peer: Peer, start: bytes) -> None:
        self._relays = relays
        self.peer = peer
        self._allowance: float = _STRANGER_BYTES
        self._borrowed = 0  # of the spare bytes
        self._timer: asyncio.TimerHandle | None = None
        self._start = bytearray(start)
        self._name = ""
        self._uploads: set[Transfer] = set()
        self.unread = Transfer(self._drop, is_upload=False)
        self.other = _Grpc(relays)
        self.other.other = self

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._relays.open.add(self)
        self._connecting = asyncio.ensure_future(self._connect())

    def buffer_updated(self, count: int) -> None:
        if self._connecting.done():
            super().buffer_updated(count)
        else:
            self._start += _buffer[:count]
        for upload in self._uploads:
            upload.held += count // len(self._uploads)
            upload.moved_at = time.monotonic()
        if self._allowance < count <= self._relays.spare_bytes:
            self._relays.spare_bytes -= count
            self._borrowed += count
            return
        self._allowance -= count
        if self._allowance < 0:
            self.transport.pause_reading()
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(_TO_SHOW_A_KEY_S, self.transport.abort)

    def trust(self) -> None:
        self.is_stranger = False
        self._allowance = math.inf
        self._give_back()
        if self._timer and not self.transport.is_closing():
            self._timer.cancel()
            self.transport.resume_reading()

    async def read(self, context: Any, *, may_idle: bool = False) -> Any:
        """The RPC's next request."""
        with self._relays.transfers.upload("") as upload:
            upload.may_idle = may_idle
            self._uploads.add(upload)
            try:
                return await context.read()
            finally:
                self._uploads.remove(upload)
                for other in self._uploads:
                    if other.may_idle:  # its share was probably of this request
                        other.held = 0

    def count_unread(self, context: Any, size: int) -> None:
        """Until the RPC ends, which is when its reply has been sent."""

        def forget(context: Any) -> None:
            self.unread.held -= size
            if not self.unread.held:
                self._relays.transfers.discard(self.unread)

        if not self.unread.held:
            self.unread.moved_at = time.monotonic()
            self._relays.transfers.add(self.unread)
        self.unread.held += size
        context.add_done_callback(forget)

    def _drop(self) -> None:
        self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._relays.forget(self, self._name)
        self._give_back()
        if self._timer:
            self._timer.cancel()
        super().connection_lost(error)

    def _give_back(self) -> None:
        self._relays.spare_bytes += self._borrowed
        self._borrowed = 0

    async def _connect(self) -> None:
        try:
            connection, self._name = self._relays.connect(self)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self.other, connection)
        except OSError:  # the server is stopping, or has no descriptor left
            self.other.transport = self.transport
            self.transport.abort()
        if not self.other.transport.is_closing():
            self.other.transport.write(bytes(self._start))
        self._start.clear()
        if self.transport.is_closing():
            self.connection_lost(None)
