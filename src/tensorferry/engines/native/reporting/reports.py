"""Reports how calls have ended: failed and slow ones to the log, and each to its trace.

Like the log itself, this is one for the whole process.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorferry.engines.native.reporting import tracing
from tensorferry.engines.native.reporting.records import Record
from tensorferry.errors import Error, Unauthorized, quoted
from tensorferry.protocol.calls import Failure
from tensorferry.protocol.ids import Origin

if TYPE_CHECKING:
    from tensorferry.engines.native.reporting.spans import Spans

_SLOW_VARIABLE = "TENSORFERRY_SLOW_SECONDS"
_MAX_NAME_CHARS = 200
_MAX_TEXT_CHARS = 2000
_PERIOD_S = 10
_MOST_LINES = 100  # for each code, in one period

slow_seconds = 1.0
spans: Spans | None = None
# An answered call that took less than this has nothing to report.
from_seconds = slow_seconds

_counts: collections.Counter[str] = collections.Counter()  # by code
_log = logging.getLogger(__name__)


def start() -> None:
    """Read the settings from the environment."""
    global slow_seconds, spans, from_seconds
    text = os.environ.get(_SLOW_VARIABLE) or "1"
    try:
        slow_seconds = float(text)
    except ValueError:
        slow_seconds = math.nan
    if not slow_seconds >= 0:
        raise Error(f"expected {_SLOW_VARIABLE} to be 0 or more, or inf, got {quoted(text)}")
    spans = tracing.start()
    from_seconds = 0 if spans else slow_seconds


def stop() -> None:
    _end_period()
    if spans:
        spans.close()


def ended(record: Record) -> None:
    trace_id = spans.add(record) if spans else ""
    answered_at = record.first_value_at or record.ended_at  # a stream is long by nature
    if record.is_failure:
        _write(record, "failed call", trace_id)
    elif answered_at - record.queued_at >= slow_seconds:
        _write(record, "slow call", trace_id)


def refused(origin: Origin, protocol: str, failure: Failure, model: str = "") -> Failure:
    """Report a call that got no place in a queue. Returns the failure for its caller."""
    now = time.monotonic()
    record = Record(origin, model[:_MAX_NAME_CHARS], failure.version, protocol, now, now)
    record = record.failed_with(failure)
    is_stranger = record.code == Unauthorized.__name__  # who must not add to anyone's trace
    trace_id = spans.add(record) if spans and not is_stranger else ""
    _write(record, "failed call", trace_id)
    return failure.of_call(origin.id)


@contextlib.contextmanager
def refusals(origin: Origin, protocol: str, model: str = "") -> Iterator[None]:
    """Report a `Failure` in the block, unless it has its call's id, and so has been reported."""
    try:
        yield
    except Failure as failure:
        if failure.request_id:
            raise
        raise refused(origin, protocol, failure, model) from None


def _write(record: Record, message: str, trace_id: str) -> None:
    if not _counts:
        asyncio.get_running_loop().call_later(_PERIOD_S, _end_period)
    _counts[record.code] += 1
    if _counts[record.code] > _MOST_LINES:
        return
    started_at = record.started_at or record.ended_at
    fields = {
        "request_id": record.origin.id,
        "model": record.model,
        "version": record.version,
        "protocol": record.protocol,
        "code": record.code,
        "queue_ms": round((started_at - record.queued_at) * 1000, 1),
        "run_ms": round((record.ended_at - started_at) * 1000, 1),
        "trace_id": trace_id,
        "error": record.error[:_MAX_TEXT_CHARS],
    }
    known = {name: value for name, value in fields.items() if value != ""}
    _log.warning(message, extra={"fields": known, "traceback": record.traceback})


def _end_period() -> None:
    for code, count in _counts.items():
        if count > _MOST_LINES:
            fields = {"code": code, "calls": count - _MOST_LINES}
            _log.warning("too many calls to log each", extra={"fields": fields})
    _counts.clear()
