"""The caller's current span, if it uses OpenTelemetry. The client makes no spans of its own."""

from __future__ import annotations

import functools
from typing import Any

from tensorferry.protocol import ids

API_MODULE = "opentelemetry.trace"  # a caller that has not imported this has no span


def current_trace() -> dict[str, str]:
    """As headers."""
    headers: dict[str, str] = {}
    _propagator().inject(headers)
    return headers and ids.trace_in(headers)


@functools.cache
def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
