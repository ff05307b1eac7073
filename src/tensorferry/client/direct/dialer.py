"""Opens connections to one replica's workers, and authenticates the workers."""

from __future__ import annotations

import errno
import functools
import os
import socket
import ssl
import sys
import time
from pathlib import Path
from typing import Any

from tensorferry import sockets
from tensorferry.client.direct.connection import Connection
from tensorferry.client.direct.holder import Reach
from tensorferry.client.retries import Declined, Unreachable
from tensorferry.client.runtimes import Asyncio, Runtime
from tensorferry.protocol import frames, leases

_CONNECT_S = 0.3
_GREETING_S = 0.5  # a worker answers only between two batches
_PARTIAL_CHAIN = 0x80000  # as gRPC does, trust a listed certificate even if it is no root


class Dialer:
    """`credentials` are the client's, and `server_name` is the name the certificate must have."""

    def __init__(self, runtime: Runtime, reach: Reach, credentials: Any, server_name: str) -> None:
        self.reach, self.is_async = reach, isinstance(runtime, Asyncio)
        self._runtime, self._credentials, self._server_name = runtime, credentials, server_name

    async def dial(
        self, lease: leases.Lease, worker: leases.Worker, allocate: frames.Allocate, deadline: float
    ) -> Connection:
        """Raises `Unreachable`, `Declined`, socket.timeout if the worker is busy, or OSError."""
        connection = await self._connect(lease, worker, allocate, deadline)
        try:
            connection.deadline = min(deadline, time.monotonic() + _GREETING_S)
            if self.reach.uses_tls:
                await connection.start_tls(self._tls, self._server_name)
            if await connection.greet(leases.Handshake(lease.token, worker.name)):
                return connection
            raise Declined("the lease has expired")
        except BaseException as error:
            connection.close()
            if isinstance(error, (ConnectionError, ssl.SSLEOFError)):  # too many connections
                raise socket.timeout from None
            if isinstance(error, OSError) and not isinstance(error, socket.timeout):
                why = f"the greeting of a worker at {self.reach.host} failed: {error.strerror}"
                raise Unreachable([worker], why) from None
            raise

    async def _connect(
        self, lease: leases.Lease, worker: leases.Worker, allocate: frames.Allocate, deadline: float
    ) -> Connection:
        why, dead = "the server is on another host, and opens no direct ports", [worker]
        async for family, address in self._addresses(worker):
            try:
                connection = Connection(family, self._runtime, allocate)
            except OSError as error:
                if error.errno == errno.EAFNOSUPPORT:
                    continue
                raise
            try:
                connection.deadline = min(deadline, time.monotonic() + _CONNECT_S)
                await connection.connect(address)
                return connection
            except BaseException as error:
                connection.close()
                if not isinstance(error, OSError) or time.monotonic() >= deadline:
                    raise
                if isinstance(error, BlockingIOError):  # the Unix socket's backlog is full
                    raise socket.timeout from None
                if worker.port:
                    cause = error.strerror or "there is no answer"
                    why = f"cannot connect to {self.reach.host} port {worker.port}: {cause}"
                if isinstance(error, socket.timeout):  # probably a firewall, blocking every worker
                    dead = list(lease.workers)
        raise Unreachable(dead, why)

    async def _addresses(self, worker: leases.Worker) -> Any:
        if self.reach.may_be_local and sys.platform == "linux":
            yield socket.AF_UNIX, sockets.local_address(worker.name)
        if worker.port and self.reach.host:
            for family, _, _, _, address in await self._runtime.look_up(self.reach.host):
                yield family, (address[0], worker.port, *address[2:])

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= _PARTIAL_CHAIN
        if isinstance(self._credentials, (str, os.PathLike)):
            context.load_verify_locations(Path(self._credentials).expanduser())
        else:
            context.load_default_certs()
        return context
