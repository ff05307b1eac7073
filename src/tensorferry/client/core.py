"""What `Client` and `AsyncClient` have in common, which is all but their transport.

A call goes down through: core (tries) -> route (shared memory, chunks or whole) -> link (key,
deadline, statuses) -> transport (gRPC).
"""

import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tensorferry.client import calls, mapping
from tensorferry.client.grpc.auth import Token
from tensorferry.client.grpc.channels import Credentials, Transport
from tensorferry.client.grpc.statuses import Passing, QueueFull
from tensorferry.client.grpc.transport import TIMING_TAG, Call, Link, StartOver
from tensorferry.client.pool import Pool
from tensorferry.client.replicas import KeyFile, Replica, Replicas
from tensorferry.client.retries import Retries
from tensorferry.client.route import FROM_OTHER_HANDLERS, Route
from tensorferry.errors import ModelNotFound, Timeout, quoted
from tensorferry.wire.encoder import Message
from tensorferry.wire.signature import Signature, signature_from_plain
from tensorferry.wire.tensors import map_tensors

Device = torch.device | str | None
Fields = Mapping[str, bytes | str]
Exchange = Callable[[Route, Link], Awaitable[Any]]


class _Unset:
    def __repr__(self) -> str:
        return "..."


UNSET: Any = _Unset()

_READY_PAUSE_S = 0.05
_ENVELOPE_BYTES = 64


