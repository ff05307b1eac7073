"""TorchServe's gRPC service for inference. Its messages are read and written as raw bytes."""

from __future__ import annotations

import asyncio
import io
import itertools
import math
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import grpc

from tensorferry.errors import DecodeError
from tensorferry.front.engine import Engine
from tensorferry.interop.protobuf import SIZED, Piece, field_spans, sized_field
from tensorferry.protocol import calls, ids, service
from tensorferry.protocol.calls import Call, Failure, Response
from tensorferry.protocol.frames import ENGINE_HEADER
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.sessions import Turn
from tensorferry.wire.memory import prefer_huge_pages
from tensorferry.wire.pieces import Pieces

_MAX_TEXT_BYTES = 2000  # gRPC drops a status of over 8 KiB, and escaping can triple it
_MAX_NAME_BYTES = 2**12
_JOIN_ON_THREAD_BYTES = 2**25  # from this size, malloc maps new pages, which are slow to fill


async def predictions(
    engine: Engine,
    request: bytes,
    origin: Origin,
    seconds: float | None = None,
    session: Turn | None = None,
) -> bytes:
    call = read_call(request, engine.max_request, origin, seconds)
    responses = engine.run(call._replace(session=session) if session else call)
    try:
        async for response in responses:
            if not response.is_final:
                raise calls.streams_its_reply()
        return await _write(response)
    finally:
        await responses.aclose()


async def stream_predictions(
    engine: Engine,
    request: bytes,
    origin: Origin,
    seconds: float | None = None,
    session: Turn | None = None,
) -> AsyncGenerator[bytes, None]:
    call = read_call(request, engine.max_request, origin, seconds)
    responses = engine.run(call._replace(session=session) if session else call)
    try:
        async for response in responses:
            yield await _write(response)
    finally:
        await responses.aclose()


def text_response(text: str) -> bytes:
    """The response of Ping, and of every management RPC."""
    return b"".join(sized_field(service.PREDICTION, text.encode()))


def read_call(request: bytes, limit: int, origin: Origin, seconds: float | None = None) -> Call:
    """Reads only the names. The inputs are for the worker to read."""
    if len(request) > limit:
        raise calls.too_large("request", limit)
    names = {service.MODEL_NAME: "", service.MODEL_VERSION: ""}
    spans = field_spans(memoryview(request))
    try:
        for number, kind, start, end in itertools.islice(spans, calls.MAX_FIELDS):
            if number in names and (kind != SIZED or end - start > _MAX_NAME_BYTES):
                raise DecodeError(f"field {number} is not a name")
            if number in names:
                names[number] = request[start:end].decode()
        if next(spans, None):
            raise DecodeError(f"it has over {calls.MAX_FIELDS:,} fields")
    except (DecodeError, UnicodeDecodeError) as error:
        raise calls.bad_request(f"the request is not a PredictionsRequest: {error}") from None
    name, version = names.values()
    if not name:
        raise calls.bad_request("Parameter model_name is required.")
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    return Call(name, version, calls.PROTOBUF, [request], deadline=deadline, origin=origin)


def authorization_in(metadata: Any) -> str:
    return next((str(value) for name, value in metadata or () if name == "authorization"), "")


def origin_of(context: Any) -> Origin:
    """Also puts the call's id among the trailers of its reply."""
    origin = ids.origin_in(dict(context.invocation_metadata() or ()))
    context.set_trailing_metadata([(ids.HEADER, origin.id)])
    return origin


def set_failure(context: Any, failure: Failure, engine: str) -> None:
    context.set_code(grpc.StatusCode[failure.code])
    text = failure.text.encode()[:_MAX_TEXT_BYTES].decode(errors="ignore")
    context.set_details(text + failure.suffix)
    trailers = {ENGINE_HEADER: engine, ids.HEADER: failure.request_id}
    context.set_trailing_metadata([(name, text) for name, text in trailers.items() if text])


async def joined(pieces: Sequence[Piece]) -> bytes:
    """gRPC takes only bytes. Copying a large reply here would hold up every other call."""
    size = sum(map(len, pieces))
    if size < _JOIN_ON_THREAD_BYTES:
        return b"".join(pieces)
    return await asyncio.to_thread(_joined_without_lock, pieces, size)


def _joined_without_lock(pieces: Sequence[Piece], size: int) -> bytes:
    """A BytesIO can be filled in place, and then returns its memory as bytes without a copy."""
    stream = io.BytesIO(bytes(size))
    with stream.getbuffer() as view:
        prefer_huge_pages(view)
        Pieces(pieces).write_into(view)
    return stream.getvalue()


async def _write(response: Response) -> bytes:
    return await joined(sized_field(service.PREDICTION, response.body, response.trailer))
