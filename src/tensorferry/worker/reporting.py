"""What a worker tells the server's log and traces about a call, without the caller's values."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ts.metrics.caching_metric import CachingMetric

from tensorferry.errors import DecodeError, Error, InferenceError, InvalidInput
from tensorferry.protocol.failures import reported_kind
from tensorferry.protocol.link import Details, Steps
from tensorferry.runner import causes
from tensorferry.runner.request import Request
from tensorferry.worker import log
from tensorferry.worker.exchange import Exchange

_PACKAGE = Path(__file__).parent.parent
_MAX_TEXT_CHARS = 2000
_MAX_METRICS = 10_000  # that a handler may record between two responses
_WITHHELD = "the request is invalid; only its caller is told why"


def described(request: Request, cause: BaseException) -> tuple[str, list[str]]:
    """A failure's text, and its traceback's lines.

    Not `request.error`, to which the runner may have added the values that it blames.
    """
    if isinstance(cause, (InvalidInput, DecodeError)) and _is_from_our_checks(cause):
        return _WITHHELD, []
    # Give the model's own exception even if the request is blamed, as the blame may be wrong.
    is_refusal = isinstance(cause, Error) and not isinstance(request.error, InferenceError)
    return causes.summary(cause)[:_MAX_TEXT_CHARS], [] if is_refusal else log.lines_of(cause)


def report_of(exchange: Exchange) -> tuple[tuple[Any, ...], Details | None]:
    """A call's counts for the metrics, and its details if the front is to report it."""
    request = exchange.request
    if request.error is not None:
        outcome = reported_kind(request.error).__name__
    elif exchange.answer is not None:
        outcome = "probe"
    else:
        outcome = "abandoned" if request.abandoned else "answered"
    details = None
    if outcome != "answered" or request.steps or exchange.instances:
        details = *failure_of(exchange), steps_of(exchange)
    sizes = exchange.request_size, exchange.reply_size, request.batch_size
    return (outcome, *sizes, *request.seconds.values()), details


def collect_metrics(unsent: Callable[[], list[Any]]) -> None:
    """TorchServe would print each of a handler's metrics, for its frontend to parse."""

    def collect(metric: Any, request_id: str, value: float, labels: str) -> None:
        if len(records := unsent()) < _MAX_METRICS:
            about = str(metric.metric_name), metric.metric_type.value, str(metric.unit)
            with contextlib.suppress(TypeError, ValueError):
                records.append((*about, labels, float(value)))

    CachingMetric.emit_metrics = collect


def failure_of(exchange: Exchange) -> tuple[str, list[str]]:
    failures = (request.for_log for request in (exchange.request, *exchange.instances))
    return next(filter(None, failures), ("", []))


def steps_of(exchange: Exchange) -> Steps:
    """A call with several instances has one step of each kind, which covers them all."""
    steps = dict(exchange.request.steps)
    for instance in exchange.instances:
        for name, step in instance.steps.items():
            started, ended, has_failed = steps.get(name, step)
            steps[name] = min(started, step[0]), max(ended, step[1]), has_failed or step[2]
    return steps


def _is_from_our_checks(cause: BaseException) -> bool:
    """Their errors quote the request."""
    frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
    return not frames or _PACKAGE in Path(frames[-1].f_code.co_filename).parents
