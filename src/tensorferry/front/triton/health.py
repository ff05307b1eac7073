"""Health checks over HTTP. They need no key, and wait in no queue."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, Protocol

from tensorferry.protocol.calls import Failure

_MODEL_READY = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/ready")

Answer = tuple[int, Any]  # a status, and a document for JSON


class Readiness(Protocol):
    """The part of an `Engine` that health checks need."""

    def versions_of(self, name: str) -> Collection[str]: ...

    def is_ready(self, name: str = "", version: str = "") -> bool: ...


def http_answer(engine: Readiness, path: str) -> Answer | None:
    """None if the path is not a health route."""
    if path in ("", "/"):  # KServe's first protocol
        return 200, {"status": "alive"}
    if path == "/v2/health/live":
        return 200, {"live": True}
    if path == "/v2/health/ready":
        return readiness(engine.is_ready(), {})
    if not (match := _MODEL_READY.fullmatch(path)):
        return None
    try:
        return readiness(is_model_ready(engine, match[1], match[2] or ""), {"name": match[1]})
    except Failure as failure:
        return failure.status, {"error": failure.text}


def is_model_ready(engine: Readiness, name: str, version: str) -> bool:
    return engine.is_ready(name, version_meant(engine, name, version))


def version_meant(engine: Readiness, name: str, version: str) -> str:
    """Triton's versions are whole numbers, so its 1 is our 1.0."""
    if not version.isdecimal():
        return version
    known = engine.versions_of(name)
    return f"{version}.0" if version not in known and f"{version}.0" in known else version


def readiness(is_ready: bool, about: dict[str, Any]) -> Answer:
    if is_ready:
        return 200, {**about, "ready": True}
    return 503, {**about, "ready": False, "error": "it is not ready for calls"}
