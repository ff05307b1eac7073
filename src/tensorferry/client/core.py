"""The implementation of both `Client` and `AsyncClient`, which differ only in how they wait.

A call goes down through: core (tries and replicas) -> a courier, which makes one try by the direct
protocol or by gRPC.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorferry.client import mapping
from tensorferry.client.call import TIMING_TAG, Call
from tensorferry.client.couriers import Courier, Couriers
from tensorferry.client.grpc.auth import Token
from tensorferry.client.grpc.channels import Channels
from tensorferry.client.grpc.transport import check_request_size
from tensorferry.client.replicas import KeyFile, Replica, Replicas
from tensorferry.client.retries import (
    LostDevice,
    NotSent,
    QueueFull,
    ReplyLost,
    Retries,
    Retryable,
    RetryNow,
    Silent,
    final,
)
from tensorferry.client.route import FROM_OTHER_HANDLERS
from tensorferry.client.runtimes import Asyncio
from tensorferry.client.tls import Credentials, Tls
from tensorferry.errors import InvalidInput, ModelNotFound, Timeout, Unavailable, quoted
from tensorferry.protocol import arguments
from tensorferry.protocol.arguments import UNSET, Device, Fields
from tensorferry.protocol.failures import DeviceFailed
from tensorferry.wire.encoder import Message
from tensorferry.wire.signature import Signature, signature_from_plain
from tensorferry.wire.tensors import Arrays, chosen_arrays, is_tensor

Attempt = Callable[[Courier], Awaitable[Any]]  # one try of a call

_READY_PAUSE_S = 0.05
_ENVELOPE_BYTES = 2**16  # with room for the timing


class Core:
    _channels_kind = Channels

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
        direct: bool | None = None,
        arrays: Arrays | None = None,
        certificate: KeyFile | None = None,
    ) -> None:
        """`address` is the server's gRPC host and port, or a list of them.

        Calls are spread over the list, and over all IP addresses that a host name resolves to.

        `timeout` is in seconds for each call, with its `retries`; None waits for ever.

        `token` is the inference key, or a function that returns it and may take the server's
        address. `key_file` is a path, or a list with one for each address. With neither, a client
        of a loopback address uses the key of this user's own server at that address, and any
        other client uses TENSORFERRY_KEY.

        `credentials` turns on TLS: pass True to trust the public certificate authorities, the
        path of a PEM file to trust those in it, or a `grpc.ChannelCredentials`. If the server
        asks for a `certificate`, give a PEM file that holds yours and its private key.

        `shared_memory` carries large tensors to a server on the same host. `direct` uses the
        native server's own protocol, which is faster than gRPC. For both, None means when possible,
        False never, and True that a call fails if the server does not offer it.

        `max_reply_bytes` limits the memory that a reply can make this process allocate. `options`
        are gRPC channel arguments.

        Results hold `arrays` of "torch" or "numpy". The default is torch if that is installed.
        """
        if type(retries) is not int or retries < 0:
            raise ValueError(f"expected 0 or more retries, got {quoted(retries)}")
        address, options = address if isinstance(address, str) else list(address), dict(options)
        self._arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        self._timeout, self._retries, self._arrays = timeout, retries, chosen_arrays(arrays)
        tls = Tls(credentials, certificate)
        self._channels = self._channels_kind(tls)
        self._runtime = self._channels.runtime
        self._is_async = isinstance(self._runtime, Asyncio)
        largest = min(max_reply_bytes + _ENVELOPE_BYTES, 2**31 - 1)
        options = {"grpc.max_receive_message_length": largest, **options}
        self._replicas = Replicas(self._channels, address, token, key_file, options)
        self._couriers = Couriers(
            self._runtime, tls, shared_memory, direct, max_reply_bytes, self._arrays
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
        raw: bool = False,
    ) -> Any:
        if fields is not None or value is UNSET:
            arguments.check_one_of(value, outputs, fields)
        options = {} if outputs is None else arguments.output_options(outputs)
        if raw is not False:
            arguments.check_raw(raw, device)
            if fields is None:  # no `accept` option, so the reply comes in one piece
                fields = {"data": Message(value, options).to_bytes()}
        target = None if device is None else arguments.usable_device(device, self._arrays)
        if call.timing is not None:
            call.timing.clear()
            options["timing_tag"] = TIMING_TAG
        if fields is not None:
            inputs = arguments.raw_fields(fields)
            result = await self._with_retries(
                call,
                lambda courier: (courier.send_raw if raw else courier.send_fields)(call, inputs),
            )
        else:
            request = value if type(value) is Message else Message(value)
            check_request_size(request.data_size)
            if self._is_async and request is not value:
                request.detach()  # other tasks may write to its arrays while this call waits
            result = await self._with_retries(
                call, lambda courier: courier.call(call, request, options), options
            )
        if call.timing is not None:
            call.finish_timing()
        return result if target is None else arguments.moved(result, target)

    async def _stream(
        self, call: Call, value: Any, outputs: Iterable[str] | None, device: Device
    ) -> AsyncGenerator[Any, None]:
        call.restart_clock()  # the timeout starts when the caller first iterates
        target = arguments.usable_device(device, self._arrays)
        options = arguments.output_options(outputs)
        request = Message(value)
        check_request_size(request.data_size)
        if self._is_async:
            request.detach()

        async def begin(courier: Courier) -> tuple[Any, AsyncGenerator[Any, None]]:
            values = courier.values(call, request, options)
            async for first in values:
                return first, values
            return UNSET, values

        # Retry only until the first value: a later retry would yield values twice.
        first, rest = await self._with_retries(call, begin, options)
        try:
            if first is not UNSET:
                yield arguments.moved(first, target)
            async for later in rest:
                yield arguments.moved(later, target)
        except (Retryable, RetryNow) as failure:
            raise final(failure) from None
        except DeviceFailed as failure:
            raise Unavailable(str(failure)) from None
        finally:
            await rest.aclose()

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
        if isinstance(values, (Mapping, str, bytes)):
            raise TypeError("map takes an iterable of requests; for one request, use predict")
        if hasattr(values, "shape"):
            rows = ".split(1)" if is_tensor(values) else "list(array[:, None])"
            raise TypeError(f"map takes an iterable of requests; for a tensor's rows, use {rows}")
        names = arguments.output_options(outputs).get("outputs")
        target = arguments.usable_device(device, self._arrays)

        def predict(call: Call, request: Message) -> Awaitable[Any]:
            return self._predict(call, request, names, target)

        new_call = functools.partial(self._call, model, version, timeout)
        return mapping.in_order(self._runtime, new_call, predict, values, **how)

    async def _signature(self, call: Call) -> Signature:
        question = Message(None), {"ask": "signature"}
        answer = await self._with_retries(call, lambda courier: courier.call(call, *question))
        try:
            return signature_from_plain(answer, self._arrays)
        except (TypeError, LookupError, AttributeError):
            raise InvalidInput(
                f"the handler of model {quoted(call.model)} is not a TensorHandler, so the model "
                "has no signature"
            ) from None

    async def _wait_ready(self, call: Call, fields: Fields | None) -> None:
        async def ask(courier: Courier) -> None:
            if fields is None:
                await courier.greet(call)
                return
            with contextlib.suppress(*FROM_OTHER_HANDLERS):
                await courier.send_fields(call, arguments.raw_fields(fields))

        obstacle = "no worker answered; if the model fails to load, the server's log says why"
        retries = Retries(call, 0)
        while call.left() > 0:
            replica = await self._replicas.pick(call)
            try:
                # One long call, as abandoned short ones would fill a loading model's queue.
                await ask(await self._couriers.find(replica, call))
                return
            except RetryNow as failure:
                self._note(failure, replica, call)
                retries.pause_after(failure)
            except Retryable as failure:
                self._note(failure, replica, call)
                obstacle = str(failure)
            except Timeout as failure:  # a proxy may time out before the call's own deadline
                self._note(failure, replica, call)
            await self._runtime.sleep(_READY_PAUSE_S)
        raise Timeout(
            f"model {quoted(call.model)} was not ready within {call.timeout:g} s: {obstacle}"
        )

    async def _close(self) -> None:
        await self._channels.close()
        self._couriers.close()

    async def _with_retries(
        self, call: Call, attempt: Attempt, options: dict[str, Any] | None = None
    ) -> Any:
        """`options` are the call options that `attempt` sends."""
        retries = None
        while True:
            call.raise_if_cancelled()
            replica = await self._replicas.pick(call, retries.passed_over if retries else ())
            try:
                courier = self._couriers.direct.get(replica)
                if courier is None or not courier.is_offered:
                    result = await attempt(await self._couriers.find(replica, call))
                else:
                    result = await attempt(courier)
                replica.timeouts = 0
                return result
            except Timeout as timeout:
                self._note(timeout, replica, call)
                raise
            except DeviceFailed as cause:
                if options is not None:
                    options["alone"] = True
                failure: Retryable | RetryNow | ModelNotFound = LostDevice(str(cause))
            except (Retryable, RetryNow, ModelNotFound) as cause:
                if isinstance(cause, ModelNotFound) and cause.request_id:
                    raise  # the handler raised it, so another replica would too
                failure = cause
            self._note(failure, replica, call)
            retries = retries or Retries(call, self._retries)
            if not isinstance(failure, RetryNow):
                retries.passed_over.add(replica)
            has_others = self._replicas.has_other_than(retries.passed_over)
            try:
                pause = retries.pause_after(failure, has_others=has_others)
            finally:
                del failure  # its traceback holds this frame, and so the request
            await self._runtime.sleep(pause)
            call.tried_at = time.monotonic()
            if call.timing:
                call.timing.clear()

    def _note(self, failure: Exception, replica: Replica, call: Call) -> None:
        """What a failed try says about its replica."""
        if isinstance(failure, ModelNotFound):
            return
        if not isinstance(failure, (Timeout, QueueFull, ReplyLost)):
            self._couriers.forget(replica, call, failure)  # the server may have been replaced
        if isinstance(failure, NotSent):
            self._replicas.follow_localhost(replica)
        if not isinstance(failure, RetryNow):
            timed_out = isinstance(failure, (Timeout, Silent))
            self._replicas.mark_unhealthy(replica, timed_out=timed_out)
