"""Reads a server's log: a model's notes for the user, and why a model did not load."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

LOG_SETTLE_S = 0.5  # a traceback arrives line by line

_FAILED = re.compile(
    r"\S+ \w+ +\S+(?<!-stdout|-stderr) - (?:Load model failed|Failed to load model): (.*)"
)
_WORKER_LINE = re.compile(r"\S+ \w+ +W-(\d+-\S+)-stdout - (.*)")
_WORKER_DIED = "Backend worker process died."
# Errors that TorchServe raises after the real cause.
_NOISE = re.compile(
    r"ModuleNotFoundError: No module named 'ts\.torch_handler|RuntimeError: 50\d - "
)
_NOTES = [
    re.compile(r"\S+ \w+ +W-\d+-(\S+)_\S+-stdout - tensorferry: (.*)"),  # from a TorchServe worker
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


def load_failure(log: Sequence[str]) -> str | None:
    """The error, if a model failed to load. TorchServe reports the cause only in its log."""
    for line in log:
        worker = _WORKER_LINE.fullmatch(line)
        if worker and worker[2] == _WORKER_DIED:
            return _worker_error(log, worker[1])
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


def _worker_error(log: Sequence[str], worker: str) -> str:
    matches = filter(None, map(_WORKER_LINE.fullmatch, log))
    output = "\n".join(match[2] for match in matches if match[1] == worker)
    # A traceback's frames are indented. Its error ends at a blank line or the next traceback.
    pattern = r"(?m)^Traceback .*\n(?: .*\n)+(.+(?:\n(?!Traceback|Backend worker|s_name_part).+)*)"
    errors = [text for text in re.findall(pattern, output) if not _NOISE.match(text)]
    cause = errors[-1].removeprefix("tensorferry.errors.Error: ") if errors else output[-2000:]
    name, _, version = worker.partition("-")[2].rpartition("_")
    return f'model "{name}" (version {version}) failed to load: {cause}'
