"""The TCP connection between a front and a replica. It carries one call at a time.

A call through Ray's handles costs several times as much as all the rest of it, so Ray only tells
the fronts where the replicas are. Each end first proves itself with one half of the replica's
secret, which the front has from Ray. A message after that is two frames: a description as
`marshal` data, and a body.
"""

from __future__ import annotations

import asyncio
import hmac
import marshal
import os
import ssl
from typing import Any

from tensorferry import sockets
from tensorferry.errors import DecodeError
from tensorferry.protocol import frames
from tensorferry.wire.memory import aligned_empty

# To a replica.
CALL = 1
LEFT = 2  # the caller has gone. The call still ends with a final response
# To a front.
RESPONSE = 3
REFUSED = 4  # the call has not run, and can go to another replica
CLOSING = 5  # the replica ends once it has answered its calls

_SECRET = 6
_BODY = 7
_SMALL_BYTES = 2**16
_OPENING_S = 30.0


def tls_context(*, is_server: bool) -> ssl.SSLContext | None:
    """A cluster that encrypts Ray's own traffic gets the same here, with the same certificates."""
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    return context


class Link(asyncio.BufferedProtocol):
    """One end. It reads nothing else until the other end has sent the secret that it `expects`."""

    transport: Any
    is_open = False

    def __init__(self, expects: bytes) -> None:
        self._expects = expects
        self._reader = frames.FrameReader(self._allocate)
        self._description: tuple[int, Any] = 0, None

    def opened(self) -> None:
        raise NotImplementedError

    def received(self, kind: int, description: Any, body: memoryview) -> None:
        raise NotImplementedError

    def prove(self, secret: bytes) -> None:
        self.transport.write(frames.head(_SECRET, len(secret)) + secret)

    def send(self, kind: int, description: Any = None, body: Any = b"") -> None:
        if self.transport.is_closing():
            return
        text = marshal.dumps(description)
        start = frames.head(kind, len(text)) + text + frames.head(_BODY, len(body))
        if len(body) < _SMALL_BYTES:  # in one write, so that the other end is woken once
            self.transport.write(start + body)
        else:
            self.transport.write(start)
            self.transport.write(body)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        connection = transport.get_extra_info("socket")
        sockets.tune(connection)
        sockets.end_on_silence(connection)
        # Or uvloop delays a write until its next turn. TLS pauses at its limit, and TCP above it.
        transport.set_write_buffer_limits(1 if transport.get_extra_info("ssl_object") else 0, 0)
        asyncio.get_running_loop().call_later(_OPENING_S, self._end_unless_open)

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._reader.space

    def buffer_updated(self, count: int) -> None:
        try:
            frame = self._reader.advance(count)
            while frame:
                head, body = frame
                assert body is not None
                self._take(head.kind, body)
                frame = self._reader.advance(0) if self._reader.buffered else None
        except DecodeError:
            self.transport.abort()

    def _allocate(self, head: frames.Head) -> memoryview:
        if not self.is_open and head.size != len(self._expects):
            raise DecodeError("expected the secret")
        if head.size < _SMALL_BYTES:
            return memoryview(bytearray(head.size))
        return aligned_empty(head.size).data

    def _take(self, kind: int, body: memoryview) -> None:
        if not self.is_open:
            if not hmac.compare_digest(body.tobytes(), self._expects):
                raise DecodeError("expected the secret")
            self.is_open = True
            self.opened()
        elif kind == _BODY:
            self.received(*self._description, body)
        else:
            self._description = kind, marshal.loads(body)

    def _end_unless_open(self) -> None:
        if not self.is_open:
            self.transport.abort()
