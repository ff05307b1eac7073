"""One ModelInferRequest, as a call."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncGenerator

from tensorferry.errors import Error
from tensorferry.front.engine import Engine
from tensorferry.front.triton import about, sequences
from tensorferry.front.triton.health import version_meant
from tensorferry.front.triton.sequences import Caller
from tensorferry.interop.protobuf import sized_prefix
from tensorferry.interop.triton import messages
from tensorferry.interop.triton.messages import Head
from tensorferry.protocol import calls, notices, triton
from tensorferry.protocol.calls import Call, Failure, Response
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.segments import SHARE_FROM_BYTES
from tensorferry.wire.header import DATA_ALIGNMENT

_UNUSED_FIELD = 15
_END = notices.notice(notices.END)  # of a stream


def read_head(engine: Engine, request: bytes) -> Head:
    """Raises `Failure`."""
    if len(request) > engine.max_request:
        raise calls.too_large("request", engine.max_request)
    try:
        return messages.read_head(request)
    except Error as error:
        raise calls.bad_request(f"the request is not a ModelInferRequest: {error}") from None


def deadline_in(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def call_for(
    engine: Engine,
    method: str,
    request: bytes,
    head: Head,
    origin: Origin,
    deadline: float,
    caller: Caller,
) -> Call:
    """Raises `Failure`."""
    version = version_meant(engine, head.model, head.version)
    body = [request]
    if len(request) >= SHARE_FROM_BYTES:
        body.insert(0, _padding_before(head.raw_start))
    about_it = {triton.METHOD_HEADER: method}
    call = Call(head.model, version, calls.TRITON, body, about_it, deadline=deadline, origin=origin)
    return sequences.in_sequence(engine, call, head.parameters, caller)


async def responses_to(engine: Engine, call: Call) -> AsyncGenerator[Response, None]:
    """Each is a ModelInferResponse. Raises `Failure`, for the model's own errors too."""
    assert call.origin
    responses = engine.run(call)
    try:
        async for response in responses:
            if response.status >= 400:
                raise about.failure_in(response, call.origin)
            if response.is_final and time.monotonic() > call.deadline:
                raise calls.from_handler("the deadline has passed", 504).of_call(call.origin.id)
            if response.is_final and response.body == _END:
                return
            if response.headers.get("content-type") != triton.PROTOBUF:
                raise about.unsupported(triton.OWN_FORMATS).of_call(call.origin.id)
            yield response
    except Failure as failure:
        raise sequences.explained(failure, call) from None
    finally:
        await responses.aclose()


def _padding_before(start: int) -> bytes:
    """A field that aligns the first raw input, so that the worker need not copy it."""
    size = -(start + 2) % DATA_ALIGNMENT
    return sized_prefix(_UNUSED_FIELD, size) + bytes(size)
