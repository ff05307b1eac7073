"""The implementation of both `Client` and `AsyncClient`, which differ only in how they wait."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tensorferry.client import mapping
from tensorferry.client.addresses import KeyFile, Resolver
from tensorferry.client.auth import Token
from tensorferry.client.call import Call
from tensorferry.client.grpc.channels import Channels
from tensorferry.client.grpc.rpcs import check_request_size
from tensorferry.client.memory import Memory
from tensorferry.client.replicas import Attempt, Replicas
from tensorferry.client.retries import Retries, Retryable, RetryNow, final
from tensorferry.client.runtimes import Asyncio
from tensorferry.client.tls import Credentials, Tls
from tensorferry.client.transport import FROM_OTHER_HANDLERS, Transport
from tensorferry.errors import Error, InvalidInput, ModelNotFound, Timeout, quoted
from tensorferry.protocol import arguments, ids
from tensorferry.protocol.arguments import UNSET, Device, Fields
from tensorferry.protocol.failures import DeviceFailed
from tensorferry.protocol.replies import check_reply_size
from tensorferry.wire.encoder import Message
from tensorferry.wire.signature import Signature, signature_from_plain
from tensorferry.wire.tensors import Arrays, chosen_arrays, is_tensor

T = TypeVar("T")

_READY_PAUSE_S = 0.05
_INDEX_CHARS = 16  # that `map` may add to a request id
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

        `timeout` is in seconds for each call, with its `retries`; None waits for ever. A failed
        connection uses up one retry, and a worker's death two. A full queue and a failed GPU use
        none, but are not retried with `retries=0`.

        `token` is the inference key, or a function that returns it and may take the server's
        address. `key_file` is a path, or a list with one for each address. With neither, a client
        of a loopback address uses the key of this user's own server at that address, and any
        other client uses TENSORFERRY_KEY.

        `credentials` turns on TLS: pass True to trust the public certificate authorities, the
        path of a PEM file to trust those in it, or a `grpc.ChannelCredentials`. If the server
        asks for a `certificate`, give a PEM file that holds yours and its private key.
        A `grpc.ChannelCredentials` limits the client to gRPC.

        `shared_memory` carries large tensors to a server on the same host. `direct` uses the
        native server's own protocol, which is faster than gRPC. For both, None means when possible,
        False never, and True that a call fails if the server does not offer it.

        `max_reply_bytes` limits the memory that a reply can make this process allocate. `options`
        are gRPC channel arguments, such as {"grpc.enable_http_proxy": 0} to use no proxy.

        Results hold `arrays` of "torch" or "numpy". The default is torch if that is installed.
        """
        if type(retries) is not int or retries < 0:
            raise ValueError(f"expected 0 or more retries, got {quoted(retries)}")
        address = address if isinstance(address, str) else list(address)
        options = dict(options)
        self._arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        self._timeout = timeout
        self._retries = retries
        self._arrays = chosen_arrays(arrays)
        tls = Tls(credentials, certificate)
        self._channels = self._channels_kind(tls)
        self._runtime = self._channels.runtime
        self._is_async = isinstance(self._runtime, Asyncio)
        self._memory = Memory(shared_memory, max_reply_bytes, self._arrays)
        largest = min(max_reply_bytes + _ENVELOPE_BYTES, 2**31 - 1)
        options = {"grpc.max_receive_message_length": largest, **options}
        resolver = Resolver(address, token, key_file, options)
        self._replicas = Replicas(resolver, self._channels, tls, self._memory, direct)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments['address']!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a spawned worker, has the same settings and its own connections."""
        return functools.partial(type(self), **self._arguments), ()

    def _call(
        self,
        model: str,
        version: str | None,
        timeout: float | None,
        outputs: Iterable[str] | None = None,
        timing: dict[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Call:
        """Every public method turns its arguments into a `Call` here."""
        call = Call(
            model, version, self._timeout if timeout is UNSET else timeout, timing, request_id
        )
        if outputs is not None:
            call.options |= arguments.output_options(outputs)
        return call

    def _calls(
        self,
        model: str,
        version: str | None,
        timeout: float | None,
        outputs: Iterable[str] | None,
        request_id: str | None,
    ) -> Callable[[], Call]:
        names = arguments.output_options(outputs).get("outputs")  # it may be an iterator
        new_call = functools.partial(self._call, model, version, timeout, names, None)
        if request_id is None:
            return new_call
        start = ids.checked(request_id, ids.MAX_CHARS - _INDEX_CHARS)
        indices = itertools.count()
        return lambda: new_call(f"{start}-{next(indices)}")

    async def _predict(
        self,
        call: Call,
        value: Any,
        device: Device = None,
        fields: Fields | None = None,
        raw: bool = False,
    ) -> Any:
        if fields is not None or value is UNSET:
            arguments.check_one_of(value, call.options.get("outputs"), fields)
        try:
            if raw is not False:
                arguments.check_raw(raw, device)
                if fields is None:  # no `accept` option, so the reply comes in one piece
                    options = arguments.output_options(call.options.get("outputs"))
                    fields = {"data": Message(value, options).to_bytes()}
            target = None if device is None else arguments.usable_device(device, self._arrays)
            if fields is not None:
                result = await self._predict_fields(call, arguments.raw_fields(fields), raw)
            else:
                request = value if type(value) is Message else Message(value)
                check_request_size(request.data_size)
                if self._is_async and request is not value:
                    request.detach()  # other tasks may write to its arrays while this call waits
                result = await self._with_retries(call, lambda way: way.send(call, request))
        except Error as error:
            call.failed(error)
            raise
        if call.timing is not None:
            call.finish_timing()
        return result if target is None else arguments.moved(result, target)

    async def _predict_fields(self, call: Call, fields: Mapping[str, bytes], raw: bool) -> Any:
        async def attempt(transport: Transport) -> Any:
            reply = await transport.send_fields(call, fields)
            if not raw:
                return self._memory.read(call, reply, borrow=not reply.readonly).value
            check_reply_size(len(reply), self._memory.limit)
            return reply.tobytes()

        return await self._with_retries(call, attempt)

    async def _stream(self, call: Call, value: Any, device: Device) -> AsyncGenerator[Any, None]:
        values = self._values(call, value, device)
        try:
            async for each in values:
                yield each
        except Error as error:
            call.failed(error)
            raise
        finally:
            await values.aclose()

    async def _values(self, call: Call, value: Any, device: Device) -> AsyncGenerator[Any, None]:
        call.restart_clock()  # the timeout starts when the caller first iterates
        target = arguments.usable_device(device, self._arrays)
        request = Message(value)
        check_request_size(request.data_size)
        if self._is_async:
            request.detach()

        async def begin(transport: Transport) -> tuple[Any, AsyncGenerator[Any, None]]:
            values = transport.stream(call, request)
            async for first in values:
                return first, values
            return UNSET, values

        # Retry only until the first value: a later retry would yield values twice.
        first, rest = await self._with_retries(call, begin)
        try:
            if first is not UNSET:
                yield arguments.moved(first, target)
            async for later in rest:
                yield arguments.moved(later, target)
        except (Retryable, RetryNow, DeviceFailed) as failure:
            raise final(failure) from None
        finally:
            await rest.aclose()

    def _map(
        self,
        new_call: Callable[[], Call],
        values: mapping.Values,
        device: Device,
        in_flight: int,
        return_errors: bool,
        progress: bool,
    ) -> AsyncGenerator[Any, None]:
        if type(in_flight) is not int or in_flight < 1:
            raise ValueError(f"expected in_flight to be 1 or more, got {quoted(in_flight)}")
        if isinstance(values, (Mapping, str, bytes)):
            raise TypeError("map takes an iterable of requests; for one request, use predict")
        if hasattr(values, "shape"):
            rows = ".split(1)" if is_tensor(values) else "list(array[:, None])"
            raise TypeError(f"map takes an iterable of requests; for a tensor's rows, use {rows}")
        target = arguments.usable_device(device, self._arrays)
        return mapping.in_order(
            self._runtime,
            new_call,
            functools.partial(self._predict, device=target),
            values,
            in_flight=in_flight,
            return_errors=return_errors,
            progress=progress,
        )

    async def _signature(self, call: Call) -> Signature:
        call.options["ask"] = "signature"
        answer = await self._predict(call, None)
        try:
            return signature_from_plain(answer, self._arrays)
        except (TypeError, LookupError, AttributeError):
            raise InvalidInput(
                f"the handler of model {quoted(call.model)} is not a TensorHandler, so the model "
                "has no signature"
            ) from None

    async def _wait_ready(self, call: Call, fields: Fields | None) -> None:
        async def ask(transport: Transport) -> None:
            with contextlib.suppress(*FROM_OTHER_HANDLERS):
                if fields is None:
                    await transport.send(call, Message(None))
                else:
                    reply = await transport.send_fields(call, arguments.raw_fields(fields))
                    self._memory.read(call, reply)  # it may be an error

        call.options["ask"] = "ready"
        obstacle = "no worker answered; if the model fails to load, the server's log says why"
        retries = Retries(call, 0)
        while call.left() > 0:
            replica = await self._replicas.pick(call)
            try:
                await replica.make(ask)  # one long call: short ones would fill a model's queue
                return
            except RetryNow as failure:
                self._replicas.note(failure, replica, call)
                retries.pause_after(failure)
            except Retryable as failure:
                self._replicas.note(failure, replica, call)
                obstacle = str(failure)
            except Timeout as failure:  # a proxy may time out before the call's own deadline
                self._replicas.note(failure, replica, call)
            await self._runtime.sleep(_READY_PAUSE_S)
        raise Timeout(
            f"model {quoted(call.model)} was not ready within {call.timeout:g} s: {obstacle}"
        )

    async def _close(self) -> None:
        await self._replicas.close()
        self._memory.close()

    async def _with_retries(self, call: Call, attempt: Attempt[T]) -> T:
        retries = None
        while True:
            replica = await self._replicas.pick(call, retries.passed_over if retries else ())
            try:
                result = await replica.make(attempt)
                replica.timeouts = 0
                return result
            except Timeout as failure:
                self._replicas.note(failure, replica, call)
                raise
            except (Retryable, RetryNow, DeviceFailed, ModelNotFound) as failure:
                if isinstance(failure, ModelNotFound) and failure.request_id:
                    raise  # the handler raised it, so another replica would too
                if isinstance(failure, DeviceFailed):
                    call.options["alone"] = True  # then only the faulty request fails again
                self._replicas.note(failure, replica, call)
                retries = retries or Retries(call, self._retries)
                if not isinstance(failure, RetryNow):
                    retries.passed_over.add(replica)
                has_others = not call.replica and self._replicas.has_other_than(retries.passed_over)
                pause = retries.pause_after(failure, has_others=has_others)
            await self._runtime.sleep(pause)
            call.raise_if_cancelled()
            call.tried_at = time.monotonic()
            if call.timing:
                call.timing.clear()
