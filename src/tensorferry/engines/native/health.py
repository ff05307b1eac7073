"""The Open Inference Protocol's health routes. They need no key, and wait in no queue."""

from __future__ import annotations

import re
import time
from typing import Any

from tensorferry.engines.native.models import Models
from tensorferry.protocol.calls import Failure

_MODEL_READY = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/ready")
_WATCHED_S = 15.0


class Health:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._asked_at = -_WATCHED_S

    @property
    def is_watched(self) -> bool:
        """Whether a balancer seems to be asking, and so should be told before the ports close."""
        return time.monotonic() - self._asked_at < _WATCHED_S

    def is_ready(self, name: str = "", version: str = "") -> bool:
        """Raises `Failure` for an unknown model."""
        self._asked_at = time.monotonic()
        return self._models.is_ready(name, version)

    def answer(self, path: str) -> tuple[int, dict[str, Any]] | None:
        """The status and the document, if the path is a health route."""
        if path == "/v2/health/live":
            return 200, {"live": True}
        if path == "/v2/health/ready":
            return _readiness(self.is_ready(), {})
        if not (match := _MODEL_READY.fullmatch(path)):
            return None
        try:
            return _readiness(self.is_ready(match[1], match[2] or ""), {"name": match[1]})
        except Failure as failure:
            return failure.status, {"error": failure.text}


def _readiness(is_ready: bool, document: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    return 200 if is_ready else 503, {**document, "ready": is_ready}
