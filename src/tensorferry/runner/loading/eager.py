"""A model class, with its weights."""

from __future__ import annotations

import copy
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorferry.errors import Error, printable, quoted, suggestion
from tensorferry.files.checkpoints import read_checkpoint
from tensorferry.runner.equality import same_values
from tensorferry.runner.settings import Settings
from tensorferry.torch_internals import MODULE_TABLES
from tensorferry.wire.trees import child_path, children

# These have trained state that is not a parameter: packed weights, or running statistics.
_STATEFUL = ("torch.ao.", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")


def load_class(source: Path, weights: Path | None, settings: Settings) -> torch.nn.Module:
    build = builder(source, settings)
    if weights is not None:
        # Imported here, so that models in other formats do not load the unpickler.
        from tensorferry.runner.loading.weights import fill

        model, _, note = fill(build, read_checkpoint(weights), settings.weights_key)
        if note:
            print(printable(f"note: {weights.name}: {note}"), file=sys.stderr)
    elif part := _untrained_part(model := build(), build):
        raise Error(
            f"{type(model).__name__} comes with no weights, and would serve random ones, such as "
            f"{quoted(part)}; give them with --weights, or with the archiver's --serialized-file"
        )
    return model


def builder(source: Path, settings: Settings) -> Callable[[], torch.nn.Module]:
    kind = _class_in(source, settings.model_class)
    return lambda: kind(**copy.deepcopy(dict(settings.init)))  # a class may change its arguments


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


def _untrained_part(model: torch.nn.Module, build: Callable[[], torch.nn.Module]) -> str | None:
    """The name of a tensor that needs training, or None. Constant buffers do not count."""
    for name, _ in model.named_parameters():
        return name
    modules = dict(model.named_modules())
    for name in model.state_dict():
        owner = modules.get(name.rpartition(".")[0])
        if any(kind.__module__.startswith(_STATEFUL) for kind in type(owner).__mro__):
            return name
    if not (arrays := dict(_arrays(model, None, set()))):
        return None
    again = dict(_arrays(build(), None, set()))
    return next((name for name in arrays if not same_values(arrays[name], again.get(name))), None)


def _arrays(value: Any, path: str | None, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Every tensor and array that a module holds, registered or not."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        yield str(path), value
    elif id(value) not in seen:
        seen.add(id(value))
        parts = children(value)
        if isinstance(value, torch.nn.Module):
            registered = [vars(value)[table] for table in MODULE_TABLES]
            parts = [item for group in (*registered, vars(value)) for item in group.items()]
            seen.update(map(id, registered))
        for key, item in parts:
            yield from _arrays(item, child_path(path, key), seen)
