"""The server behind each HTTP port. uvicorn speaks the protocol."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import httptools
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from tensorferry.engines.native import config as native
from tensorferry.engines.native.management.api import as_failure
from tensorferry.engines.native.ports.listeners import Peer
from tensorferry.errors import Error
from tensorferry.front import http
from tensorferry.protocol import frames

Route = Callable[[Request, Send], Awaitable["Response | None"]]

_MAX_HEAD_BYTES = 2**16
_MAX_PIPELINED = 32  # requests that wait behind another on its connection
_KEEP_ALIVE_S = 75  # longer than a balancer's usual 60, so that it hangs up first
_LINGER_S = 5  # for the rest of a refused request to arrive


class HttpServer:
    def __init__(
        self,
        route: Route,
        engine: str,
        config: native.Config,
        aliases: Mapping[tuple[str, str], str] = {},
    ) -> None:
        self._route = route
        self._engine = engine
        self._aliases = aliases
        self._config = config
        self._uvicorn = uvicorn.Config(
            self._answer,
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._state = ServerState()
        self._state.default_headers = [(frames.ENGINE_HEADER.encode(), engine.encode())]
        usual = {"cache-control": "no-store", **config.cors}
        self._usual_headers = {name.encode(): text.encode() for name, text in usual.items()}

    @property
    def is_busy(self) -> bool:
        transports = (connection.transport for connection in self._state.connections)
        return bool(self._state.tasks) or any(t.get_write_buffer_size() for t in transports)

    def protocol_for(self, peer: Peer) -> asyncio.BaseProtocol:
        connection = _Connection(self._uvicorn, self._state, {})
        connection.ends_at = time.monotonic() + self._config.connection_age
        return connection

    def retire_connections(self) -> None:
        """Each ends with its next response. Closing an idle one could cut a request on its way."""
        for connection in self._state.connections:
            assert isinstance(connection, _Connection)
            connection.ends_at = 0

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._aliases:
            scope["path"] = self._aliases.get((scope["method"], scope["path"]), scope["path"])
        exchange = _Exchange(receive, send, self._usual_headers)
        request = Request(scope, exchange.receive)
        try:
            if self._config.cors and _is_preflight(request):
                response: Response | None = Response()  # a browser asks this without the key
            else:
                response = await self._route(request, exchange.send)
        except Error as error:
            response = http.write_failure(as_failure(error), self._engine)
        except ClientDisconnect:
            return
        if response:
            await response(scope, exchange.receive, exchange.send)


class _Exchange:
    """One request and its response. `usual_headers` are added unless the handler has set them."""

    def __init__(self, receive: Receive, send: Send, usual_headers: dict[bytes, bytes]) -> None:
        self._receive = receive
        self._send = send
        self._usual_headers = usual_headers
        self._is_read = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = self._usual_headers | dict(message["headers"])
            message = {**message, "headers": list(headers.items())}
        elif not self._is_read and not message.get("more_body"):
            # Hanging up on a caller that is still sending would lose it this response.
            await self._send({**message, "more_body": True})
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._skip_body(), _LINGER_S)
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _skip_body(self) -> None:
        while not self._is_read:
            await self.receive()


class _HeadWithBody:
    """A transport for one response. uvicorn writes its head apart, which wakes the caller twice."""

    _head: bytes | None = None

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.close = transport.close

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        elif self._head and data:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:  # asyncio's own writelines fails on empty parts
            self._transport.write(self._head or data)
            self._head = b""


class _Connection(HttpToolsProtocol):
    """Adds a limit on a request's head, and an age after which the connection ends.

    It also ignores offers to upgrade, which Java's HttpClient makes with every request. The parser
    would take such a request's body for the start of the new protocol.
    """

    ends_at = 0.0
    _head_bytes = 0  # since the last progress in a request
    _unanswered: tuple[Any, ...] = ()  # uvicorn's cycle for each request

    def connection_lost(self, error: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the newest
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._refuse("expected an HTTP/1.1 request")
        if self._head_bytes > _MAX_HEAD_BYTES:
            self._refuse(f"expected a head of at most {_MAX_HEAD_BYTES:,} bytes")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= _MAX_PIPELINED:
            self.transport.abort()
            raise httptools.HttpParserError  # which stops the parser
        super().on_headers_complete()
        if self.scope["method"] != "HEAD" and not self.expect_100_continue:
            self.cycle.transport = _HeadWithBody(self.transport)  # type: ignore[assignment]
        earlier = (cycle for cycle in self._unanswered if not cycle.response_complete)
        self._unanswered = (*earlier, self.cycle)
        if time.monotonic() > self.ends_at:
            self.cycle.keep_alive = False

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        # uvicorn gathers a body in a bytearray and copies it out again. Most parts come alone,
        # and adding one to empty bytes copies nothing.
        cycle: Any = self.cycle
        if not cycle.body:
            cycle.body = b""
        elif type(cycle.body) is bytes:
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    def _refuse(self, why: str) -> None:
        if not self.transport.is_closing():
            self.send_400_response(why)

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method()
        if method == b"CONNECT":  # which is an upgrade whatever its headers say
            raise httptools.HttpParserError
        start = b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())
        lines = [name + b": " + text for name, text in self.headers if name != b"upgrade"]
        return b"\r\n".join([start, *lines, b"", b""])


def _is_preflight(request: Request) -> bool:
    return request.method == "OPTIONS" and "access-control-request-method" in request.headers
