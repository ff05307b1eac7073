"""A worker's lines in TorchServe's log."""

from __future__ import annotations

import sys
import traceback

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
    lines = [text]
    if cause is not None:
        lines += "".join(traceback.format_exception(None, cause, cause.__traceback__)).split(
            "\n", _MAX_LINES
        )
    sys.stderr.write(
        "".join(f"tensorferry: {printable(line[:_MAX_LINE_CHARS])}\n" for line in lines if line)
    )
    sys.stderr.flush()
