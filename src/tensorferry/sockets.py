"""Non-blocking TCP sockets, with or without TLS."""

from __future__ import annotations

import os
import select
import socket
import ssl
import time
from collections.abc import Mapping, Sequence
from typing import Any

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_SHORT_S = 0.001
_REST_PER_DELAY = 50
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


class Input:
    """Waits for a socket to become readable.

    Waking a process takes longer than the rest of a small call, as its core has gone idle and cold.
    So after a short wait, the next one begins awake, and lets any other process go first.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._was_short = False
        self._rests_until = 0.0

    def is_ready(self, within: float = 0) -> bool:
        return bool(self._poll.poll(within * 1000))

    def wait(self, seconds: float | None, may_stay_awake: bool) -> None:
        poll = self._poll.poll
        now = time.monotonic()
        soon = now + _SHORT_S
        if self._was_short and may_stay_awake and now > self._rests_until:
            while now < soon:
                if poll(0):
                    return
                os.sched_yield()
                before = now
                now = time.monotonic()
            # On a busy core, a process that has slept gets its turn sooner than one that yields.
            if now - before > _SHORT_S:
                self._rests_until = now + min((now - before) * _REST_PER_DELAY, 1)
        poll(None if seconds is None else seconds * 1000)
        self._was_short = time.monotonic() < soon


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
