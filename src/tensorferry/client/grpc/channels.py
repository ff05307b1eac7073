"""A client's gRPC channels, in a blocking version and an asyncio version.

A cancelled call's RPC is not reset while other calls share its connection. If a reset arrives
while the reply is half written, TorchServe's Netty drops the connection with all its calls.
A reset would not spare the server the work, either. Only a stream of values is always reset, as
nothing else stops its worker.

A firewall or a NAT can drop a connection without telling either end, and gRPC takes minutes to
notice. So a channel on which a call has timed out is retired: new calls get a new channel, and the
old one closes when its last call ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, Optional

import grpc

from tensorferry.client.addresses import Target
from tensorferry.client.call import Call
from tensorferry.client.grpc import envelope, forks
from tensorferry.client.runtimes import Asyncio, Blocking, Runtime
from tensorferry.client.tls import Tls
from tensorferry.errors import Error, Unavailable

SecondsLeft = Callable[[], Optional[float]]

_MAX_ABANDONED = 128  # more than TorchServe queues, so only a server that hangs gets this far
_LEAVE_S = 1.0  # for threads to return from a closed channel
_LEAVE_POLL_S = 0.001
_CONNECT_S = 2.0
_SENDING = 1  # gRPC's number for the operation that sends a message

_inherited: list[object] = []  # closing or freeing these would disturb the parent's connections


@dataclass(eq=False)
class _Channel:
    target: Target
    channel: Any
    unary: Any
    streaming: Any
    made_at: float
    answered_at: float = 0.0
    rpcs: int = 0  # in flight; counted only for asyncio

    def may_be_connecting(self) -> bool:
        """Replacing such a channel could keep calls with a short timeout from ever connecting."""
        return not self.answered_at and time.monotonic() < self.made_at + _CONNECT_S


class Channels:
    """Blocking channels. Each is made on first use, and made again after a fork."""

    runtime: Runtime = Blocking()
    _grpc: Any = grpc

    def __init__(self, tls: Tls) -> None:
        self._credentials = tls.for_grpc()
        self._channels: dict[Target, _Channel] = {}
        self._retired: set[_Channel] = set()
        self._in_flight: dict[Call, _Channel] = {}
        self._generation = forks.generation
        self._lock = threading.Lock()
        self.closed = False

    async def call(self, target: Target, request: bytes, *, call: Call, **how: Any) -> bytes:
        with self._using(target, call) as channel:
            response: bytes = channel.unary(request, **how)
            channel.answered_at = time.monotonic()
            return response

    async def stream(
        self,
        target: Target,
        request: bytes,
        seconds_left: SecondsLeft,
        *,
        call: Call,
        is_endless: bool,
        **how: Any,
    ) -> AsyncGenerator[bytes, None]:
        """Raises TimeoutError if a response takes longer than `seconds_left()` allows.

        `is_endless` says that the stream may go on until it is reset.
        """
        with self._using(target, call) as channel:
            responses = channel.streaming(request, **how)
            generation = forks.generation
            try:
                while (response := _next_within(responses, seconds_left())) is not None:
                    channel.answered_at = time.monotonic()
                    yield response
                    forks.check()
            except GeneratorExit:
                if generation == forks.generation:
                    _end_stream(responses)
                raise
            finally:
                if generation == forks.generation:
                    responses.cancel()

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
        for made in self._retired.copy():
            await self._close(made.channel)
        self._retired.clear()

    async def _close(self, channel: Any) -> None:
        channel.close()

    @contextlib.contextmanager
    def _using(self, target: Target, call: Call) -> Iterator[_Channel]:
        self._leave_inherited()
        forks.inside_grpc.add(flight := object())
        made = None
        try:
            # Another thread may retire the channel, and close it unless it sees this call.
            while made is None or self._channels.get(target) is not made:
                made = self._in_flight[call] = self._channel(target)
            call.on_cancel = functools.partial(self._close_if_abandoned, made)
            call.raise_if_cancelled()
            yield made
        except (grpc.RpcError, TimeoutError) as error:
            if made and _is_timeout(error):
                self._suspect(made)
            raise
        finally:
            call.on_cancel = None
            forks.inside_grpc.discard(flight)
            self._in_flight.pop(call, None)
            if made and (self._in_flight or self._retired):  # this may have been its last live call
                self._close_if_abandoned(made)

    def _suspect(self, made: _Channel) -> None:
        if not made.may_be_connecting():
            self._retire(made)

    def _retire(self, made: _Channel) -> None:
        is_current = self._channels.get(made.target) is made
        if is_current and (current := self._channels.pop(made.target, None)):
            self._retired.add(current)

    def _close_if_abandoned(self, made: _Channel) -> None:
        """Close the channel if all its calls are cancelled, which unblocks their threads.

        This takes no lock, as the garbage collector may end a `map` inside any code.
        """
        self._leave_inherited()
        calls = self._calls_on(made)
        if calls and all(call.is_cancelled for call in calls):
            self._retire(made)
        self._close_retired()

    def _close_retired(self) -> None:
        for made in self._retired.copy():
            calls = self._calls_on(made)
            if not all(call.is_cancelled for call in calls):
                continue
            try:
                self._retired.remove(made)
            except KeyError:  # another thread is closing it
                continue
            made.channel.close()
            deadline = time.monotonic() + _LEAVE_S  # a fork is safe only once they have left gRPC
            while any(call in self._in_flight for call in calls) and time.monotonic() < deadline:
                time.sleep(_LEAVE_POLL_S)

    def _calls_on(self, made: _Channel) -> list[Call]:
        return [call for call, used in self._in_flight.copy().items() if used is made]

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
                    target,
                    made,
                    made.unary_unary(f"{envelope.SERVICE}/Predictions"),
                    made.unary_stream(f"{envelope.SERVICE}/StreamPredictions"),
                    time.monotonic(),
                )
            return self._channels[target]

    def _leave_inherited(self) -> None:
        if self._generation != forks.generation:
            _inherited.append((self._channels, self._retired))
            self._in_flight = {}
            self._retired = set()
            self._channels = {}
            self._lock = threading.Lock()
            self._generation = forks.generation


class AsyncChannels(Channels):
    runtime = Asyncio()
    _grpc = grpc.aio
    _loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, tls: Tls) -> None:
        super().__init__(tls)
        self._abandoned: dict[asyncio.Future[None], None] = {}  # oldest first
        self._closing: dict[_Channel, asyncio.Future[None]] = {}

    async def call(self, target: Target, request: bytes, *, call: Call, **how: Any) -> bytes:
        call.raise_if_cancelled()
        made = self._channel(target)
        began = time.monotonic()
        waiting = asyncio.ensure_future(made.unary(request, **how))
        self._hold(made, waiting)
        try:
            response: bytes = await _within(waiting, None)
        except asyncio.CancelledError:
            self._left_waiting(made, began)
            self._abandon(_discard_response(waiting))
            raise
        made.answered_at = time.monotonic()
        return response

    async def stream(
        self,
        target: Target,
        request: bytes,
        seconds_left: SecondsLeft,
        *,
        call: Call,
        is_endless: bool,
        **how: Any,
    ) -> AsyncGenerator[bytes, None]:
        call.raise_if_cancelled()
        made = self._channel(target)
        rpc = made.streaming(request, **how)
        is_abandoned = False
        made.rpcs += 1
        try:
            while True:
                reading = asyncio.ensure_future(rpc.read())
                began = time.monotonic()
                if (response := await _within(reading, seconds_left())) is grpc.aio.EOF:
                    return
                made.answered_at = time.monotonic()
                yield response
        except (grpc.RpcError, TimeoutError) as error:
            if _is_timeout(error):
                self._suspect(made)
            raise
        except asyncio.CancelledError:
            self._left_waiting(made, began)
            if not is_endless:
                is_abandoned = True
                self._hold(made, self._abandon(_discard_responses(reading, rpc)))
            raise
        finally:
            if not is_abandoned:
                rpc.cancel()
                reading.cancel()
            self._release(made)

    def _left_waiting(self, made: _Channel, began: float) -> None:
        """`asyncio.wait_for` times a call out by cancelling it."""
        if made.answered_at < began:
            self._suspect(made)

    def _hold(self, made: _Channel, rpc: asyncio.Future[Any]) -> None:
        """Keep the channel open until the RPC ends."""

        def ended(rpc: asyncio.Future[Any]) -> None:
            if not rpc.cancelled() and _is_timeout(rpc.exception()):
                self._suspect(made)
            self._release(made)

        made.rpcs += 1
        rpc.add_done_callback(ended)

    def _release(self, made: _Channel) -> None:
        made.rpcs -= 1
        self._close_retired()

    def _close_retired(self) -> None:
        async def close(made: _Channel) -> None:
            await made.channel.close()
            self._retired.discard(made)
            del self._closing[made]

        for made in self._retired:
            if not made.rpcs and made not in self._closing:
                self._closing[made] = asyncio.ensure_future(close(made))

    def _abandon(self, ending: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        """Let an RPC run to its end or its deadline. Cancelling it would also leak memory."""
        task = asyncio.ensure_future(ending)
        self._abandoned[task] = None
        task.add_done_callback(lambda _: self._abandoned.pop(task, None))
        if len(self._abandoned) > _MAX_ABANDONED:
            oldest = next(iter(self._abandoned))
            del self._abandoned[oldest]
            oldest.cancel()
        return task

    async def _close(self, channel: Any) -> None:
        await channel.close()

    def _channel(self, target: Target) -> _Channel:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:  # a channel belongs to the loop that it was made in
            forks.check()
            if self._loop and not self._loop.is_closed() and self._generation == forks.generation:
                raise Error("an AsyncClient serves one event loop; make one for each")
            self._leave_inherited()
            self._loop = loop
            self._channels = {}
            self._abandoned = {}
            self._retired = set()
            self._closing = {}
        return super()._channel(target)


def _is_timeout(error: BaseException | None) -> bool:
    if isinstance(error, grpc.RpcError):
        return error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    return isinstance(error, TimeoutError)


def _end_stream(responses: Any) -> None:
    """gRPC keeps a cancelled stream, and its connection, until its last events have been read.

    No public method reads them. A send that is still due could take minutes on a dead connection.
    Not for a stream whose read was interrupted by a signal: gRPC has freed that one already.
    """
    responses.cancel()
    if hasattr(responses, "_consume_next_event"):
        due = responses._state.due
        while due and _SENDING not in due:
            responses._consume_next_event()


def _next_within(responses: Any, seconds: float | None) -> bytes | None:
    if seconds is None:
        return next(responses, None)
    timed_out: list[bool] = []

    def time_out() -> None:
        timed_out.append(True)
        responses.cancel()

    alarm = threading.Timer(seconds, time_out)
    alarm.daemon = True
    alarm.start()
    try:
        return next(responses, None)
    except grpc.RpcError:
        if timed_out:
            _end_stream(responses)
            raise TimeoutError from None
        raise
    finally:
        alarm.cancel()


async def _within(task: asyncio.Future[Any], seconds: float | None) -> Any:
    """gRPC cancels `task` when its channel closes. That must not cancel the caller's task too."""
    if not (await asyncio.wait([task], timeout=seconds))[0]:
        raise TimeoutError
    if task.cancelled():
        raise Unavailable("the client has been closed")
    return task.result()


async def _discard_response(waiting: asyncio.Future[Any]) -> None:
    with contextlib.suppress(grpc.RpcError):
        await waiting


async def _discard_responses(reading: asyncio.Future[Any], rpc: Any) -> None:
    try:
        with contextlib.suppress(grpc.RpcError):
            response = await reading
            while response is not grpc.aio.EOF:
                response = await rpc.read()
    finally:
        rpc.cancel()
