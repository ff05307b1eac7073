"""All of a client's I/O, once blocking and once for asyncio.

Everything above this is written once, as coroutines. The blocking transport's methods block and
never suspend, so `run_now` can take such a coroutine to its end without an event loop.
"""

import asyncio
import os
import socket
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import grpc

from tensorferry.client.grpc import envelope, forks
from tensorferry.errors import Error, Unavailable

T = TypeVar("T")
Credentials = grpc.ChannelCredentials | str | os.PathLike[str] | bool | None
Patience = Callable[[], float | None]
Work = Callable[[], Coroutine[Any, Any, Any]]

_inherited: list[object] = []  # closing or freeing these would disturb the parent's connections


class Target(NamedTuple):
    """What a gRPC channel is made from."""

    uri: str
    options: tuple[tuple[str, Any], ...]


class _Channel(NamedTuple):
    channel: Any
    unary: Any
    streaming: Any


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    coroutine.close()
    raise TypeError("a blocking Client cannot wait for a coroutine; use AsyncClient")


class Transport:
    """The blocking one. Channels are made on first use, and anew after a fork."""

    _grpc: Any = grpc

    def __init__(self, credentials: Credentials) -> None:
        if isinstance(credentials, str | os.PathLike):
            credentials = grpc.ssl_channel_credentials(_certificates_in(Path(credentials)))
        elif isinstance(credentials, bool):
            credentials = grpc.ssl_channel_credentials() if credentials else None
        self._credentials = credentials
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

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def look_up(self, host: str) -> list[Any]:
        return socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)

    def start(self, work: Work) -> Any:
        """Run the work meanwhile, and give its future."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(run_now(work()))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run).start()
        return future

    async def result_of(self, future: Any) -> Any:
        return future.result()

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


class AsyncTransport(Transport):
    _grpc = grpc.aio
    _loop: asyncio.AbstractEventLoop | None = None

    async def call(self, target: Target, request: bytes, **how: Any) -> bytes:
        try:
            response: bytes = await self._channel(target).unary(request, **how)
        except asyncio.CancelledError:
            _blame_closing()
            raise
        return response

    async def stream(
        self, target: Target, request: bytes, patience: Patience, **how: Any
    ) -> AsyncGenerator[bytes, None]:
        call = self._channel(target).streaming(request, **how)
        try:
            while True:
                async with asyncio.timeout(patience()):
                    response = await call.read()
                if response is grpc.aio.EOF:
                    return
                yield response
        except asyncio.CancelledError:
            _blame_closing()
            raise
        finally:
            call.cancel()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def look_up(self, host: str) -> list[Any]:
        return await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)

    def start(self, work: Work) -> Any:
        return asyncio.create_task(work())

    async def result_of(self, future: Any) -> Any:
        return await future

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


def _blame_closing() -> None:
    """gRPC reports a closed channel as a cancellation, which would end the caller's task."""
    task = asyncio.current_task()
    if task and not task.cancelling():
        raise Unavailable("the client has been closed") from None


def _certificates_in(path: Path) -> bytes:
    try:
        text = path.expanduser().read_bytes()
    except OSError as error:
        raise Error(f"cannot read the certificates in {path}: {error.strerror}") from None
    if b"-----BEGIN CERTIFICATE-----" not in text:
        raise Error(f"expected {path} to hold PEM certificates (-----BEGIN CERTIFICATE-----)")
    return text
