"""Finds in a server's log that it is ready, and a model's notes for the user."""

from __future__ import annotations

import re
from typing import NamedTuple

READY_LINE = "every model is ready"

_READY = re.compile(rf"\S+ INFO front - {READY_LINE}")
_NOTES = [
    re.compile(r"\S+ \w+ +W-\d+-(\S+)_\S+-stdout - tensorferry: (.*)"),  # from a worker
    re.compile(r"\(ServeReplica:tensorferry:(\S+) pid=[^)]*\) tensorferry: (.*)"),  # from a replica
    # From Ray itself, for example when a replica is waiting for a free core.
    re.compile(r"\(ServeController .* -- Deployment '(\S+)' in application 'tensorferry' (.*)"),
]
_WARNING = "warning: "


class Note(NamedTuple):
    model: str
    text: str


def says_ready(line: str) -> bool:
    return bool(_READY.fullmatch(line))


def note_in(line: str) -> Note | None:
    match = next(filter(None, (pattern.match(line) for pattern in _NOTES)), None)
    return Note(match[1], match[2]) if match else None


def warning_in(line: str) -> str | None:
    """The line's warning, if it has one, with the model's name added."""
    if (note := note_in(line)) and note.text.startswith(_WARNING):
        return f"{_WARNING}{note.model}: {note.text.removeprefix(_WARNING)}"
    return None
