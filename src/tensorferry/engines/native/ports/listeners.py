"""Accepts connections, and keeps callers that have shown no key from using up the descriptors."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import resource
import socket
import ssl
from collections.abc import Callable, Hashable
from typing import NamedTuple

from tensorferry import sockets
from tensorferry.engines.native.config import Listener
from tensorferry.errors import Error

_MAX_STRANGERS = 1024
_BACKLOG = 2048
_ACCEPTS_AT_ONCE = 32  # so that a flood leaves the loop time for other callers
_HANDSHAKE_S = 10.0
_PAUSE_S = 0.1

Peer = Hashable  # a connection's far end: its host and port


class _Listening(NamedTuple):
    socket: socket.socket
    tls: ssl.SSLContext | None
    protocol_for: Callable[[Peer], asyncio.BaseProtocol]


class Listeners:
    def __init__(self) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_strangers = min(_MAX_STRANGERS, descriptors // 8)  # a relayed one takes three
        self._strangers: dict[Peer, socket.socket] = {}  # oldest first
        self._listening: dict[Listener, _Listening] = {}
        self._connecting: set[asyncio.Future[None]] = set()
        self._loop = asyncio.get_running_loop()

    def listen(
        self,
        place: Listener,
        tls: ssl.SSLContext | None,
        protocol_for: Callable[[Peer], asyncio.BaseProtocol],
    ) -> None:
        family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
        try:
            listening = socket.create_server(
                place[:2], family=family, backlog=_BACKLOG, dualstack_ipv6=place.host == "::"
            )
        except OSError as error:
            raise Error(f"cannot listen on {place.host} port {place.port}: {error}") from None
        listening.setblocking(False)
        self._listening[place] = _Listening(
            listening, tls if place.uses_tls else None, protocol_for
        )
        self._resume(self._listening[place])

    def trust(self, peer: Peer) -> None:
        """That connection has shown a key, so it is never closed to make room."""
        self._strangers.pop(peer, None)

    def close(self, place: Listener) -> None:
        if listening := self._listening.pop(place, None):
            self._accept(listening, _BACKLOG)  # closing would reset those that have connected
            self._loop.remove_reader(listening.socket)
            listening.socket.close()

    def _resume(self, listening: _Listening) -> None:
        if listening.socket.fileno() >= 0:
            self._loop.add_reader(listening.socket, self._accept, listening, _ACCEPTS_AT_ONCE)

    def _accept(self, listening: _Listening, most: int) -> None:
        for _ in range(most):
            try:
                connection, address = listening.socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of descriptors, and the loop would spin on this socket
                self._loop.remove_reader(listening.socket)
                self._loop.call_later(_PAUSE_S, self._resume, listening)
                return
            peer = address[:2]
            self._make_room()
            if other := self._strangers.pop(peer, None):  # it may be open, to another of our ports
                self._strangers[other] = other
            self._strangers[peer] = connection
            connecting = asyncio.ensure_future(self._connect(listening, connection, peer))
            self._connecting.add(connecting)
            connecting.add_done_callback(self._connecting.discard)

    async def _connect(self, listening: _Listening, connection: socket.socket, peer: Peer) -> None:
        with contextlib.suppress(OSError):  # the caller has left, or failed the TLS handshake
            sockets.tune(connection)
            await self._loop.connect_accepted_socket(
                functools.partial(listening.protocol_for, peer),
                connection,
                ssl=listening.tls,
                ssl_handshake_timeout=_HANDSHAKE_S if listening.tls else None,
            )

    def _make_room(self) -> None:
        if len(self._strangers) < self._max_strangers:
            return
        still_open = [(peer, each) for peer, each in self._strangers.items() if each.fileno() >= 0]
        excess = max(len(still_open) - self._max_strangers * 3 // 4, 0)
        self._strangers = dict(still_open[excess:])
        for _, connection in still_open[:excess]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
