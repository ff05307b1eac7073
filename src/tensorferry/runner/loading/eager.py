"""A model class, with its weights."""

from __future__ import annotations

import importlib
import inspect
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error, quoted, suggestion
from tensorferry.files.checkpoints import read_checkpoint
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.runner.settings import Settings
from tensorferry.wire.decoder import decode

_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model")  # as training loops save them
_WRAPPING_PREFIXES = ("module.", "_orig_mod.")  # from DataParallel and torch.compile


def load_class(source: Path, weights: Path | None, settings: Settings) -> torch.nn.Module:
    model = _class_in(source, settings.model_class)(**settings.init)
    if weights is not None:
        _fill(model, _state_dict(weights), weights.name)
    elif any(True for _ in model.parameters()):
        raise Error(
            f"{type(model).__name__} comes with no weights, and would serve random ones; "
            "give them with --weights, or with the archiver's --serialized-file"
        )
    return model


def _class_in(source: Path, name: str | None) -> type[torch.nn.Module]:
    module = importlib.import_module(source.stem)
    classes = {
        found: kind
        for found, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, torch.nn.Module) and (name or kind.__module__ == module.__name__)
    }
    if name in classes or (name is None and len(classes) == 1):
        return classes[name or next(iter(classes))]
    if name:
        raise Error(f"{source.name} has no nn.Module {quoted(name)}{suggestion(name, classes)}")
    raise Error(
        f"expected one nn.Module class in {source.name}, got {', '.join(classes) or 'none'}; "
        f"name it as {source.name}:CLASS, or in the setting model_class"
    )


def _state_dict(path: Path) -> Mapping[str, Any]:
    kind = model_format(path)
    if kind is ModelFormat.SAFETENSORS:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        state = decode(memoryview(mapped), copy=False)
    elif kind is ModelFormat.CHECKPOINT:
        state = read_checkpoint(path)
    else:
        raise Error(f"expected a state dict or safetensors in {path.name}, got {kind}")
    if not isinstance(state, Mapping):
        raise Error(f"expected a state dict in {path.name}, got a {type(state).__name__}")
    return next((state[k] for k in _WRAPPING_KEYS if isinstance(state.get(k), Mapping)), state)


def _fill(model: torch.nn.Module, state: Mapping[str, Any], source: str) -> None:
    own = model.state_dict(keep_vars=True)
    for prefix in _WRAPPING_PREFIXES:
        if not own.keys() & state.keys():
            state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    missing, surplus = model.load_state_dict(state, strict=False)
    # safetensors keeps one name for tied weights.
    filled = {id(own[key]) for key in state if key in own}
    missing = [key for key in missing if id(own[key]) not in filled]
    if missing or surplus:
        raise Error(
            f"{source} does not fit {type(model).__name__}: missing "
            f"{quoted(', '.join(missing), 300)}, surplus {quoted(', '.join(surplus), 300)}"
        )
