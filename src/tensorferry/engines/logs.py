"""Reads what a server reports: a model's notes for the user, and why a model did not load."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# A subfolder of the server's folder, with a copy of worker_hook.py and the workers' saved errors.
HOOK_FOLDER = "hook"
LOG_SETTLE_S = 0.5  # for the rest of a failure's lines to reach the log

_FAILED = re.compile(
    r"\S+ \w+ +\S+(?<!-stdout|-stderr) - (?:Load model failed|Failed to load model): (.*)"
)
_WORKER = re.compile(r"\S+ \w+ +W-(\d+)-(\S+)_(\S+?)(?:-stdout|-stderr)? - ")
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


def note_in(line: str) -> Note | None:
    match = next(filter(None, (pattern.match(line) for pattern in _NOTES)), None)
    return Note(match[1], match[2]) if match else None


def warning_in(line: str) -> str | None:
    """The line's warning, if it has one, with the model's name added."""
    if (note := note_in(line)) and note.text.startswith(_WARNING):
        return f"{_WARNING}{note.model}: {note.text.removeprefix(_WARNING)}"
    return None


def saved_errors(folder: Path) -> dict[str, Path]:
    """The error file of each failed worker, by the worker's id. `folder` is the server's folder."""
    return {path.name: path for path in (folder / HOOK_FOLDER).glob("[0-9]*")}


def load_failure(log: Sequence[str], folder: Path) -> str | None:
    """The error, if a worker or a model in `log` failed to load."""
    saved = saved_errors(folder)
    for worker in filter(None, map(_WORKER.match, log)):
        if path := saved.get(worker[1]):
            cause = path.read_text(encoding="utf-8")
            return f'model "{worker[2]}" (version {worker[3]}) failed to load: {cause}'
    for index, line in enumerate(log):
        if failed := _FAILED.match(line):
            # Java's exception, if there is one, is on the next line.
            detail = [text for text in log[index + 1 : index + 2] if not text[:1].isdigit()]
            if "Worker died" in failed[1]:
                detail.append(
                    "It crashed, was killed for lack of memory, or passed startupTimeout."
                )
            return " ".join([f"a model failed to load: {failed[1]}", *detail])
    return None
