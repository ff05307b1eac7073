"""The one port that carries gRPC and the direct protocol. The first bytes tell them apart."""

from __future__ import annotations

import asyncio
import contextlib
import http
import json
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import httptools

from tensorferry.engines.native.models import Models
from tensorferry.engines.native.ports.direct import DirectConnection
from tensorferry.engines.native.ports.health import Health
from tensorferry.engines.native.ports.listeners import Listeners, Peer
from tensorferry.engines.native.ports.relay import Relays
from tensorferry.engines.native.reporting import reports
from tensorferry.front.keys import INFERENCE, Keys, key_of
from tensorferry.protocol import frames, ids
from tensorferry.protocol.attachments import OUT_OF_REACH
from tensorferry.protocol.calls import Failure
from tensorferry.protocol.segments import Reference, can_attach

_HTTP2_START = b"PRI "
_END_OF_HEAD = b"\r\n\r\n"
_MAX_HEAD_BYTES = 2**14
_OPENING_S = 10.0
_NO_REQUEST = "expected gRPC or HTTP/1.1, without TLS or inside it"
_REFERENCE = re.compile(r"([0-9]{1,9}),([0-9]{1,9}),([0-9a-f]{32})")


class Port:
    def __init__(
        self, models: Models, keys: Keys, health: Health, listeners: Listeners, relays: Relays
    ) -> None:
        self._models = models
        self.engine = models.name
        self._keys = keys
        self._health = health
        self._listeners = listeners
        self.relays = relays
        self.connections: set[DirectConnection] = set()
        self.is_closed = False

    def protocol_for(self, peer: Peer) -> asyncio.BaseProtocol:
        return _Opening(self, peer)

    def answer(
        self, transport: Any, peer: Peer, path: str, headers: Mapping[str, str]
    ) -> DirectConnection | None:
        """Answer an HTTP/1.1 request. Unless that opens the direct protocol, hang up."""
        if path == frames.PATH and headers.get("upgrade", "").lower() == frames.UPGRADE:
            try:
                if self._models.config.direct:
                    return self._upgrade(transport, peer, headers)
                status = 501
                document = {"error": "the server has turned it off with --no-direct"}
            except Failure as failure:
                reports.refused(ids.origin_in(headers), "direct", failure)
                status = 403
                document = {"error": failure.text}
        else:
            advice = "this is the gRPC port; HTTP has a port of its own, by default 8080"
            status, document = self._health.answer(path) or (404, {"error": advice})
        _answer_and_close(self.engine, transport, status, document)
        return None

    def _upgrade(self, transport: Any, peer: Peer, headers: Mapping[str, str]) -> DirectConnection:
        key = key_of(headers.get("authorization", ""))
        self._keys.check(INFERENCE, key)
        self._listeners.trust(peer)
        no_sharing = self._why_no_sharing(headers.get(frames.SEGMENT_HEADER, ""))
        welcome = {
            "connection": "Upgrade",
            "upgrade": frames.UPGRADE,
            frames.MAX_REQUEST_HEADER: str(self._models.max_request),
            **({frames.NO_SHARING_HEADER: no_sharing} if no_sharing else {}),
        }
        transport.write(_response_head(self.engine, 101, welcome))
        connection = DirectConnection(
            transport, self._models, self._keys, key, not no_sharing, self.connections
        )
        transport.set_protocol(connection)
        if self.is_closed:
            connection.retire()
        return connection

    def _why_no_sharing(self, segment: str) -> str | None:
        if self._models.config.no_sharing:
            return self._models.config.no_sharing
        match = _REFERENCE.fullmatch(segment)
        is_in_reach = match and can_attach(Reference(int(match[1]), int(match[2]), match[3]))
        return None if is_in_reach else OUT_OF_REACH


class _Opening(asyncio.BufferedProtocol):
    """A connection until its protocol is known."""

    def __init__(self, port: Port, peer: Peer) -> None:
        self._port = port
        self._peer = peer
        self._buffer = bytearray(_MAX_HEAD_BYTES)
        self._filled = 0

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._timer = asyncio.get_running_loop().call_later(_OPENING_S, self._time_out)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()

    def get_buffer(self, size_hint: int) -> memoryview:
        return memoryview(self._buffer)[self._filled % _MAX_HEAD_BYTES :]

    def buffer_updated(self, count: int) -> None:
        if self._transport.is_closing():
            return
        is_first = not self._filled
        self._filled += count
        start = bytes(self._buffer[: self._filled])
        if start.startswith(_HTTP2_START):
            self._timer.cancel()
            self._port.relays.adopt(self._transport, self._peer, start)
        # Not after every read, or a head sent byte by byte would be parsed thousands of times.
        elif is_first or _END_OF_HEAD in start or self._filled == _MAX_HEAD_BYTES:
            self._answer(start)

    def _answer(self, start: bytes) -> None:
        head, end, rest = start.partition(_END_OF_HEAD)
        try:
            if (request := read_head(head + end)) is None and end:
                raise ValueError(_NO_REQUEST)
        except ValueError as error:
            _answer_and_close(self._port.engine, self._transport, 400, {"error": str(error)})
            return
        if request and (connection := self._port.answer(self._transport, self._peer, *request)):
            self._timer.cancel()
            if rest:  # the caller has sent its first call without waiting
                connection.get_buffer(len(rest))[: len(rest)] = rest
                connection.buffer_updated(len(rest))

    def _time_out(self) -> None:
        if not self._transport.is_closing():
            text = f"expected gRPC or the whole head of a request within {_OPENING_S:g} s"
            _answer_and_close(self._port.engine, self._transport, 408, {"error": text})


class _Head:
    """Collects what httptools parses."""

    is_whole = False
    url = b""

    def __init__(self) -> None:
        self.headers: dict[str, str] = {}

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        self.is_whole = True


def read_head(start: bytes) -> tuple[str, dict[str, str]] | None:
    """An HTTP request's path and headers, or None if more has to come. Raises ValueError."""
    head = _Head()
    try:
        with contextlib.suppress(httptools.HttpParserUpgrade):
            httptools.HttpRequestParser(head).feed_data(start)
    except httptools.HttpParserError:
        if not head.is_whole:
            raise ValueError(_NO_REQUEST) from None
    if head.is_whole:
        return urllib.parse.unquote(head.url.decode("latin-1").partition("?")[0]), head.headers
    if len(start) >= _MAX_HEAD_BYTES:
        raise ValueError(f"expected a request's head to take under {_MAX_HEAD_BYTES:,} bytes")
    return None


def _answer_and_close(
    engine: str, transport: Any, status: int, document: Mapping[str, Any]
) -> None:
    body = json.dumps(document).encode()
    headers = {"content-type": "application/json", "content-length": str(len(body))}
    transport.write(_response_head(engine, status, {**headers, "connection": "close"}) + body)
    transport.close()


def _response_head(engine: str, status: int, headers: Mapping[str, str]) -> bytes:
    lines = [f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}"]
    lines += [f"{name}: {text}" for name, text in headers.items()]
    return "\r\n".join([*lines, f"{frames.ENGINE_HEADER}: {engine}", "", ""]).encode()
