"""RPCs to one server: its key, the call's deadline, and what a failure means."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, NoReturn

import grpc

from tensorferry.client import statuses, stock
from tensorferry.client.addresses import Peer
from tensorferry.client.auth import Metadata
from tensorferry.client.call import Call
from tensorferry.client.grpc import envelope
from tensorferry.client.grpc.channels import Channels
from tensorferry.client.retries import QueueFull, RetryNow, WorkerDied
from tensorferry.errors import (
    Error,
    InferenceError,
    InvalidInput,
    ModelNotFound,
    Timeout,
    TooLarge,
    Unavailable,
    quoted,
)
from tensorferry.protocol import clocks, ids, notices, service

if TYPE_CHECKING:
    from tensorferry.wire.encoder import Message

_MAX_REQUEST_BYTES = 2**31 - 2**16  # protobuf's own limit, less room for the envelope
_PROBE_S = 10.0
_STAMP_PREFIX = envelope.field_prefix(clocks.STAMP_FIELD, clocks.STAMP.size)
_LATE = notices.notice(notices.LATE)

_clock_id = clocks.new_clock_id()


def check_request_size(size: int) -> None:
    if size > _MAX_REQUEST_BYTES:
        raise TooLarge(f"the request takes {size:,} bytes, and gRPC carries under 2 GiB; split it")


class Rpcs:
    _parses_json: bool | None = None  # not known until a call needs it

    def __init__(self, channels: Channels, peer: Peer) -> None:
        self._channels = channels
        self._peer = peer
        self._auth = peer.auth

    async def before_probe(self, call: Call) -> None:
        """Raises `InvalidInput`, as the handler would, if a probe could fail others' calls."""
        if self._peer.loopback is None:
            return
        check = functools.partial(stock.takes_probes, self._peer.loopback, call)
        try:
            takes_probes = await self._channels.runtime.run_blocking(check)
        except asyncio.CancelledError:
            call.cancel()  # ends the thread
            raise
        if not takes_probes:
            await self._check_key(call)
            raise InvalidInput(f"the handler of model {quoted(call.model)} is not a TensorHandler")

    async def send(self, call: Call, message: Message, version: str) -> memoryview:
        """Predictions."""
        return await self._predictions(call, _request(call, message, version))

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> memoryview:
        """Predictions, with any inputs."""
        check_request_size(sum(map(len, fields.values())))
        if service.JSON_FIELD in fields:
            if self._parses_json is None:
                self._parses_json = await self._is_our_engine(call)
            if not self._parses_json:
                return await self._send_unparsed(call, fields)
        request = envelope.request_of_fields(call.model, call.version, fields)
        return await self._predictions(call, request)

    async def stream(
        self, call: Call, message: Message, version: str, *, paced: bool = False
    ) -> AsyncGenerator[memoryview, None]:
        """StreamPredictions. If `paced`, the call's timeout starts anew with each response."""
        request = _request(call, message, version)
        metadata = await self._auth.metadata()
        which = "first"
        responses = self._channels.stream(
            self._peer.target,
            request,
            lambda: _seconds_left(call) if paced else None,
            call=call,
            is_endless=paced,
            timeout=None if paced else _seconds_left(call),
            metadata=_metadata_of(call, metadata),
        )
        try:
            async for response in responses:
                yield _prediction_in(call, response)
                if paced:
                    call.restart_clock()
                    which = "next"
        except TimeoutError:
            raise call.stream_timed_out(which) from None
        except (grpc.RpcError, ValueError) as status:
            await self._explain(call, status, metadata, len(request))
        finally:
            await responses.aclose()

    async def _predictions(self, call: Call, request: bytes) -> memoryview:
        metadata = await self._auth.metadata()
        try:
            response = await self._channels.call(
                self._peer.target,
                request,
                call=call,
                timeout=_seconds_left(call),
                metadata=_metadata_of(call, metadata),
            )
        except (grpc.RpcError, ValueError) as status:
            await self._explain(call, status, metadata, len(request))
        return _prediction_in(call, response)

    async def _check_key(self, call: Call) -> None:
        """A request that names no model reaches no handler."""
        with contextlib.suppress(ModelNotFound):
            await self._predictions(call, b"")

    async def _is_our_engine(self, call: Call) -> bool:
        """Asks for no model. TorchServe puts no engine's name on its refusal."""
        metadata = await self._auth.metadata()
        try:
            await self._channels.call(
                self._peer.target, b"", call=call, timeout=_seconds_left(call), metadata=metadata
            )
        except (grpc.RpcError, ValueError) as status:
            if isinstance(status, grpc.RpcError) and statuses.Status.of(status).engine:
                return True
            with contextlib.suppress(ModelNotFound):
                await self._explain(call, status, metadata, 0)
        return False

    async def _send_unparsed(self, call: Call, fields: Mapping[str, bytes]) -> memoryview:
        if (files := stock.unparsed(fields)) is None:
            self._parses_json = None  # the user may now start another engine at this address
            raise InvalidInput(
                f"{stock.NO_JSON}. If the handler parses it itself, send it as a str"
            )
        try:
            return await self.send_fields(call, files)
        except InferenceError as error:
            raise InferenceError(f'{error}. It got bytes in "data", as {stock.NO_JSON}') from None

    async def _explain(
        self, call: Call, status: grpc.RpcError | ValueError, sent: Metadata, request_size: int
    ) -> NoReturn:
        call.raise_if_cancelled()
        if self._channels.closed:
            raise Unavailable("the client has been closed") from None
        if isinstance(status, ValueError):
            raise status
        said = statuses.Status.of(status)
        is_refused = statuses.refuses_key(said)
        has_new_key = is_refused and await self._auth.has_new_key(sent, self._channels.runtime)
        if is_refused and self._auth.lacks_descriptors:
            raise statuses.out_of_descriptors(self._peer.address) from None
        if statuses.may_be_too_large(said) and await self._refuses_size(call, sent, request_size):
            raise statuses.too_large(self._peer.address, request_size) from None
        error = statuses.explain(said, call, self._peer.address, request_size, self._auth.advice())
        raise (RetryNow(error) if has_new_key else self._naming_proxy(error)) from None

    async def _refuses_size(self, call: Call, metadata: Metadata, size: int) -> bool:
        """Whether the size caused a reset. Sends an empty and a padded request, for no model."""

        async def status_of(request: bytes) -> grpc.RpcError | None:
            timeout = min(call.left(), _PROBE_S)
            try:
                await self._channels.call(
                    self._peer.target, request, call=call, timeout=timeout, metadata=metadata
                )
            except grpc.RpcError as status:
                return status
            except ValueError:  # the client has been closed
                pass
            return None

        empty = await status_of(b"")
        if empty is None or empty.code() is not grpc.StatusCode.INTERNAL:  # TorchServe's answer
            return False
        padding = max(size - len(envelope.field_prefix("data", size)), 0)
        padded = await status_of(envelope.field_prefix("data", padding) + bytes(padding))
        return padded is not None and statuses.may_be_too_large(statuses.Status.of(padded))

    def _naming_proxy(self, error: Error) -> Error:
        has_answered = isinstance(error, (QueueFull, WorkerDied))
        if not self._peer.proxy or has_answered or not isinstance(error, (Unavailable, Timeout)):
            return error
        return type(error)(
            f"{error}. Calls go through the HTTP proxy {self._peer.proxy}, from grpc_proxy, "
            "https_proxy, http_proxy or options=; to connect without it, add the server's host to "
            'no_proxy, or pass options={"grpc.enable_http_proxy": 0}'
        )


def _request(call: Call, message: Message, version: str) -> bytes:
    check_request_size(message.size)
    prefix = envelope.request_prefix(call.model, version, message.size)
    # With the stamp, a worker can tell how long this request waited, and skip it once it is late.
    stamp = clocks.STAMP.pack(_clock_id, time.monotonic(), call.deadline)
    return message.to_bytes(_STAMP_PREFIX + stamp + prefix)


def _metadata_of(call: Call, key: Metadata) -> Metadata:
    metadata = (*key, (ids.HEADER, call.id), *call.trace.items())
    # Ask a native server that is still loading to refuse the call, if another could take it.
    return (*metadata, service.IF_READY) if call.has_replicas else metadata


def _seconds_left(call: Call) -> float | None:
    return None if call.timeout is None else call.left()


def _prediction_in(call: Call, response: bytes) -> memoryview:
    prediction = call.without_timing(envelope.prediction_in(response))
    if len(prediction) == len(_LATE) and prediction == _LATE:
        # The call has not timed out here, so this clock must have jumped, as after a suspend.
        global _clock_id
        _clock_id = clocks.new_clock_id()
        raise RetryNow(Timeout("the worker dropped the call, as its deadline had passed"))
    return prediction
