"""Triton's gRPC service, which includes KServe's. Its messages are read and written as bytes."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping

from tensorferry.errors import Error
from tensorferry.front.engine import Engine
from tensorferry.front.rpc import joined
from tensorferry.front.triton import about, inference
from tensorferry.front.triton.about import unsupported
from tensorferry.front.triton.health import Readiness, is_model_ready
from tensorferry.front.triton.sequences import Caller
from tensorferry.front.triton.streams import Stream
from tensorferry.interop.bounds import Budget
from tensorferry.interop.protobuf import ProtoFields, integer_field, write_message
from tensorferry.interop.triton import messages
from tensorferry.protocol import calls, triton
from tensorferry.protocol.calls import Failure
from tensorferry.protocol.ids import Origin

NAME = "inference.GRPCInferenceService"

_LACKING = {
    "ModelStatistics": about.STATISTICS,
    "RepositoryModelLoad": about.LOADING,
    "RepositoryModelUnload": about.LOADING,
    **{
        f"{memory}SharedMemory{verb}": about.SHARED_MEMORY
        for memory in ("System", "Cuda")
        for verb in ("Status", "Register", "Unregister")
    },
    "TraceSetting": about.TRACING,
    "LogSettings": about.LOGGING,
}
_MAX_QUESTION_BYTES = 2**12

HEALTH_METHODS = ("ServerLive", "ServerReady", "ModelReady")  # these need no key
METHODS = (
    *(triton.INFER, "ServerMetadata", "ModelMetadata", "ModelConfig", "RepositoryIndex"),
    *_LACKING,
)
STREAM_METHOD = triton.STREAM_INFER


def health(engine: Readiness, method: str, request: bytes) -> bytes:
    """As on Triton, an unknown model is simply not ready."""
    try:
        if method == "ModelReady":
            name, version = _model_in(request)
            return integer_field(1, bool(name) and is_model_ready(engine, name, version))
        return integer_field(1, method == "ServerLive" or engine.is_ready())
    except Failure:
        return integer_field(1, False)


async def answer(
    engine: Engine,
    method: str,
    request: bytes,
    origin: Origin,
    seconds: float | None,
    caller: Caller,
) -> bytes:
    """One of `METHODS`."""
    if method == triton.INFER:
        return await _infer(engine, request, origin, seconds, caller)
    if method == "ServerMetadata":
        return write_message(messages.SERVER_METADATA, about.server_metadata(engine))
    if method == "ModelMetadata":
        metadata = await about.model_metadata(engine, *_model_in(request), origin)
        return write_message(messages.MODEL_METADATA, metadata)
    if method == "ModelConfig":
        config = await about.model_config(engine, *_model_in(request), origin)
        return write_message(messages.MODEL_CONFIG, {"config": config})
    if method == "RepositoryIndex":
        with _reading(request) as fields:
            only_ready = bool(fields.integer(2))
        index = about.repository_index(engine, only_ready=only_ready)
        return write_message(messages.REPOSITORY_INDEX, {"models": index})
    raise unsupported(_LACKING[method])


def stream(
    engine: Engine,
    requests: AsyncIterator[bytes],
    origin: Origin,
    seconds: float | None,
    metadata: Mapping[str, str],
) -> AsyncGenerator[bytes, None]:
    ends_on_error = metadata.get("triton_grpc_error") == "true"
    deadline = inference.deadline_in(seconds)
    return Stream(engine, origin, deadline, ends_on_error=ends_on_error).replies(requests)


def restated(failure: Failure) -> Failure:
    """With the gRPC status that Triton would give. TorchServe's is INTERNAL for most failures."""
    code = failure.code
    if code == "INTERNAL":
        code = calls.from_handler("", failure.status).code
    same = Failure(failure.text, failure.status, failure.kind, code)
    return same.of_call(failure.request_id) if failure.request_id else same


async def _infer(
    engine: Engine, request: bytes, origin: Origin, seconds: float | None, caller: Caller
) -> bytes:
    head = inference.read_head(engine, request)
    deadline = inference.deadline_in(seconds)
    call = inference.call_for(engine, triton.INFER, request, head, origin, deadline, caller)
    responses = inference.responses_to(engine, call)
    try:
        async for response in responses:
            return await joined([response.body])
        raise unsupported(triton.OWN_FORMATS)
    finally:
        await responses.aclose()


def _model_in(request: bytes) -> tuple[str, str]:
    with _reading(request) as fields:
        return fields.text(messages.MODEL_NAME), fields.text(messages.MODEL_VERSION)


@contextlib.contextmanager
def _reading(request: bytes) -> Iterator[ProtoFields]:
    if len(request) > _MAX_QUESTION_BYTES:
        raise calls.bad_request(f"expected a request of at most {_MAX_QUESTION_BYTES:,} bytes")
    try:
        yield ProtoFields(memoryview(request), Budget())
    except Error as error:
        raise calls.bad_request(f"cannot read the request: {error}") from None
