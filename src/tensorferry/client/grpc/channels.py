"""A client's gRPC channels, once blocking and once for asyncio."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple, Optional, Union

import grpc

from tensorferry.client.grpc import envelope, forks
from tensorferry.client.runtimes import Asyncio, Blocking, Runtime
from tensorferry.errors import Error, Unavailable

Credentials = Union[grpc.ChannelCredentials, str, os.PathLike[str], bool, None]
Patience = Callable[[], Optional[float]]

_inherited: list[object] = []  # closing or freeing these would disturb the parent's connections


class Target(NamedTuple):
    """What a gRPC channel is made from."""

    uri: str
    options: tuple[tuple[str, Any], ...]


class _Channel(NamedTuple):
    channel: Any
    unary: Any
    streaming: Any


class Channels:
    """The blocking ones. Each is made on first use, and anew after a fork."""

    runtime: Runtime = Blocking()
    _grpc: Any = grpc

    def __init__(self, credentials: Credentials) -> None:
        if isinstance(credentials, (str, os.PathLike)):
            credentials = grpc.ssl_channel_credentials(_certificates_in(Path(credentials)))
        elif isinstance(credentials, bool):
            credentials = grpc.ssl_channel_credentials() if credentials else None
        self._credentials = credentials
        self.is_secure = credentials is not None
        self._channels: dict[Target, _Channel] = {}
        self._generation = forks.generation
        self._lock = threading.Lock()
        self.closed = False

    async def call(self, target: Target, request: bytes, **how: Any) -> bytes:
        forks.inside_grpc.add(flight := object())
        try:
            response: bytes = self._channel(target).unary(request, **how)
            return response
        finally:
            forks.inside_grpc.discard(flight)

    async def stream(
        self, target: Target, request: bytes, patience: Patience, **how: Any
    ) -> AsyncGenerator[bytes, None]:
        """Raises TimeoutError if a response takes longer than `patience` says just then."""
        forks.inside_grpc.add(flight := object())
        responses = None
        try:
            responses = self._channel(target).streaming(request, **how)
            while (response := _next_within(responses, patience())) is not None:
                yield response
                forks.check()
        finally:
            if responses is not None and self._generation == forks.generation:
                responses.cancel()
            forks.inside_grpc.discard(flight)

    async def disconnect(self, target: Target) -> None:
        self._leave_inherited()
        if made := self._channels.pop(target, None):
            await self._close(made.channel)

    async def close(self) -> None:
        self._leave_inherited()
        with self._lock:
            self.closed = True
        for target in list(self._channels):
            await self.disconnect(target)

    async def _close(self, channel: Any) -> None:
        channel.close()

    def _channel(self, target: Target) -> _Channel:
        self._leave_inherited()
        return self._channels.get(target) or self._connect(target)

    def _connect(self, target: Target) -> _Channel:
        forks.before_connecting(with_asyncio=self._grpc is grpc.aio)
        with self._lock:
            if self.closed:
                raise Unavailable("the client has been closed")
            if target not in self._channels:
                if self._credentials is None:
                    made = self._grpc.insecure_channel(target.uri, target.options)
                else:
                    made = self._grpc.secure_channel(target.uri, self._credentials, target.options)
                self._channels[target] = _Channel(
                    made,
                    made.unary_unary(f"{envelope.SERVICE}/Predictions"),
                    made.unary_stream(f"{envelope.SERVICE}/StreamPredictions"),
                )
            return self._channels[target]

    def _leave_inherited(self) -> None:
        if self._generation != forks.generation:
            _inherited.append(self._channels)
            self._channels, self._lock, self._generation = {}, threading.Lock(), forks.generation


class AsyncChannels(Channels):
    runtime = Asyncio()
    _grpc = grpc.aio
    _loop: asyncio.AbstractEventLoop | None = None

    async def call(self, target: Target, request: bytes, **how: Any) -> bytes:
        call = self._channel(target).unary(request, **how)
        try:
            response: bytes = await _within(call, None)
        finally:
            call.cancel()
        return response

    async def stream(
        self, target: Target, request: bytes, patience: Patience, **how: Any
    ) -> AsyncGenerator[bytes, None]:
        call = self._channel(target).streaming(request, **how)
        try:
            while (response := await _within(call.read(), patience())) is not grpc.aio.EOF:
                yield response
        finally:
            call.cancel()

    async def _close(self, channel: Any) -> None:
        await channel.close()

    def _channel(self, target: Target) -> _Channel:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:  # a channel belongs to the loop that it was made in
            forks.check()
            if self._loop and not self._loop.is_closed() and self._generation == forks.generation:
                raise Error("an AsyncClient serves one event loop; make one for each")
            self._leave_inherited()
            self._loop, self._channels = loop, {}
        return super()._channel(target)


def _next_within(responses: Any, seconds: float | None) -> bytes | None:
    if seconds is None:
        return next(responses, None)
    rang: list[bool] = []

    def ring() -> None:
        rang.append(True)
        responses.cancel()

    alarm = threading.Timer(seconds, ring)
    alarm.daemon = True
    alarm.start()
    try:
        return next(responses, None)
    except grpc.RpcError:
        if rang:
            raise TimeoutError from None
        raise
    finally:
        alarm.cancel()


async def _within(response: Awaitable[Any], seconds: float | None) -> Any:
    """In a task of its own: gRPC reports a closed channel as a cancellation, which is not ours."""
    task = asyncio.ensure_future(response)
    try:
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise TimeoutError
        if task.cancelled():
            raise Unavailable("the client has been closed")
        return task.result()
    finally:
        task.cancel()


def _certificates_in(path: Path) -> bytes:
    try:
        text = path.expanduser().read_bytes()
    except OSError as error:
        raise Error(f"cannot read the certificates in {path}: {error.strerror}") from None
    if b"-----BEGIN CERTIFICATE-----" not in text:
        raise Error(f"expected {path} to hold PEM certificates (-----BEGIN CERTIFICATE-----)")
    return text
