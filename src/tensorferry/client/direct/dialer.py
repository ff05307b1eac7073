"""Opens connections to one server, and finds out whether it is a native server."""

from __future__ import annotations

import contextlib
import errno
import http
import re
import socket
import sys
import time
from collections.abc import AsyncIterator, Mapping

from tensorferry.client import statuses
from tensorferry.client.addresses import Peer
from tensorferry.client.call import Call
from tensorferry.client.direct.connection import Connection
from tensorferry.client.loopback import torchserve_at
from tensorferry.client.retries import RetryNow, Silent
from tensorferry.client.runtimes import Runtime
from tensorferry.client.tls import Tls
from tensorferry.errors import Unauthorized, printable
from tensorferry.protocol import frames, ids

_CONNECT_S = 20.0  # as long as gRPC waits
_WITH_REPLICAS_S = 2.0
_STATUS_LINE = re.compile(r"HTTP/1\.[01] ([0-9]{3})")
_HTTP2_SETTINGS = re.compile(rb"...\x04.\0\0\0\0", re.DOTALL)


class NotOffered(Exception):
    """There is no direct protocol here. Unless that `is_certain`, the server may just be down."""

    def __init__(self, why: str, *, is_certain: bool = True) -> None:
        super().__init__(why)
        self.is_certain = is_certain


class Dialer:
    """Its methods raise `NotOffered`, or an error for the call."""

    def __init__(self, runtime: Runtime, peer: Peer, tls: Tls) -> None:
        self._runtime = runtime
        self._peer = peer
        self._tls = tls
        self.address = peer.address
        self.engine = ""  # when it last answered, if the native front did
        self.dialing: set[Connection] = set()

    @property
    def server(self) -> str:
        """Its name in an error."""
        return statuses.server_at(self.address, self.engine)

    async def upgrade(self, call: Call, allocate: frames.Allocate, segment: str) -> Connection:
        """`segment` names one of ours, for a server on this host to try."""
        auth = self._peer.auth
        key = await auth.metadata()
        async with self._connected(call, allocate) as connection:
            headers = {"connection": "Upgrade", "upgrade": frames.UPGRADE, **dict(key)}
            headers[ids.HEADER] = call.id  # for the server's log, if it refuses the key
            if segment and connection.is_local():
                headers[frames.SEGMENT_HEADER] = segment
            status, answer = await self._ask(connection, frames.PATH, headers)
            if status == http.HTTPStatus.SWITCHING_PROTOCOLS:
                size = answer.get(frames.MAX_REQUEST_HEADER, "")
                connection.max_request = int(size) if size.isdecimal() else 0
                connection.no_sharing = answer.get(frames.NO_SHARING_HEADER)
                return connection
            connection.close()
        if status == http.HTTPStatus.NOT_IMPLEMENTED:
            raise NotOffered("the server has turned it off with --no-direct")
        if status != http.HTTPStatus.FORBIDDEN:
            raise NotOffered(f"{self.address} answers with status {status}; is it the gRPC port?")
        has_new_key = await auth.has_new_key(key, self._runtime)
        if auth.lacks_descriptors:
            raise statuses.out_of_descriptors(self.address)
        error = Unauthorized(f"{self.server} refused the call: {auth.advice()}")
        raise RetryNow(error) if has_new_key else error

    async def status_of(self, call: Call, path: str) -> int:
        async with self._connected(call, lambda _: None) as connection:
            with contextlib.closing(connection):
                return (await self._ask(connection, path, {}))[0]

    @contextlib.asynccontextmanager
    async def _connected(self, call: Call, allocate: frames.Allocate) -> AsyncIterator[Connection]:
        connection = self._new_connection(allocate)
        is_connected = False
        longest = _WITH_REPLICAS_S if call.has_replicas else _CONNECT_S
        connection.deadline = min(call.deadline, time.monotonic() + longest)
        self.dialing.add(connection)
        call.on_cancel = connection.interrupt
        try:
            call.raise_if_cancelled()
            await connection.connect(self._peer.endpoint)
            is_connected = True
            if call.has_replicas:  # so that another still has time to answer
                connection.end_on_silence()
            if self._tls.is_on:
                await connection.start_tls(self._tls.context, self._peer.server_name)
            yield connection
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            call.raise_if_cancelled()
            if call.left() <= 0:
                raise call.timed_out() from None
            if isinstance(error, socket.timeout):
                raise Silent(
                    *statuses.unreachable(self.address, "It does not answer").args
                ) from None
            if not is_connected:
                raise statuses.unreachable(self.address, str(error.strerror)) from None
            raise self._failed(error) from None
        finally:
            call.on_cancel = None
            self.dialing.discard(connection)

    def _failed(self, error: OSError) -> NotOffered:
        """A gRPC server may hang up on HTTP/1.1, and so does a balancer with no server."""
        cause = f"The connection failed: {error.strerror or error}"
        if self._tls.is_on:
            return NotOffered(statuses.tls_failed(self.address, cause), is_certain=False)
        return NotOffered(str(statuses.unreachable(self.address, cause)), is_certain=False)

    def _new_connection(self, allocate: frames.Allocate) -> Connection:
        if sys.platform == "win32":
            raise NotOffered("it does not work on Windows")
        if self._tls.is_only_for_grpc:
            raise NotOffered("with TLS it needs credentials= to be a file or True")
        if (endpoint := self._peer.endpoint) is None:
            raise NotOffered("the address does not name one server, or leads through an HTTP proxy")
        # Without TLS, TorchServe would log a stack trace for our request.
        may_ask_proc = self._peer.loopback and not self.engine and not self._tls.is_on
        if may_ask_proc and torchserve_at(endpoint):
            raise self._not_native(is_certain=True)
        family = socket.AF_INET6 if ":" in endpoint.ip else socket.AF_INET
        try:
            return Connection(family, self._runtime, allocate)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise statuses.out_of_descriptors(self.address) from None
            raise statuses.unreachable(self.address, str(error.strerror)) from None

    async def _ask(
        self, connection: Connection, path: str, headers: Mapping[str, str]
    ) -> tuple[int, dict[str, str]]:
        """A native server's status and headers."""
        lines = [f"GET {path} HTTP/1.1", f"host: {printable(self._peer.authority)}"]
        lines += [f"{name}: {text}" for name, text in headers.items()]
        await connection.send([memoryview("\r\n".join([*lines, "", ""]).encode())])
        head = await connection.receive_head()
        first, *rest = head.decode("latin-1").split("\r\n")
        pairs = (line.partition(":") for line in rest)
        answer = {name.lower(): printable(text.strip()) for name, _, text in pairs}
        status = _STATUS_LINE.match(first)
        self.engine = answer.get(frames.ENGINE_HEADER, "")
        if not status or not self.engine:
            raise self._not_native(is_certain=bool(_HTTP2_SETTINGS.match(head)))
        return int(status[1]), answer

    def _not_native(self, *, is_certain: bool) -> NotOffered:
        return NotOffered(
            f"{self.address} is not a native server, or is behind a proxy that passes only gRPC",
            is_certain=is_certain,
        )
