"""A session's calls, for both kinds of client.

Over the direct protocol a native server holds the state, under an id. Over gRPC, and always on Ray,
the state comes back with each reply and goes out again with the next request.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import AsyncGenerator, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from tensorferry.client.call import Call
from tensorferry.client.direct.dialer import NotOffered
from tensorferry.client.direct.transport import DirectTransport
from tensorferry.client.replicas import Attempt, Replica
from tensorferry.client.retries import NotSent
from tensorferry.client.transport import FROM_OTHER_HANDLERS, Transport
from tensorferry.errors import Error, InvalidInput, ModelNotFound, SessionLost, Unavailable, quoted
from tensorferry.protocol import frames, sessions
from tensorferry.protocol.arguments import UNSET, Device
from tensorferry.protocol.sessions import Carried
from tensorferry.wire.encoder import Message
from tensorferry.wire.tensors import is_array, own_copy
from tensorferry.wire.trees import map_leaves

if TYPE_CHECKING:
    from tensorferry.client.core import Core

T = TypeVar("T")

_CLOSE_S = 5.0  # after which the server is left to end the session by itself
_DIALS_FOR_EACH_SERVER = 12
_MOST_DIALS = 256


class Holder(Replica):
    """The server that holds a session. Each try tells it the session's id and step."""

    step = 0
    ends = False

    def __init__(self, replica: Replica, session_id: str) -> None:
        super().__init__(replica.peer, replica.direct, replica.grpc, use_direct=True)
        self._shared = replica.direct
        self._id = session_id
        self._attempts = itertools.count()
        self._pid = os.getpid()

    def take(self, call: Call) -> None:
        if os.getpid() != self._pid:
            raise SessionLost("the session belongs to the process that this one was forked from")
        call.replica = self
        call.in_session = True
        self._call = call
        self._label = call.label

    async def make(self, attempt: Attempt[T]) -> T:
        """Behind a balancer, it dials until it reaches its server, and keeps that connection."""
        others: set[str] = set()
        dials = 0
        while True:
            dials += 1
            turn = f"{self._id} {self.step}.{next(self._attempts)}"
            turn += f" {sessions.END_NOW}" if self.ends else ""
            self._call.label = turn + frames.SEPARATOR + self._label
            try:
                return await attempt(self.direct)
            except NotOffered as refusal:
                if refusal.is_certain:
                    raise SessionLost(f"the session's server is gone: {refusal}") from None
                raise NotSent(str(refusal)) from None
            except SessionLost as lost:
                others.add(str(lost))  # which names the server that has answered
                is_enough = dials >= min(_DIALS_FOR_EACH_SERVER * len(others), _MOST_DIALS)
                if is_enough or sessions.ELSEWHERE not in str(lost):
                    raise
                self.direct = self._shared.twin()


