"""What the handler says about errors: the cause to the caller, the traceback to the log."""

import sys
import traceback

from tensorferry.errors import Error, printable

_MAX_LINE_CHARS = 2000
_MAX_LINES = 200


def summary(cause: BaseException) -> str:
    """The cause in one piece of text, with no traceback."""
    try:
        text = str(cause).strip().encode(errors="backslashreplace").decode()
    except Exception:
        text = "(its text cannot be shown)"
    if isinstance(cause, Error):
        return text
    if "Traceback of TorchScript" in text:  # the real cause follows the last marked source line
        lines = text.rpartition("<--- HERE")[2].splitlines()
        start = next((i for i, line in enumerate(lines) if line[:1].isalpha()), 0)
        return "\n".join(lines[start:])
    return f"{type(cause).__name__}: {text}" if text else type(cause).__name__


def note(text: str) -> None:
    """Write to stdout, which TorchServe logs as information."""
    print(f"tensorferry: {printable(text[:_MAX_LINE_CHARS])}", flush=True)


def write(text: str, cause: BaseException | None = None) -> None:
    """Write to stderr, which TorchServe logs as warnings.

    The frontend obeys lines that start `[METRICS]` or `[PID]`, and a caller's text can be in
    ours, so every line gets a prefix.
    """
    lines = [text]
    if cause is not None:
        lines += "".join(traceback.format_exception(cause)).split("\n", _MAX_LINES)
    sys.stderr.write(
        "".join(f"tensorferry: {printable(line[:_MAX_LINE_CHARS])}\n" for line in lines if line)
    )
    sys.stderr.flush()
