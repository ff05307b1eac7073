"""Makes a call's spans once it has ended, from the times that the front and its worker noted.

So workers, which fork, need no exporter. Only `tracing.start` imports this module.
"""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tensorferry import __version__
from tensorferry.engines.native.reporting.records import Record

_LAST_SPANS_S = 2.0
_NANO = 10**9


class Spans:
    """A thread sends them, and they are dropped if too many wait. No call waits for a collector."""

    def __init__(self, exporter: SpanExporter) -> None:
        # It would warn of each call with a malformed `tracestate`, and quote that.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "tensorferry"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tensorferry", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def add(self, record: Record) -> str:
        """Returns the trace's id, or nothing if the call is not sampled."""
        offset = time.time_ns() - time.monotonic_ns()

        def at(seconds: float) -> int:
            return round(seconds * _NANO) + offset

        call = self._tracer.start_span(
            # Not the name of a model that is unknown, as tools group spans by their names.
            f"predict {record.model}" if record.version else "predict",
            self._propagator.extract(record.origin.trace, Context()),
            trace.SpanKind.SERVER,
            _attributes_of(record),
            start_time=at(record.queued_at),
        )
        if not call.is_recording():
            return ""
        inside = trace.set_span_in_context(call, Context())
        steps = dict(record.steps)
        if record.ended_at > record.queued_at:
            steps["queue"] = record.queued_at, record.started_at or record.ended_at, False
        for name, (started, ended, has_failed) in steps.items():
            span = self._tracer.start_span(name, inside, start_time=at(started))
            if name == "forward":
                span.set_attribute("tensorferry.batch_size", record.batch_size)
                # The calls that shared a pass have the same start, and no other calls do.
                span.set_attribute("tensorferry.pass", f"{round(started * _NANO):x}")
            if has_failed:
                _mark_error(span, record.code)
            span.end(at(ended))
        if record.is_failure:
            _mark_error(call, record.code)
        call.end(at(record.ended_at))
        return trace.format_trace_id(call.get_span_context().trace_id)

    def close(self) -> None:
        """The SDK's own shutdown would wait half a minute for a collector that is gone."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_SPANS_S)


def _attributes_of(record: Record) -> dict[str, Any]:
    texts = {
        "tensorferry.request_id": record.origin.id,
        "tensorferry.model": record.model,
        "tensorferry.version": record.version,
        "tensorferry.protocol": record.protocol,
    }
    return {name: text for name, text in texts.items() if text}


def _mark_error(span: trace.Span, code: str) -> None:
    """Only the code, as an error's text may hold the caller's values."""
    span.set_status(trace.StatusCode.ERROR, code)
    span.set_attribute("error.type", code)