class SessionCore:
    """Its calls take turns. A stream has the turn only while it waits for a value."""

    _holder: Holder | None = None
    _carried: Carried | None = None
    _stream: AsyncGenerator[Any, None] | None = None  # the one that has begun and not ended
    _is_closed = False

    def __init__(self, client: Core, model: str, version: str | None) -> None:
        self._client = client
        self._model = model
        self._version = version
        self._turn = client._runtime.lock()

    def __repr__(self) -> str:
        return f"<session with model {quoted(self._model)}>"

    async def _enter(self) -> None:
        async with self._turn:
            await self._open(UNSET)

    async def _predict(
        self,
        value: Any,
        outputs: Iterable[str] | None,
        device: Device,
        timeout: float | None,
        timing: dict[str, Any] | None,
        request_id: str | None,
    ) -> Any:
        value = self._kept(value)
        async with self._turn:
            call = await self._next_call(timeout, outputs, timing, request_id)
            if self._holder:
                result = await self._client._predict(call, value, device)
                self._holder.step += 1
                return result
            assert self._carried
            try:
                reply = await self._client._predict(call, self._carried.request(value), device)
            except ModelNotFound as error:
                raise self._version_gone(error) from None
            return self._carried.take(reply)["value"]

    async def _values(
        self,
        value: Any,
        outputs: Iterable[str] | None,
        device: Device,
        timeout: float | None,
        request_id: str | None,
    ) -> AsyncGenerator[Any, None]:
        value = self._kept(value)
        async with self._turn:
            call = await self._next_call(timeout, outputs, None, request_id)
            values = self._stream = self._to_its_end(call, value, device)
            each = await self._next_of(values)
        try:
            while each is not UNSET:
                yield each
                async with self._turn:
                    if self._stream is not values:
                        raise Unavailable(sessions.CUT_SHORT)
                    each = await self._next_of(values)
        finally:
            if self._stream is values:
                await self._drop_stream()

    async def _close(self) -> None:
        async with self._turn:
            await self._drop_stream()
            holder, self._holder = self._holder, None
            self._carried = None
            self._is_closed = True
            if holder:
                holder.ends = True
                call = self._client._call(self._model, None, _CLOSE_S)
                with contextlib.suppress(Error):
                    holder.take(call)
                    await holder.make(lambda _: holder.direct.send_turn(call))

    def _kept(self, value: Any) -> Any:
        """Other tasks may write to its arrays while the call waits."""
        is_delayed = self._turn.locked() or not (self._holder or self._carried) or self._stream
        if is_delayed and self._client._is_async:
            return map_leaves(value, lambda _, leaf: own_copy(leaf) if is_array(leaf) else leaf)
        return value

    async def _next_call(
        self,
        timeout: float | None,
        outputs: Iterable[str] | None,
        timing: dict[str, Any] | None,
        request_id: str | None,
    ) -> Call:
        if self._stream:
            await self._drop_stream()
        if not self._holder:
            await self._open(timeout)
        call = self._client._call(self._model, self._version, timeout, outputs, timing, request_id)
        if self._holder:
            self._holder.take(call)
        else:
            call.options["session"] = True
        return call

    async def _open(self, timeout: float | None) -> None:
        if self._is_closed:
            raise SessionLost("the session has been closed")
        if self._holder or self._carried:
            return
        call = self._client._call(self._model, self._version, timeout)
        label = call.label

        async def begin(transport: Transport) -> None:
            call.label = label
            if not isinstance(transport, DirectTransport) or not await transport.holds_sessions(
                call
            ):
                self._version = await _version_for_carrying(transport, call)
                self._carried = Carried()
                return
            replica = self._client._replicas.behind(transport)
            call.in_session = True
            call.label = sessions.NEW + frames.SEPARATOR + label
            self._holder = Holder(replica, await transport.send_turn(call))

        try:
            await self._client._with_retries(call, begin)
        except Error as error:
            call.failed(error)
            raise

    async def _to_its_end(
        self, call: Call, value: Any, device: Device
    ) -> AsyncGenerator[Any, None]:
        """The state moves on only once the stream is complete."""
        carried = self._carried
        values = self._client._stream(call, carried.request(value) if carried else value, device)
        last = {}
        try:
            async for each in values:
                if not carried:
                    yield each
                elif "value" in (last := carried.checked(each)):
                    yield last["value"]
        except ModelNotFound as error:
            raise self._version_gone(error) from None
        finally:
            await values.aclose()
        if carried:
            carried.take(last)
        elif self._holder:
            self._holder.step += 1

    async def _next_of(self, values: AsyncGenerator[Any, None]) -> Any:
        self._stream = None
        async for each in values:
            self._stream = values
            return each
        return UNSET

    async def _drop_stream(self) -> None:
        values, self._stream = self._stream, None
        if values:
            await values.aclose()

    def _version_gone(self, error: ModelNotFound) -> Error:
        lost = SessionLost(f"the session's version of the model has been removed: {error}")
        lost.request_id = error.request_id
        return lost


async def _version_for_carrying(transport: Transport, call: Call) -> str:
    """Any other handler would ignore the call option, and take the state for an input."""
    call.options["ask"] = "session"
    try:
        answer = await transport.send(call, Message(None))
    except FROM_OTHER_HANDLERS as error:
        if error.request_id and "cannot answer the question" not in str(error):
            raise
        answer = None
    if not isinstance(answer, dict) or "tensorferry" not in answer:
        raise InvalidInput(
            f"model {quoted(call.model)} has no sessions. They need a TensorHandler, and on "
            "TorchServe an archive that was packed by tensorferry 0.3 or later"
        )
    return str(answer.get("version", call.version))
