"""A request's call options, checked."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tensorferry.errors import InvalidInput, quoted
from tensorferry.protocol.segments import Reference
from tensorferry.wire.header import MAX_CACHED_BYTES, MAX_CACHED_HEADERS, Header


class CallOptions(NamedTuple):
    outputs: list[str] | None = None
    ask: object = None
    accept: int | None = None  # the caller understands notices, and takes a reply this large
    stream: bool = False  # the RPC is StreamPredictions; TorchServe does not tell the handler
    ticket: str | None = None
    reply_to: Reference | None = None
    request_in: Reference | None = None
    request_size: int = 0
    values: bool = False  # on a stream: send each value that `forward` yields
    timing: str | None = None  # the tag to put before the timing, at the reply's end
    alone: bool = False  # a device failed on an earlier try, so do not batch this request
    session: bool = False  # the client carries a session's state, beside the value


def options_in(header: Header, over_http: bool = False) -> CallOptions:
    return (_parse_cached if header.data_start <= MAX_CACHED_BYTES else _parse)(header, over_http)


def _parse(header: Header, over_http: bool) -> CallOptions:
    call = header.fields.get("call", {})
    if not isinstance(call, dict):
        raise InvalidInput(f"expected the call options to be an object, got {quoted(call)}")
    outputs = typed(call, "outputs", list)
    if outputs and not all(isinstance(name, str) for name in outputs):
        raise InvalidInput(f"expected outputs to be a list of names, got {quoted(outputs)}")
    accept = typed(call, "accept", int)
    if over_http or accept is None:
        return CallOptions(outputs, call.get("ask"))
    stream = bool(typed(call, "stream", bool))
    return CallOptions(
        outputs,
        call.get("ask"),
        accept,
        stream,
        typed(call, "ticket", str),
        reference_in(call, "reply_to"),
        reference_in(call, "request_in"),
        typed(call, "request_size", int) or 0,
        stream and bool(typed(call, "values", bool)) and not call.keys() & {"ask", "ticket"},
        typed(call, "timing_tag", str),
        bool(typed(call, "alone", bool)),
        bool(typed(call, "session", bool)) and not call.keys() & {"ask", "ticket"},
    )


_parse_cached = functools.lru_cache(maxsize=MAX_CACHED_HEADERS)(_parse)


def typed(call: dict[str, Any], name: str, kind: type) -> Any:
    value = call.get(name)
    if value is not None and type(value) is not kind:
        raise InvalidInput(f"call option {name}: expected {kind.__name__}, got {quoted(value)}")
    return value


def reference_in(call: dict[str, Any], name: str) -> Reference | None:
    parts = typed(call, name, list)
    if parts is None:
        return None
    if [type(part) for part in parts] != [int, int, str]:
        raise InvalidInput(f"call option {name}: expected [pid, fd, secret]")
    return Reference(*parts)
