"""The gRPC services: TorchServe's two, Triton's, and the standard health check."""

from __future__ import annotations

import asyncio
import functools
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Optional, cast

import grpc

from tensorferry.engines.native import config as native
from tensorferry.engines.native.management.api import Answer, Management, Parameters, as_failure
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.ports.health import Health
from tensorferry.engines.native.ports.relay import Relays
from tensorferry.engines.native.reporting import reports
from tensorferry.errors import Error, TooLarge
from tensorferry.front import rpc
from tensorferry.front.keys import INFERENCE, MANAGEMENT, Keys, key_of
from tensorferry.front.triton import rpc as triton
from tensorferry.front.triton.sequences import caller_at
from tensorferry.interop.bounds import Budget
from tensorferry.interop.compression import inflate
from tensorferry.interop.protobuf import ProtoFields, integer_field
from tensorferry.protocol import calls, ids, service, sessions
from tensorferry.protocol.ids import Origin

_HEALTH = "grpc.health.v1.Health"
_SERVING = 1
_NOT_SERVING = 2
_SERVICE_UNKNOWN = 3
_WATCH_S = 0.1
_IDLE_CHECK_S = 0.5
_MAX_WATCHES = 256  # they need no key. A further one gets the status once, and calls again
_MAX_CHECK_BYTES = 2**10
_COMPRESSED = b"\x1f\x8b", b"\x78"  # gzip and deflate; none of the requests starts like these
_SMALL_BYTES = 2**16
_LONGEST_MS = 2**31 - 1  # which gRPC takes for no limit

_MANAGEMENT = "org.pytorch.serve.grpc.management.ManagementAPIsService"
_NAMES: dict[str, type] = {"model_name": str, "model_version": str}
# Each RPC's method of `Management`, and its request's fields in the order of their numbers.
_MANAGEMENT_RPCS: dict[str, tuple[str, dict[str, type]]] = {
    "DescribeModel": ("describe", {**_NAMES, "customized": bool}),
    "ListModels": ("list_models", {"limit": int, "next_page_token": int}),
    "RegisterModel": (
        "register",
        {
            "batch_size": int,
            "handler": str,
            "initial_workers": int,
            "max_batch_delay": int,
            "model_name": str,
            "response_timeout": int,
            "runtime": str,
            "synchronous": bool,
            "url": str,
            "s3_sse_kms": bool,
            "startup_timeout": int,
        },
    ),
    "ScaleWorker": (
        "scale",
        {
            **_NAMES,
            "max_worker": int,
            "min_worker": int,
            "number_gpu": int,
            "synchronous": bool,
            "timeout": int,
        },
    ),
    "SetDefault": ("set_default", _NAMES),
    "UnregisterModel": ("unregister", _NAMES),
}


Method = Callable[[bytes, Any, Origin], Awaitable[Optional[bytes]]]


def inference_server(models: Models, keys: Keys, health: Health, relays: Relays) -> grpc.aio.Server:
    async def ping(request: bytes, context: Any, origin: Origin) -> bytes:
        status = "Healthy" if models.is_ready() else "Unhealthy"
        return rpc.text_response(json.dumps({"status": status}))

    def refuse_if_loading(request: bytes, context: Any, origin: Origin) -> None:
        if service.IF_READY in context.invocation_metadata():
            call = rpc.read_call(request, models.max_request, origin)
            with reports.refusals(origin, "grpc", call.model):
                if models.find(call.model, call.version).is_loading:
                    raise calls.still_loading(call.model)

    def session_of(context: Any, origin: Origin) -> sessions.Turn | None:
        if turn := models.sessions.turn_in(dict(context.invocation_metadata())):
            named = [(sessions.ID_HEADER, turn.id)] if turn.starts else []
            context.set_trailing_metadata([(ids.HEADER, origin.id), *named])
        return turn

    async def predictions(request: bytes, context: Any, origin: Origin) -> bytes:
        refuse_if_loading(request, context, origin)
        turn = session_of(context, origin)
        return await rpc.predictions(models, request, origin, context.time_remaining(), turn)

    async def stream_predictions(request: bytes, context: Any, origin: Origin) -> None:
        refuse_if_loading(request, context, origin)
        turn = session_of(context, origin)
        messages = rpc.stream_predictions(models, request, origin, context.time_remaining(), turn)
        await _write_stream(messages, context, relays, origin)

    async def stream_predictions_2(request: bytes, context: Any, origin: Origin) -> None:
        text = 'StreamPredictions2 is for sequenceBatching, which needs engine="torchserve"'
        raise calls.Failure(text, 501, "NotImplemented", "UNIMPLEMENTED")

    keyed = functools.partial(_keyed, models.name, keys, INFERENCE, relays, models.max_request)
    methods: dict[str, Any] = {
        "Ping": grpc.stream_unary_rpc_method_handler(keyed(ping)),
        "Predictions": grpc.stream_unary_rpc_method_handler(keyed(predictions)),
        "StreamPredictions": grpc.stream_stream_rpc_method_handler(keyed(stream_predictions)),
        "StreamPredictions2": grpc.stream_stream_rpc_method_handler(keyed(stream_predictions_2)),
    }
    config = models.config
    options = {
        "grpc.max_receive_message_length": min(config.limits.request + _SMALL_BYTES, _LONGEST_MS),
        "grpc.max_connection_age_ms": _milliseconds(config.connection_age),
        "grpc.max_connection_age_grace_ms": _milliseconds(config.connection_grace),
    }
    services = {
        service.NAME: methods,
        triton.NAME: _triton_rpcs(models, keys, health, relays),
        _HEALTH: _health_rpcs(health, models),
    }
    return _server(relays, services, options)


