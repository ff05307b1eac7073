"""Triton's and KServe's HTTP routes, other than those for inference and health."""

from __future__ import annotations

import re

from tensorferry.errors import DecodeError, quoted
from tensorferry.front.engine import Engine
from tensorferry.front.triton import about, health
from tensorferry.interop.json_text import parse_json
from tensorferry.protocol import calls
from tensorferry.protocol.ids import Origin

PATH = re.compile(r"/v2(/.*)?|/v1/models(/.*)?")
MAX_BODY_BYTES = 2**16

_MODEL = "/v2/models/([^/]+)(?:/versions/([^/]+))?"
_INDEX = "/v2/repository/index"
_LACKING = {
    f"({_MODEL}|/v2/models)/stats": about.STATISTICS,
    "/v2/repository/models/[^/]+/(un)?load": about.LOADING,
    "/v2/(system|cuda)sharedmemory/.*": about.SHARED_MEMORY,
    f"({_MODEL}|/v2)/trace/setting": about.TRACING,
    "/v2/logging": about.LOGGING,
    f"{_MODEL}/generate(_stream)?": about.GENERATING,
}


def check_offered(method: str, path: str) -> None:
    for route, why in _LACKING.items():
        if re.fullmatch(route, path):
            raise about.unsupported(why)
    if method not in ("GET", "HEAD") and path != _INDEX:
        text = f"{quoted(path)} takes no {method}; a request goes to /v2/models/NAME/infer"
        raise calls.Failure(text, 405, "MethodNotAllowedException", "UNIMPLEMENTED")


async def answer(engine: Engine, path: str, body: bytes, origin: Origin) -> health.Answer:
    """Raises `Failure`."""
    if path == "/v2":
        return 200, about.server_metadata(engine)
    if path in ("/v1/models", "/v2/models"):
        return 200, {"models": sorted(engine.model_names())}
    if path == _INDEX:
        return 200, about.repository_index(engine, only_ready=_asks_only_for_ready(body))
    if match := re.fullmatch("/v1/models/([^/]+)", path):
        return health.readiness(engine.is_ready(match[1]), {"name": match[1]})
    if match := re.fullmatch(f"{_MODEL}(/config)?", path):
        ask = about.model_config if match[3] else about.model_metadata
        return 200, await ask(engine, match[1], match[2] or "", origin)
    raise calls.not_found(f"{quoted(path)} is not served; use /v2/models/NAME/infer")


def _asks_only_for_ready(body: bytes) -> bool:
    try:
        return parse_json(body or b"{}").get("ready") is True
    except (DecodeError, AttributeError):
        raise calls.bad_request('expected no body, or JSON such as {"ready": true}') from None
