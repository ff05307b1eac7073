"""What tensorferry raises. A message says what was expected, what came, and what to do."""

from __future__ import annotations

import difflib
import itertools
import json
import reprlib
from collections.abc import Iterable


class Error(Exception):
    """The base of every tensorferry error."""

    request_id: str | None = None
    """The id of the call that failed, to search for in the server's log."""


class EncodeError(Error):
    """A value cannot be written in the wire format."""


class DecodeError(Error):
    """Some bytes are not a whole, valid message."""


class InvalidInput(Error):
    """The request is invalid, so sending it again would fail too."""


class InferenceError(Error):
    """The model or its handler failed on this request."""


class ModelNotFound(Error):
    """The server has no such model or version."""


class Unauthorized(Error):
    """The token is missing, wrong or expired."""


class TooLarge(Error):
    """A request or a reply is over a size limit."""


class Unavailable(Error):
    """The server, or a worker for the model, cannot be reached now."""


class SessionLost(Error):
    """A session's state is gone, so its calls would have to be made again in a new one."""


class Timeout(Error, TimeoutError):
    """No answer came in time."""


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python has only from 3.11."""
    vars(error).setdefault("__notes__", []).append(note)


def quoted(text: object, limit: int = 80) -> str:
    """Untrusted text as one short, printable line in quotes."""
    whole = text if isinstance(text, str) else reprlib.repr(text)  # reprlib limits the size
    escaped = json.dumps(whole[:limit], ensure_ascii=False)
    return printable(escaped) + ("..." if len(whole) > limit else "")


def printable(text: str) -> str:
    """The text with line breaks, terminal codes and lone surrogates escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(names: Iterable[str], limit: int = 20) -> str:
    shown = [quoted(name) for name in itertools.islice(names, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit)) or "none"


def suggestion(mistyped: object, known: Iterable[str]) -> str:
    """A "did you mean" hint to append to an error. Empty if no known name is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(mistyped)[:80].lower(), by_lower_case, n=1)
    return f" (did you mean {quoted(by_lower_case[close[0]])}?)" if close else ""


_FLAGS = {
    "raise timeout=": "raise --timeout",
    "pass raw=True": "give --raw",
    "pass key_file=": "pass --key-file",
    ", or token=": "",
    "pass token= the inference key from": "pass --key-file",
    ", or key_file=": "",
    " credentials=": " --ca-file",
    'engine="ray"': "--engine ray",
    "direct=True, but": "--direct was given, but",
}


def with_flags(text: str) -> str:
    """The client's errors name Python's arguments. A command has to name its flags instead."""
    for argument, flag in _FLAGS.items():
        text = text.replace(argument, flag)
    return text
