"""A worker's lines in TorchServe's log."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence

from tensorferry.errors import printable

_MAX_LINE_CHARS = 2000
_MAX_LINES = 200


def note(text: str) -> None:
    """Write to stdout, which TorchServe logs as information."""
    print(f"tensorferry: {printable(text[:_MAX_LINE_CHARS])}", flush=True)


def write(text: str, cause: BaseException | None = None) -> None:
    """Write to stderr, which TorchServe logs as warnings.

    The frontend treats lines that start with `[METRICS]` or `[PID]` as commands. Our text can
    include a caller's, so every line gets a prefix.
    """
    _write([text, *(lines_of(cause) if cause is not None else [])])


def failure(request_id: str, text: str, lines: Sequence[str]) -> None:
    _write([f"request {request_id} failed: {text}", *lines])


def lines_of(cause: BaseException) -> list[str]:
    """Its traceback, within bounds."""
    whole = "".join(traceback.format_exception(None, cause, cause.__traceback__))
    return [line[:_MAX_LINE_CHARS] for line in whole.split("\n", _MAX_LINES) if line]


def _write(lines: Sequence[str]) -> None:
    sys.stderr.write(
        "".join(f"tensorferry: {printable(line[:_MAX_LINE_CHARS])}\n" for line in lines if line)
    )
    sys.stderr.flush()
