"""The lines of a server's log that its user should see, as they are about a model."""

from __future__ import annotations

import re
from typing import NamedTuple

_PATTERNS = [
    re.compile(r"\S+ \w+ +W-\d+-(\S+)_\S+-stdout - tensorferry: (.*)"),  # of a TorchServe worker
    re.compile(r"\(ServeReplica:tensorferry:(\S+) pid=[^)]*\) tensorferry: (.*)"),  # of a replica
    # Ray's own, such as that a replica waits for a free core.
    re.compile(r"\(ServeController .* -- Deployment '(\S+)' in application 'tensorferry' (.*)"),
]
_WARNING = "warning: "


class Note(NamedTuple):
    model: str
    text: str


def note_in(line: str) -> Note | None:
    match = next(filter(None, (pattern.match(line) for pattern in _PATTERNS)), None)
    return Note(match[1], match[2]) if match else None


def warning_in(line: str) -> str | None:
    """A note that is a warning, with its model's name."""
    if (note := note_in(line)) and note.text.startswith(_WARNING):
        return f"{_WARNING}{note.model}: {note.text.removeprefix(_WARNING)}"
    return None
