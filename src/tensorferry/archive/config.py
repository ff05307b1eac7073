"""The model's YAML config: the user's own, overridden by pack's arguments."""

from __future__ import annotations

import datetime
import difflib
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml

from tensorferry.errors import Error, quoted
from tensorferry.files.disk import opened
from tensorferry.files.mar import DEFAULT_DELAY
from tensorferry.files.yaml_text import parse_yaml
from tensorferry.runner.settings import SECTION, Settings
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.signature import Spec, spec_to_plain

_STARTUP_TIMEOUT_S = 1800  # allows for compiling and warmup; a crash is still reported at once

# TorchServe's own keys. It silently ignores unknown keys, and values of the wrong type.
_NUMBERS = {
    "minWorkers": "workers",
    "maxWorkers": "workers",
    "maxBatchDelay": "milliseconds",
    "responseTimeout": "seconds",
    "startupTimeout": "seconds",
    "maxRetryTimeoutInSec": "seconds",
    "clientTimeoutInMills": "milliseconds",
    "jobQueueSize": "requests",
    "parallelLevel": "processes",
    "sequenceMaxIdleMSec": "milliseconds",
    "sequenceTimeoutMSec": "milliseconds",
    "maxNumSequence": "sequences",
    "maxSequenceJobQueueSize": "requests",
}
_SWITCHES = (
    "useJobTicket",
    "useVenv",
    "continuousBatching",
    "sequenceBatching",
    "asyncCommunication",
)
_OTHERS = ("batchSize", "deviceType", "deviceIds", "parallelType", "torchrun")
_TOP_LEVEL = (*_NUMBERS, *_SWITCHES, *_OTHERS, SECTION)
# TorchServe's modes that a TensorHandler cannot run in: what goes wrong, and what to do instead.
_OTHER_MODES = {
    "asyncCommunication": "every call would fail; add workers to run calls side by side",
    "continuousBatching": "its streams would hang; a generator as forward needs no such key",
    "sequenceBatching": "the client's calls would fail; use client.session to keep state",
    "micro_batching": "it could not stream; batchSize alone makes it batch",
}
_CASE_INSENSITIVE = ("dtype", "batching")  # settings whose values are read in lower case
_YAML_SCALARS = (str, int, float, bool, type(None), bytes, datetime.date, datetime.datetime)
_TYPO_SIMILARITY = 0.85  # high enough to match a typo, but not a handler's own key


def model_config(
    given: Mapping[str, Any] | Path | None, batch_size: int | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    config = _read(given) if isinstance(given, Path) else dict(given or {})
    section = config.get(SECTION) or {}
    if not isinstance(section, Mapping):
        raise Error(f"expected settings under {SECTION}:, got {quoted(section)}")
    for key, value in config.items():
        _check_top_level(key, value)
    if misplaced := next((key for key in section if key in _TOP_LEVEL), None):
        raise Error(f"{misplaced} is TorchServe's setting; move it out of the {SECTION}: section")
    chosen = {key: value for key, value in settings.items() if value is not None}
    config[SECTION] = {**section, **chosen}
    size = config["batchSize"] = config.get("batchSize", 1) if batch_size is None else batch_size
    if type(size) is not int or size < 1:
        raise Error(f"expected a batch size of 1 or more, got {quoted(size)}")
    if "maxBatchDelay" not in config:
        config |= DEFAULT_DELAY
    config.setdefault("startupTimeout", _STARTUP_TIMEOUT_S)
    plain: dict[str, Any] = _plain(config)
    return plain


def check_modes(config: Mapping[str, Any]) -> None:
    """For a TensorHandler. A handler of another kind may be written for these modes."""
    for key, outcome in _OTHER_MODES.items():
        if config.get(key):
            raise Error(f"a TensorHandler cannot run with TorchServe's {key}, as {outcome}")


def write_config(config: Mapping[str, Any], path: Path) -> None:
    path.write_text(yaml.safe_dump(_plain(config), sort_keys=False))


def _check_top_level(key: object, value: object) -> None:
    """A handler may have keys of its own, so an unknown key is refused only if it looks wrong."""
    if key in _NUMBERS and (type(value) is not int or value < 0):
        unit = _NUMBERS[str(key)]
        raise Error(f"{key}: expected a whole number of {unit}, got {quoted(value)}")
    if key in _SWITCHES and type(value) is not bool:
        raise Error(f"{key}: expected true or false, got {quoted(value)}")
    if key in _TOP_LEVEL:
        return
    known = {_normalized(name): name for name in _TOP_LEVEL}
    if _normalized(key) in (_normalized(setting.name) for setting in fields(Settings)):
        advice = f"move it into the {SECTION}: section."
    elif close := difflib.get_close_matches(_normalized(key), known, n=1, cutoff=_TYPO_SIMILARITY):
        advice = f"did you mean {quoted(known[close[0]])}?"
    else:
        return
    raise Error(
        f"the config's key {quoted(key)} would be ignored; {advice} "
        "If your handler reads it, put it under handler:"
    )


def _normalized(key: object) -> str:
    return re.sub(r"[\W_]", "", str(key)).lower()


def _read(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        config = parse_yaml(file.read()) or {}
    if not isinstance(config, dict):
        raise Error(
            f"expected {path} to hold a mapping of settings, got {quoted(config)}; "
            "write each as key: value, with a space after the colon"
        )
    section = config.get(SECTION)
    for key in _CASE_INSENSITIVE:
        if isinstance(section, dict) and isinstance(section.get(key), str):
            section[key] = section[key].lower()
    return config


def _plain(value: Any) -> Any:
    if isinstance(value, Spec):
        return spec_to_plain(value)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if type(value) not in _YAML_SCALARS:
        raise Error(f"settings hold text, numbers, lists and dicts, not a {type(value).__name__}")
    return value
