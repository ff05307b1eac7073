"""Non-blocking TCP sockets, with or without TLS."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Mapping, Sequence
from typing import Any

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_TLS_RECORD_BYTES = 2**14
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_SILENCE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": 10_000}


def tune(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # detects a vanished host
    _set_tcp_options(connection, _KEEPALIVE)


def end_on_silence(connection: socket.socket) -> None:
    """Fail once the other host has acknowledged nothing for ten seconds.

    A host that is switched off closes no connection, and what was sent to it would be sent again
    for a quarter of an hour.
    """
    _set_tcp_options(connection, _SILENCE)


def _set_tcp_options(connection: socket.socket, options: Mapping[str, int]) -> None:
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def send_some(connection: socket.socket, pieces: Sequence[Any]) -> Sequence[memoryview]:
    """Send what the socket takes now, and return the rest."""
    try:
        if isinstance(connection, ssl.SSLSocket):
            if sum(map(len, pieces)) <= _TLS_RECORD_BYTES:
                pieces = [memoryview(b"".join(pieces))]
            while pieces:
                pieces = _after(pieces, connection.send(pieces[0]))
        else:
            count = connection.sendmsg(pieces)
            return () if count == sum(map(len, pieces)) else _after(pieces, count)
    except WOULD_BLOCK:
        pass
    return pieces


def _after(pieces: Sequence[memoryview], count: int) -> Sequence[memoryview]:
    for index, piece in enumerate(pieces):
        if count < len(piece):
            return [piece[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return ()
