"""A worker's listening sockets and their connections, all served on one thread."""

from __future__ import annotations

import contextlib
import errno
import secrets
import select
import socket
import ssl
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorferry import sockets
from tensorferry.errors import DecodeError
from tensorferry.hosts.direct.connection import STALL_S, Connection, State
from tensorferry.protocol import frames, leases
from tensorferry.wire.buffers import Buffers

MAX_CONNECTIONS = 512
MAX_STRANGERS = 128  # connections that have yet to show a lease
MAX_HELD_BYTES = 2**30  # in calls that wait, and in replies that their callers have yet to take

_HUNG_UP = select.POLLHUP | getattr(select, "POLLRDHUP", 0)
_INPUT = select.POLLIN | _HUNG_UP
_LARGE_TRANSFER_BYTES = 2**15
_PAUSE_S = 0.25
_SMALL_BYTES = 2**16  # for calls this small, MAX_CONNECTIONS limits the memory enough


class ListenerSettings(NamedTuple):
    address: str  # for TCP
    ports: Sequence[int]  # the first free one is used
    tls: ssl.SSLContext | None
    max_request: int
    max_waiting: int


class Listener:
    """`on_left` is called for each caller that disconnects while its call is waiting."""

    def __init__(
        self,
        settings: ListenerSettings,
        issuer: leases.Issuer,
        on_left: Callable[[Connection], None],
    ) -> None:
        self._settings, self._issuer, self._on_left = settings, issuer, on_left
        self._poll = select.poll()
        self._watched = -1
        self._buffers = Buffers()
        self._connections: dict[int, Connection] = {}  # by descriptor, oldest first
        self._writing: set[Connection] = set()
        self.waiting: list[Connection] = []
        self.is_transferring = False  # the latest poll moved a large part of an incomplete frame
        self.listen()

    def listen(self) -> None:
        name = secrets.token_hex(16)
        tcp = _bind_first_free(self._settings.address, self._settings.ports)
        self.worker = leases.Worker(name, tcp.getsockname()[1] if tcp else None)
        self._sockets = {tcp.fileno(): tcp} if tcp else {}
        if sys.platform == "linux":
            local = socket.socket(socket.AF_UNIX)
            self._sockets[local.fileno()] = local
            local.bind(sockets.local_address(name))
        for listening in self._sockets.values():
            listening.listen(MAX_CONNECTIONS)
            listening.setblocking(False)
            self._poll.register(listening, select.POLLIN)

    @property
    def is_sending(self) -> bool:
        return bool(self._writing)

    def watch(self, other: socket.socket) -> None:
        self._watched = other.fileno()
        self._poll.register(other, select.POLLIN)

    def poll(self, seconds: float) -> bool:
        """Wait, and do all the I/O that is ready. Returns whether the watched socket has input."""
        ready, is_watched = self._poll.poll(seconds * 1000), False
        now, self.is_transferring = time.monotonic(), False
        for fd, events in ready:
            if connection := self._connections.get(fd):
                self._proceed(connection, now)
                if events & _HUNG_UP and connection in self.waiting:  # it left while we were busy
                    self._proceed(connection, now)
            elif fd in self._sockets:
                self._accept(self._sockets[fd])
            else:
                is_watched |= fd == self._watched
        return is_watched

    def send(self, connection: Connection, pieces: Sequence[memoryview], owner: object) -> None:
        try:
            connection.send(pieces, owner)
        except OSError:
            connection.is_finished = True
        self._update_poll(connection)

    def has_room(self, size: int) -> bool:
        if size <= _SMALL_BYTES and not self._writing:
            return True
        held = sum(connection.held_bytes for connection in self._connections.values())
        return not held or held + size <= MAX_HELD_BYTES

    def detach_replies(self) -> None:
        for connection in list(self._writing):
            try:
                connection.detach()
            except MemoryError:
                self._close(connection)

    def finish_replies(self) -> None:
        """Wait until replies are sent, unless their callers have paused in reading them."""
        end = time.monotonic() + STALL_S
        while (now := time.monotonic()) < end and any(
            now - connection.active_at < _PAUSE_S for connection in self._writing
        ):
            self.poll(_PAUSE_S)

    def decline_all(self, *, but_waiting: bool = False) -> None:
        """Decline and close connections, except those that are sending a reply."""
        kept = (State.SENDING, State.WAITING) if but_waiting else (State.SENDING,)
        for connection in list(self._connections.values()):
            if connection.state not in kept:
                self._decline(connection)

    def decline_waiting(self) -> None:
        for connection in self.waiting[:]:
            self._decline(connection)

    def stop_listening(self) -> None:
        while self._sockets:
            _, listening = self._sockets.popitem()
            self._poll.unregister(listening)
            listening.close()

    def close_overdue(self, now: float) -> None:
        """Call this just after `poll`, or the worker's own delay would count against callers."""
        for connection in list(self._connections.values()):
            if connection.is_overdue(now):
                self._decline(connection)
        for listening in self._sockets.values():  # `_accept` may have stopped polling it
            self._poll.register(listening, select.POLLIN)

    def close_in_child(self) -> None:
        """A forked child's copies would keep the sockets open after the worker's death."""
        for each in [
            *self._sockets.values(),
            *(connection.socket for connection in self._connections.values()),
        ]:
            each.close()

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(MAX_STRANGERS // 2):
            try:
                accepted, _ = listening.accept()
            except BlockingIOError:
                return
            except OSError:
                # Perhaps out of descriptors. The socket would stay ready and make the loop spin,
                # so stop polling it until the next `close_overdue`.
                self._poll.modify(listening, 0)
                return
            try:
                sockets.tune(accepted)
                if tls := self._settings.tls:
                    accepted = tls.wrap_socket(accepted, True, do_handshake_on_connect=False)
            except OSError:
                accepted.close()
                continue
            if not self._make_room():
                accepted.close()
                continue
            about = self.worker.name, self._issuer, self._settings.max_request
            connection = Connection(accepted, *about, self._buffers, self.has_room)
            self._connections[accepted.fileno()] = connection
            self._poll.register(accepted, _INPUT)
            self._proceed(connection, time.monotonic())  # its greeting is usually there already

    def _make_room(self) -> bool:
        unverified = [c for c in self._connections.values() if c.state is State.GREETING]
        if len(unverified) < MAX_STRANGERS and len(self._connections) < MAX_CONNECTIONS:
            return True
        if unverified:
            self._close(unverified[0])
        return bool(unverified)

    def _proceed(self, connection: Connection, now: float) -> None:
        try:
            if connection.proceed(now):
                if len(self.waiting) < self._settings.max_waiting:
                    self.waiting.append(connection)
                else:
                    connection.send(frames.frame(frames.QUEUE_FULL))
        except (OSError, DecodeError, MemoryError):
            connection.is_finished = True
            if connection.state is State.WAITING:
                self._on_left(connection)
        self.is_transferring |= connection.moved_bytes >= _LARGE_TRANSFER_BYTES
        self._update_poll(connection)

    def _update_poll(self, connection: Connection) -> None:
        """Watch the socket for what the connection needs next."""
        if connection.is_finished:
            self._close(connection)
        elif connection.wants_to_write != (connection in self._writing):
            self._writing ^= {connection}
            event = select.POLLOUT if connection.wants_to_write else _INPUT
            self._poll.modify(connection.socket, event)

    def _decline(self, connection: Connection) -> None:
        if connection.state in (State.IDLE, State.WAITING):
            with contextlib.suppress(OSError):
                connection.decline_and_finish()
        self._close(connection)

    def _close(self, connection: Connection) -> None:
        self._poll.unregister(connection.socket)
        del self._connections[connection.socket.fileno()]
        connection.close()
        self._writing.discard(connection)
        if connection in self.waiting:
            self.waiting.remove(connection)


def _bind_first_free(address: str, ports: Sequence[int]) -> socket.socket | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((address, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return None
