"""Decides from the standard OTEL_* variables whether to make traces, and where to send them."""

from __future__ import annotations

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

from tensorferry.engines.logs import TRACING
from tensorferry.errors import Error, printable, quoted

if TYPE_CHECKING:
    from tensorferry.engines.native.reporting.spans import Spans

_OTLP_MODULES = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}
_log = logging.getLogger(__name__)


def start() -> Spans | None:
    """A cluster may set the variables for every program, so a fault in them is only a warning."""
    exporter = _variable("OTEL_TRACES_EXPORTER").lower() or ("otlp" if _otlp("ENDPOINT") else "")
    if exporter in ("", "none") or _variable("OTEL_SDK_DISABLED").lower() == "true":
        return None
    try:
        from tensorferry.engines.native.reporting.spans import Spans

        return Spans(_exporter(exporter))
    except ImportError as error:
        why = f"they need a package that is missing ({error}); pip install 'tensorferry[otel]'"
    except Exception as error:
        why = str(error)
    text = printable(f"warning: OTEL_* variables ask for traces, but none are sent: {why}")
    _log.warning("%s", text, extra={"source": TRACING})
    return None


def _exporter(name: str) -> Any:
    if name != "otlp":
        raise Error(f"expected OTEL_TRACES_EXPORTER to be otlp or none, got {quoted(name)}")
    if (protocol := _otlp("PROTOCOL") or "http/protobuf") not in _OTLP_MODULES:
        raise Error(f"expected the protocol to be grpc or http/protobuf, got {quoted(protocol)}")
    return importlib.import_module(_OTLP_MODULES[protocol]).OTLPSpanExporter()


def _otlp(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
