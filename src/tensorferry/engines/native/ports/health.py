"""Answers health checks, and notices whether anything sends them."""

from __future__ import annotations

import time
from collections.abc import Collection

from tensorferry.engines.native.models import Models
from tensorferry.front.triton.health import Answer, http_answer

_WATCHED_S = 15.0


class Health:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._asked_at = -_WATCHED_S

    @property
    def is_watched(self) -> bool:
        """Whether a balancer seems to be asking, and so should be told before the ports close."""
        return time.monotonic() - self._asked_at < _WATCHED_S

    def versions_of(self, name: str) -> Collection[str]:
        return self._models.versions_of(name)

    def is_ready(self, name: str = "", version: str = "") -> bool:
        """Raises `Failure` for an unknown model."""
        self._asked_at = time.monotonic()
        return self._models.is_ready(name, version)

    def answer(self, path: str) -> Answer | None:
        """The status and the document, if the path is a health route."""
        return http_answer(self, path)
