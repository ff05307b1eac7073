"""Reads in TorchServe's log why a model did not load."""

from __future__ import annotations

import re

_FRONTEND = r"(?m)^\S+ \w+ +(\S+)(?<!-stdout|-stderr) - "
_NOT_REGISTERED = re.compile(_FRONTEND + r"Failed to load model: (.*)\n?(\D.*)?")
_FAILED_TWICE = re.compile(_FRONTEND + "Auto recovery failed again")
_OUTPUT = re.compile(r"(?m)^\S+ \w+ +(W-\d+-\S+)-stdout - (.*)")
_FATAL = re.compile(
    r"(?m)^(Backend worker process died|Failed to load model \S+, exception|Load model \S+ \w+ OOM)"
)
_EXCEPTION = re.compile(r"(?m)^  .*\n(?:tensorferry\.errors\.\w+: )?(\S.*)")  # ends a traceback
# TorchServe raises these after the real error.
_AFTERMATH = re.compile(r"RuntimeError: 50\d - |.*No module named 'ts\.torch_handler\.")


def load_failure(log: str) -> str | None:
    """The frontend may drop a failed worker's last lines, so a silent one gets a second try."""
    outputs: dict[str, list[str]] = {}
    for worker, line in _OUTPUT.findall(log):
        outputs.setdefault(worker, []).append(line)
    for worker, lines in outputs.items():
        if error := _fatal_error("\n".join(lines)):
            return f"{_model_of(worker)} failed to load: {error}"
    if found := _FAILED_TWICE.search(log):
        why = "it crashed, was killed for lack of memory, or passed startupTimeout"
        return f"{_model_of(found[1])} failed to load: {why}"
    if found := _NOT_REGISTERED.search(log):
        return f"a model failed to load: {found[2]} {found[3] or ''}".strip()
    return None


def _fatal_error(output: str) -> str | None:
    fatal = _FATAL.search(output)
    errors: list[str] = _EXCEPTION.findall(output, fatal.start()) if fatal else []
    return next((error for error in reversed(errors) if not _AFTERMATH.match(error)), None)


def _model_of(worker: str) -> str:
    """A worker is called W-PORT-MODEL_VERSION."""
    name, _, version = worker.split("-", 2)[-1].rpartition("_")
    return f'model "{name}" (version {version})'
