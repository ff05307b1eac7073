"""What a worker tells the server's log and traces about a call, without the caller's values."""

from __future__ import annotations

import traceback
from pathlib import Path

from tensorferry.errors import DecodeError, Error, InferenceError, InvalidInput
from tensorferry.protocol.link import Steps
from tensorferry.runner import causes
from tensorferry.runner.request import Request
from tensorferry.worker import log
from tensorferry.worker.exchange import Exchange

_PACKAGE = Path(__file__).parent.parent
_MAX_TEXT_CHARS = 2000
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
