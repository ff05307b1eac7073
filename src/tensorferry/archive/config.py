"""The model's YAML config: the user's own, with pack's arguments over it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from tensorferry.errors import Error, quoted
from tensorferry.handler.settings import SECTION
from tensorferry.wire.signature import Spec

_BATCH_DELAY_MS = 2  # a lone request waits it out, and TorchServe reads 0 as 100
_STARTUP_TIMEOUT_S = 1800  # it covers compiling and warmup; a crash is reported at once anyway


def model_config(
    given: Mapping[str, Any] | Path | None, batch_size: int | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    config = _read(given) if isinstance(given, Path) else dict(given or {})
    section = config.get(SECTION) or {}
    if not isinstance(section, Mapping):
        raise Error(f"expected settings under {SECTION}:, got {quoted(section)}")
    chosen = {key: value for key, value in settings.items() if value is not None}
    config[SECTION] = {**section, **chosen}
    size = config["batchSize"] = config.get("batchSize", 1) if batch_size is None else batch_size
    if type(size) is not int or size < 1:
        raise Error(f"expected a batch size of 1 or more, got {quoted(size)}")
    config.setdefault("maxBatchDelay", _BATCH_DELAY_MS)
    config.setdefault("startupTimeout", _STARTUP_TIMEOUT_S)
    plain: dict[str, Any] = _plain(config)
    return plain


def write_config(config: Mapping[str, Any], path: Path) -> None:
    path.write_text(yaml.safe_dump(_plain(config), sort_keys=False))


def _read(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise Error(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise Error(f"expected {path} to hold a mapping of settings")
    return config


def _plain(value: Any) -> Any:
    if isinstance(value, Spec):
        return value.to_plain()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value) not in (str, int, float, bool, type(None)):
        raise Error(f"settings hold text, numbers, lists and dicts, not a {type(value).__name__}")
    return value