def _triton_rpcs(models: Models, keys: Keys, health: Health, relays: Relays) -> dict[str, Any]:
    async def check(method: str, request: bytes, context: Any) -> bytes:
        try:
            return triton.health(health, method, _small(request))
        except Error:
            return b""

    async def answer(method: str, request: bytes, context: Any, origin: Origin) -> bytes:
        peer = cast("tuple[Any, ...]", relays.trust(context).peer)
        caller = caller_at(peer, dict(context.invocation_metadata()))
        return await triton.answer(
            models, method, request, origin, context.time_remaining(), caller
        )

    async def stream(_: bytes, context: Any, origin: Origin) -> None:
        requests = _requests_of(context, relays, models)
        metadata = dict(context.invocation_metadata())
        messages = triton.stream(models, requests, origin, context.time_remaining(), metadata)
        await _write_stream(messages, context, relays, origin)

    keyed = functools.partial(
        _keyed, models.name, keys, INFERENCE, relays, models.max_request, restated=triton.restated
    )
    methods: dict[str, Any] = {
        triton.STREAM_METHOD: grpc.stream_stream_rpc_method_handler(keyed(stream, reads=False))
    }
    for name in triton.HEALTH_METHODS:
        methods[name] = grpc.unary_unary_rpc_method_handler(functools.partial(check, name))
    for name in triton.METHODS:
        methods[name] = grpc.stream_unary_rpc_method_handler(keyed(functools.partial(answer, name)))
    return methods


async def _write_stream(
    messages: AsyncGenerator[bytes, None], context: Any, relays: Relays, origin: Origin
) -> None:
    """The server drops unread messages by cancelling this task, for which gRPC sends no status."""
    caller = relays.trust(context)
    message = b""
    try:
        async for message in messages:
            await context.write(message)
    except asyncio.CancelledError:  # or the caller has left, and then nobody gets the status
        caller.count_unread(context, len(message))  # gRPC keeps the one that it is sending
        text = "the stream's replies went unread for too long, and the server has dropped them"
        raise calls.from_handler(text, 429).of_call(origin.id) from None
    finally:
        await messages.aclose()


async def _requests_of(context: Any, relays: Relays, models: Models) -> AsyncIterator[bytes]:
    """A stream may stay open for good, so it is ended when the server stops."""
    caller = relays.trust(context)
    while True:
        reading = asyncio.ensure_future(caller.read(context, may_idle=True))
        try:
            while not (reading.done() or models.is_draining):
                await asyncio.wait([reading], timeout=_IDLE_CHECK_S)
            if not reading.done():
                raise calls.from_handler("the server is stopping; open a new stream", 503)
        finally:
            reading.cancel()
        if reading.result() is grpc.aio.EOF:
            return
        yield await _inflated(reading.result(), models.max_request)


def management_server(management: Management, keys: Keys, relays: Relays) -> grpc.aio.Server:
    def handler(method: Callable[[Parameters], Awaitable[Answer]], kinds: Any) -> Any:
        async def answer(request: bytes, context: Any, origin: Origin) -> bytes:
            _, document = await method(read_parameters(request, kinds))
            is_status = isinstance(document, dict) and "status" in document
            return rpc.text_response(document["status"] if is_status else json.dumps(document))

        return grpc.stream_unary_rpc_method_handler(
            _keyed(native.NAME, keys, MANAGEMENT, relays, _SMALL_BYTES, answer)
        )

    methods = {
        name: handler(getattr(management, method), kinds)
        for name, (method, kinds) in _MANAGEMENT_RPCS.items()
    }
    return _server(
        relays, {_MANAGEMENT: methods}, {"grpc.max_receive_message_length": _SMALL_BYTES}
    )


