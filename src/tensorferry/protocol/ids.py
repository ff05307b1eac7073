"""What lets one call be followed: its request id, and the trace that it is a part of.

Callers choose ids, and two may choose the same. So an id must never decide where a reply goes.
"""

from __future__ import annotations

import itertools
import os
import re
import uuid
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensorferry.errors import quoted

HEADER = "x-request-id"
TRACE_HEADERS = ("traceparent", "tracestate")  # W3C Trace Context
MAX_CHARS = 128
MAX_TRACE_CHARS = 512  # of each header. One that is longer, or not printable, is dropped

# What an HTTP header and gRPC's metadata both carry unchanged.
is_valid = re.compile(rf"(?! )[ -~]{{1,{MAX_CHARS}}}(?<! )").fullmatch
_is_trace = re.compile(f"[ -~]{{1,{MAX_TRACE_CHARS}}}").fullmatch
_UNSENDABLE = re.compile("[^ -~]")

new: Callable[[], str]  # call it as `ids.new()`, since a fork replaces it


class Origin(NamedTuple):
    id: str
    trace: Mapping[str, str] = {}  # the caller's TRACE_HEADERS


def checked(request_id: object, most: int = MAX_CHARS) -> str:
    if not isinstance(request_id, str):
        raise TypeError(f"expected request_id to be a str, got {type(request_id).__name__}")
    if not is_valid(request_id) or len(request_id) > most:
        raise ValueError(
            f"expected request_id to be 1 to {most} printable ASCII characters, with no "
            f"space at either end, got {quoted(request_id)}"
        )
    return request_id


def origin_in(headers: Mapping[str, str]) -> Origin:
    """A proxy may have set the id, which the caller cannot help. So a bad one is repaired."""
    given = _UNSENDABLE.sub("?", headers.get(HEADER, "")[:MAX_CHARS]).strip()
    return Origin(given or new(), trace_in(headers))


def trace_in(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in TRACE_HEADERS if _is_trace(headers.get(name, ""))}


def _start_anew() -> None:
    """Ids look like UUIDs, but only their start is random, as a whole UUID takes far longer."""
    global new
    start = str(uuid.uuid4())[:24]
    new = map(f"{start}{{:012x}}".format, itertools.count(1)).__next__


_start_anew()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