class Core:
    _transport_kind = Transport

    def __init__(
        self,
        address: str | Sequence[str] = "localhost:7070",
        *,
        timeout: float | None = 30,
        retries: int = 2,
        token: Token | None = None,
        key_file: KeyFile | Sequence[KeyFile] | None = None,
        credentials: Credentials = None,
        shared_memory: bool | None = None,
        max_reply_bytes: int = 2**30,
        options: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    ) -> None:
        """`address` is TorchServe's gRPC port, or several; calls are spread over all of a name's.

        `timeout` is in seconds for each call, with its `retries`; None waits for ever.

        `token` may be a function, of nothing or of a server's address, and `key_file` may be a
        list with one for each address. With neither, a client of a loopback address uses the key
        of the `tensorferry serve` on that port, or else ./key_file.json. `credentials` turns on
        TLS: True for the public authorities, a PEM file of those to trust, or gRPC's own.

        Large tensors go through `shared_memory` when they can (None), never (False), or else the
        call fails (True). `max_reply_bytes` bounds what a reply can make this process allocate.
        `options` are gRPC channel arguments.
        """
        if type(retries) is not int or retries < 0:
            raise ValueError(f"expected 0 or more retries, got {quoted(retries)}")
        address, options = address if isinstance(address, str) else list(address), dict(options)
        self._arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        self._timeout, self._retries = timeout, retries
        self._transport = self._transport_kind(credentials)
        largest = min(max_reply_bytes + _ENVELOPE_BYTES, 2**31 - 1)
        options = {"grpc.max_receive_message_length": largest, **options}
        self._replicas = Replicas(address, token, key_file, options, secure=bool(credentials))
        pool = self._pool = Pool()
        self._route: Callable[[Replica, str, str], Route] = functools.lru_cache(maxsize=1024)(
            lambda *_: Route(pool, shared_memory, max_reply_bytes)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments['address']!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a spawned worker, has the same settings and its own connections."""
        return functools.partial(type(self), **self._arguments), ()

    def _call(
        self, model: str, version: str | None, timeout: float | None, timing: Any = None
    ) -> Call:
        return Call(model, version, self._timeout if timeout is UNSET else timeout, timing)

    async def _predict(
        self,
        call: Call,
        value: Any,
        outputs: Iterable[str] | None,
        device: Device,
        fields: Fields | None = None,
    ) -> Any:
        if (fields is None) == (value is UNSET) or (fields is not None and outputs is not None):
            raise TypeError("predict takes either a value (and outputs=), or fields=")
        target, options = calls.usable_device(device), calls.output_options(outputs)
        if call.timing is not None:
            call.timing.clear()
            options["timing"] = TIMING_TAG
        if fields is not None:
            result = await self._tried(call, lambda route, link: route.send_fields(link, fields))
        else:
            request = value if isinstance(value, Message) else calls.message_of(value)
            result = await self._tried(call, lambda route, link: route.call(link, request, options))
        if call.timing is not None:
            total = time.monotonic() - call.started
            call.timing.update(transit=total - sum(call.timing.values()), total=total)
        return _moved(result, target)

    async def _stream(
        self, call: Call, value: Any, outputs: Iterable[str] | None, device: Device
    ) -> AsyncGenerator[Any, None]:
        call = Call(call.model, call.version, call.timeout)  # its time runs from the first read
        target, options = calls.usable_device(device), calls.output_options(outputs)
        request = calls.message_of(value)

        async def begin(route: Route, link: Link) -> tuple[Any, AsyncGenerator[Any, None]]:
            values = route.values(link, request, options)
            return await anext(values, UNSET), values

        # Once a value is with the caller, another try would repeat it.
        first, rest = await self._tried(call, begin)
        try:
            async with contextlib.aclosing(rest):
                if first is not UNSET:
                    yield _moved(first, target)
                async for later in rest:
                    yield _moved(later, target)
        except (Passing, StartOver) as failure:
            raise Retries(call, 0).final(failure) from None

    def _map(
        self,
        model: str,
        values: mapping.Values,
        version: str | None,
        outputs: Iterable[str] | None,
        device: Device,
        timeout: float | None,
        **how: Any,
    ) -> AsyncGenerator[Any, None]:
        if type(how["in_flight"]) is not int or how["in_flight"] < 1:
            raise ValueError(f"expected in_flight to be 1 or more, got {quoted(how['in_flight'])}")
        if isinstance(values, Mapping | str | bytes):
            raise TypeError("map takes an iterable of requests; for one request, use predict")
        if hasattr(values, "shape"):
            raise TypeError("map takes an iterable of requests; for a tensor's rows, use .split(1)")
        names, target = calls.output_options(outputs).get("outputs"), calls.usable_device(device)

        def predict(request: Message) -> Awaitable[Any]:
            return self._predict(self._call(model, version, timeout), request, names, target)

        return mapping.in_order(self._transport, predict, values, **how)

    async def _signature(self, call: Call) -> Signature:
        question = Message(None), {"ask": "signature"}
        answer = await self._tried(call, lambda route, link: route.call(link, *question))
        return signature_from_plain(answer)

    async def _wait_ready(self, call: Call, fields: Fields | None) -> None:
        def ask(route: Route, link: Link) -> Awaitable[Any]:
            return route.greet(link) if fields is None else route.send_fields(link, fields)

        obstacle = "no worker answered; if the model fails to load, the server's log says why"
        retries = Retries(call, 0)
        while call.left() > 0:
            try:
                # One long call, as abandoned short ones would fill a loading model's queue.
                await self._once(call, ask)
            except Timeout:
                break
            except FROM_OTHER_HANDLERS:
                return
            except StartOver as failure:
                retries.pause_after(failure, 1)
            except Passing as failure:
                obstacle = str(failure)
                await self._transport.sleep(_READY_PAUSE_S)
            else:
                return
        raise Timeout(
            f"model {quoted(call.model)} was not ready within {call.timeout:g} s: {obstacle}"
        )

    async def _close(self) -> None:
        await self._transport.close()
        self._pool.close()

    async def _tried(self, call: Call, exchange: Exchange) -> Any:
        retries = None
        while True:
            try:
                return await self._once(call, exchange)
            except (Passing, StartOver, ModelNotFound) as failure:
                if isinstance(failure, ModelNotFound) and failure.request_id:
                    raise  # the handler's own word
                retries = retries or Retries(call, self._retries)
                pause = retries.pause_after(failure, len(self._replicas))
            await self._transport.sleep(pause)

    async def _once(self, call: Call, exchange: Exchange) -> Any:
        replica = await self._replicas.pick(self._transport)
        route = self._route(replica, call.model, call.version)
        try:
            result = await exchange(route, Link(self._transport, replica, call))
        except Timeout:
            self._replicas.shun(replica, timed_out=True)
            raise
        except QueueFull:
            self._replicas.shun(replica)
            raise
        except (Passing, StartOver) as failure:
            route.forget()  # it may be a new server that answers next
            if isinstance(failure, Passing):
                self._replicas.shun(replica)
            raise
        replica.timeouts = 0
        return result


def _moved(value: Any, device: torch.device | None) -> Any:
    return value if device is None else map_tensors(value, lambda tensor: tensor.to(device))
