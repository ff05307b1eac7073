"""A server's log, as text or JSON. Finds in it that the server is ready, and notes for the user."""

from __future__ import annotations

import contextlib
import datetime
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

READY_LINE = "every model is ready"
TRACING = "tracing"  # the source of a warning that traces are not sent

_READY = re.compile(rf"\S+ INFO front - {READY_LINE}")
_FRONT_WARNING = re.compile(r"\S+ WARNING front - ")
_NOTES = [
    re.compile(r"\S+ \w+ +W-\d+-(\S+)_\S+-stdout - tensorferry: (.*)"),  # from a worker
    re.compile(r"\(ServeReplica:tensorferry:(\S+) pid=[^)]*\) tensorferry: (.*)"),  # from a replica
    re.compile(rf"\S+ WARNING ({TRACING}) - (.*)"),
    # From Ray itself, for example when a replica is waiting for a free core.
    re.compile(r"\(ServeController .* -- Deployment '(\S+)' in application 'tensorferry' (.*)"),
]
_WARNING = "warning: "
_JSON_START = '{"time": '


class Note(NamedTuple):
    model: str
    text: str


def json_line(
    message: str, level: str = "INFO", source: str = "server", fields: Mapping[str, object] = {}
) -> str:
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "source": source, "message": message, **fields})


def as_json(line: str) -> str:
    """Wrap a line that did not pass through the front's log, such as a library's or a crash's."""
    return line if _as_text(line) is not line else json_line(line)


def says_ready(line: str) -> bool:
    return bool(_READY.fullmatch(_as_text(line)))


def is_front_warning(line: str) -> bool:
    """Such as the line of a failed or slow call."""
    return bool(_FRONT_WARNING.match(_as_text(line)))


def note_in(line: str) -> Note | None:
    line = _as_text(line)
    match = next(filter(None, (pattern.match(line) for pattern in _NOTES)), None)
    return Note(match[1], match[2]) if match else None


def warning_in(line: str) -> str | None:
    """The line's warning, if it has one, with the model's name added."""
    if (note := note_in(line)) and note.text.startswith(_WARNING):
        return f"{_WARNING}{note.model}: {note.text.removeprefix(_WARNING)}"
    return None


def _as_text(line: str) -> str:
    """A line from `json_line` as the text format starts it, or any other line unchanged."""
    if line.startswith(_JSON_START):
        with contextlib.suppress(ValueError, KeyError):
            return "{time} {level} {source} - {message}".format_map(json.loads(line))
    return line
