"""What the server says of itself and its models, and of the features that it lacks."""

from __future__ import annotations

import json
import urllib.parse
from typing import Any

from tensorferry.front.engine import Engine
from tensorferry.front.triton.health import version_meant
from tensorferry.interop.triton.server import METADATA
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Call, Failure, Response
from tensorferry.protocol.failures import read_failure
from tensorferry.protocol.ids import Origin

STATISTICS = "Triton's statistics are not supported; read the server's Prometheus metrics"
LOADING = "Triton's load and unload are not supported; use tensorferry deploy and remove"
SHARED_MEMORY = (
    "Triton's shared memory is not supported; put the data in the request, or use "
    "tensorferry.Client, which has its own"
)
TRACING = "Triton's trace settings are not supported; the server sends OpenTelemetry traces"
LOGGING = "Triton's log settings are not supported; the log is set up when the server starts"
GENERATING = (
    "Triton's generate routes are not supported; post the same JSON to /predictions/NAME, with "
    "Accept: text/event-stream for a stream"
)


def server_metadata(engine: Engine) -> dict[str, Any]:
    sequences = ["sequence"] if engine.takes_sequences else []
    return METADATA | {"extensions": [*METADATA["extensions"], *sequences]}


def repository_index(engine: Engine, *, only_ready: bool) -> list[dict[str, str]]:
    index = []
    for name in sorted(engine.model_names()):
        for version in engine.versions_of(name):
            state = "READY" if engine.is_ready(name, version) else "UNAVAILABLE"
            if state == "READY" or not only_ready:
                index.append({"name": name, "version": version, "state": state})
    return index


async def model_metadata(engine: Engine, name: str, version: str, origin: Origin) -> dict[str, Any]:
    metadata = await _ask_a_worker(engine, name, version, origin, "")
    return metadata if version else metadata | {"versions": list(engine.versions_of(name))}


async def model_config(engine: Engine, name: str, version: str, origin: Origin) -> dict[str, Any]:
    return await _ask_a_worker(engine, name, version, origin, "/config")


def unsupported(text: str) -> Failure:
    return Failure(text, 501, "NotImplemented", "UNIMPLEMENTED")


def failure_in(response: Response, origin: Origin) -> Failure:
    """For a worker's response with an error's status."""
    body = memoryview(response.body)
    text = str(read_failure(body) or str(body[: 2**12], "utf-8", "replace") or "Prediction failed")
    return calls.from_handler(text, response.status).of_call(origin.id)


async def _ask_a_worker(
    engine: Engine, name: str, version: str, origin: Origin, route: str
) -> dict[str, Any]:
    """Only a worker knows the signature of every archive."""
    headers = {"url_path": f"v2/models/{urllib.parse.quote(name, safe='')}{route}"}
    version = version_meant(engine, name, version)
    responses = engine.run(Call(name, version, calls.TRITON_ABOUT, (), headers, origin=origin))
    try:
        response = await responses.__anext__()
        if response.status >= 400:
            raise failure_in(response, origin)
        document: dict[str, Any] = json.loads(bytes(response.body))
        return document
    finally:
        await responses.aclose()
