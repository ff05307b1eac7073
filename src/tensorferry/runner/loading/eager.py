"""A model class, with its weights."""

from __future__ import annotations

import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from tensorferry.errors import Error, printable, quoted, suggestion
from tensorferry.files.checkpoints import read_checkpoint
from tensorferry.runner.loading.untrained import untrained_part
from tensorferry.runner.settings import Settings


def load_class(source: Path, weights: Path | None, settings: Settings) -> torch.nn.Module:
    build = builder(source, settings)
    if weights is not None:
        # Imported here, so that models in other formats do not load the unpickler.
        from tensorferry.runner.loading.weights import fill

        model, _, note = fill(build, read_checkpoint(weights), settings.weights_key)
        if note:
            print(printable(f"note: {weights.name}: {note}"), file=sys.stderr)
    elif part := untrained_part(model := build(), build):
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
