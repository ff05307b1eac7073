"""The client for asyncio."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import Any, TypeVar

from tensorferry.client.core import Core
from tensorferry.client.grpc.channels import AsyncChannels
from tensorferry.client.sessions import SessionCore
from tensorferry.protocol.arguments import UNSET, Device, Fields
from tensorferry.wire.signature import Signature

Self = TypeVar("Self", bound="AsyncClient")


class AsyncClient(Core):
    """The asyncio version of `Client`. The tasks of one event loop can share it.

    Any call can be cancelled. By gRPC, only its `timeout` tells the server to skip the work.

    `token` may be an async function. Tensors are copied on the loop's thread, so a very large one
    blocks the loop for as long as a `clone()` would. To end a `stream` or a `map` as soon as you
    leave its loop, wrap it in `contextlib.aclosing`, or on Python 3.9 await its `aclose()`.

    Forks are safe on the direct protocol. Once a client has used gRPC, these limits hold:

    - A child's calls raise an error, as they could hang, if the parent had a call in flight, had
      used an AsyncClient, or has GRPC_ENABLE_FORK_SUPPORT=0. Other libraries' calls are not seen.
    - A fork during an AsyncClient's calls can crash the child, even one that calls no model. So can
      `subprocess` on Python 3.9. GRPC_POLL_STRATEGY=poll makes that rare, and the client sets it,
      but too late if gRPC has read it already, as 1.80 does on import. Set it before you start.
    - To rule the crash out, use `spawn`, or set GRPC_ENABLE_FORK_SUPPORT=0 before you start. No
      library can then use gRPC in a child that is forked after its parent has connected.
    """

    _channels_kind = AsyncChannels

    async def predict(
        self,
        model: str,
        value: Any = UNSET,
        *,
        version: str | None = None,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        timing: dict[str, Any] | None = None,
        fields: Fields | None = None,
        raw: bool = False,
        request_id: str | None = None,
    ) -> Any:
        """As `Client.predict`."""
        call = self._call(model, version, timeout, outputs, timing, request_id)
        return await self._predict(call, value, device, fields, raw)

    def stream(
        self,
        model: str,
        value: Any,
        *,
        version: str | None = None,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        request_id: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        """As `Client.stream`, for `async for`."""
        call = self._call(model, version, timeout, outputs, request_id=request_id)
        return self._stream(call, value, device)

    def map(
        self,
        model: str,
        values: Iterable[Any] | AsyncIterable[Any],
        *,
        version: str | None = None,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        in_flight: int = 8,
        return_errors: bool = False,
        progress: bool = False,
        request_id: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        """As `Client.map`, for `async for`. `values` may be an async iterable."""
        new_call = self._calls(model, version, timeout, outputs, request_id)
        return self._map(new_call, values, device, in_flight, return_errors, progress)

    def session(self, model: str, *, version: str | None = None) -> AsyncSession:
        """As `Client.session`, for `async with`."""
        return AsyncSession(self, model, version)

    async def signature(
        self, model: str, *, version: str | None = None, timeout: float | None = UNSET
    ) -> Signature:
        """As `Client.signature`."""
        return await self._signature(self._call(model, version, timeout))

    async def wait_ready(
        self,
        model: str,
        timeout: float | None = 120,
        *,
        version: str | None = None,
        fields: Fields | None = None,
    ) -> None:
        """As `Client.wait_ready`."""
        await self._wait_ready(self._call(model, version, timeout), fields)

    async def close(self) -> None:
        """As `Client.close`."""
        await self._close()

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncSession(SessionCore):
    """The asyncio version of a client's session. Its calls run in the order in which they start."""

    async def predict(
        self,
        value: Any,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        timing: dict[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Any:
        """As `Session.predict`. A call that is cancelled leaves the state as it was."""
        return await self._predict(value, outputs, device, timeout, timing, request_id)

    def stream(
        self,
        value: Any,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        request_id: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        """As `Session.stream`, for `async for`."""
        return self._values(value, outputs, device, timeout, request_id)

    async def close(self) -> None:
        """As `Session.close`."""
        await self._close()

    async def __aenter__(self) -> AsyncSession:
        await self._enter()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