def _keyed(
    engine: str,
    keys: Keys,
    kind: str,
    relays: Relays,
    limit: int,
    method: Method,
    *,
    reads: bool = True,
    restated: Callable[[calls.Failure], calls.Failure] = lambda failure: failure,
) -> Any:
    """gRPC is told that requests come as a stream, so that it reads none before the key's check.

    Without `reads`, the method reads its requests itself.
    """

    async def reply_to(context: Any, origin: Origin) -> bytes | None:
        keys.check(kind, key_of(rpc.authorization_in(context.invocation_metadata())))
        caller = relays.trust(context)
        if (request := await caller.read(context) if reads else b"") is grpc.aio.EOF:
            raise calls.bad_request("the call ended without a request")
        if request.startswith(_COMPRESSED):
            request = await _inflated(request, limit)
        reply = await method(request, context, origin)
        if reply and len(reply) >= _SMALL_BYTES:
            caller.count_unread(context, len(reply))
        return reply

    async def answer(requests: object, context: Any) -> bytes | None:
        origin = rpc.origin_of(context)
        try:
            return await reply_to(context, origin)
        except Error as error:
            fail(context, origin, as_failure(error))
            return b""

    def fail(context: Any, origin: Origin, failure: calls.Failure) -> None:
        if kind == INFERENCE and not failure.request_id:  # with its id, it has been reported
            failure = reports.refused(origin, "grpc", failure)
        rpc.set_failure(context, restated(failure), engine)

    return answer


async def _inflated(request: bytes, limit: int) -> bytes:
    if not request.startswith(_COMPRESSED):
        return request
    try:
        return await asyncio.to_thread(inflate, request, limit)
    except TooLarge:
        raise calls.too_large("request", limit) from None


def _small(request: bytes) -> bytes:
    """A health check, which comes without a key. Raises `Error` for one that is large."""
    if len(request) > _MAX_CHECK_BYTES:
        raise calls.too_large("request", _MAX_CHECK_BYTES)
    return inflate(request, _MAX_CHECK_BYTES) if request.startswith(_COMPRESSED) else request


def read_parameters(request: bytes, kinds: Mapping[str, type]) -> Parameters:
    """A zero or an empty text is left out, as protobuf cannot tell it from an absent field."""
    fields = ProtoFields(memoryview(request), Budget())
    given = {}
    for number, (name, kind) in enumerate(kinds.items(), 1):
        value = fields.text(number) if kind is str else kind(fields.integer(number))
        if value or kind is bool:
            given[name] = str(value)
    return given


def _health_rpcs(health: Health, models: Models) -> dict[str, Any]:
    """A service's name is empty for the whole server, or else is a model's."""
    watches: set[object] = set()

    def status_of(request: bytes) -> int:
        try:
            name = read_parameters(_small(request), {"service": str}).get("service", "")
            model = "" if name in (service.NAME, triton.NAME) else name
            return _SERVING if health.is_ready(model) else _NOT_SERVING
        except Error:
            return _SERVICE_UNKNOWN

    async def check(request: bytes, context: Any) -> bytes:
        if (status := status_of(request)) == _SERVICE_UNKNOWN:
            rpc.set_failure(context, calls.not_found("there is no such model"), models.name)
        return integer_field(1, status)

    async def watch(request: bytes, context: Any) -> None:
        told = None
        is_surplus = len(watches) >= _MAX_WATCHES
        watches.add(context)
        try:
            while True:
                # An open stream would keep the server from stopping.
                is_last = is_surplus or models.is_draining
                if told != (status := status_of(request)):
                    await context.write(integer_field(1, told := status))
                if is_last:
                    return
                await asyncio.sleep(_WATCH_S)
        finally:
            watches.discard(context)

    return {
        "Check": grpc.unary_unary_rpc_method_handler(check),
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
    }


def _server(
    relays: Relays, services: Mapping[str, dict[str, Any]], options: Mapping[str, int]
) -> grpc.aio.Server:
    options = {
        "grpc.max_send_message_length": -1,
        "grpc.per_message_decompression": 0,  # it would inflate a stranger's health check too
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 1000,
        **options,
    }
    handlers = [grpc.method_handlers_generic_handler(*each) for each in services.items()]
    server = grpc.aio.server(handlers=handlers, options=list(options.items()))
    server.add_insecure_port(f"unix:{relays.path}")
    return server


def _milliseconds(seconds: float) -> int:
    return _LONGEST_MS if math.isinf(seconds) else min(round(seconds * 1000), _LONGEST_MS)
