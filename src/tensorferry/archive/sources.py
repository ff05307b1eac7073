"""Stages what the user gave to `pack` or `load`: the model, its handler, files and examples."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Union

import torch

from tensorferry.archive import hooks, hub
from tensorferry.archive.config import model_config, write_config
from tensorferry.archive.export import export_module
from tensorferry.archive.progress import say, step
from tensorferry.archive.stage import Stage, source_of
from tensorferry.errors import EncodeError, Error, quoted
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.files.needs import GUARDS_SINCE, release
from tensorferry.files.requests import read_examples
from tensorferry.files.text.columns import Names
from tensorferry.runner.loading.versions import saved_with
from tensorferry.runner.settings import SECTION, Settings
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Spec

PathLike = Union[str, os.PathLike[str]]
Model = Union[torch.nn.Module, type[torch.nn.Module], PathLike, None]
Handler = Union[Path, type[Any], None]

_BAKED_IN_BY_EXPORT = ("method", "kwargs")
_AUTOMATIC_DIMS_SINCE = (2, 5)


def check_names(name: str, version: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise Error(f"expected a name of letters, digits, _, - and ., got {quoted(name)}")
    if not re.fullmatch(r"\w[\w.+-]*", version, re.ASCII):
        raise Error(f'expected a version such as "1.0", got {quoted(version)}')


def stage_model(
    stage: Stage,
    model: Model,
    weights: PathLike | None,
    handler: Handler,
    extra_files: Iterable[PathLike],
    examples: Iterable[Any],
    batch_size: int | None,
    config: Mapping[str, Any] | PathLike | None,
    settings: Mapping[str, Any],
    *,
    progress: bool,
) -> dict[str, Any]:
    """The arguments are `pack`'s. Returns the model's config."""
    given = Path(config) if isinstance(config, (str, os.PathLike)) else config
    yaml_config = model_config(given, batch_size, settings)
    messages, columns = _encoded_examples(examples, Settings.from_config(yaml_config))
    if columns:
        yaml_config[SECTION]["example_columns"] = list(columns)
    if not isinstance(handler, type):
        stage.add_handler(handler)
    stage.add_examples(messages)
    for path in [extra_files] if isinstance(extra_files, (str, os.PathLike)) else extra_files:
        stage.add_extra(Path(path))

    if isinstance(model, type):
        model = f"{source_of(model)}:{model.__name__}"
    text = os.fspath(model) if isinstance(model, (str, os.PathLike)) else ""
    if source := re.fullmatch(r"(.+\.py)(?::(\w+))?", text):
        if source[2]:
            yaml_config[SECTION]["model_class"] = source[2]
        stage.add_class(Path(source[1]), Path(weights) if weights else None)
    elif weights is not None:
        raise Error("weights go with a model's class, or with the .py file that defines it")
    elif text:
        path = Path(text) if Path(text).exists() else hub.download(text, progress)
        stage.add_model(path, has_own_loader=handler is not None)
        if model_format(path) is ModelFormat.EXPORT:
            _warn_of_lost_guards(saved_with(path))
    elif isinstance(model, torch.jit.ScriptModule):
        model.save(stage.place("model.pt", "serialized-file"))
    elif isinstance(model, torch.export.ExportedProgram):
        torch.export.save(model, stage.place("model.pt2", "serialized-file"))
        _warn_of_lost_guards(torch.__version__)
    elif isinstance(model, torch.nn.Module):
        _add_export(stage, model, handler, messages.values(), yaml_config, progress)
    elif model is not None:
        raise Error(f"expected a module, a class or a path, got {type(model).__name__}")
    elif handler is None:
        raise Error("there is nothing to pack; give a model, or a handler that loads one")
    write_config(yaml_config, stage.place("model-config.yaml", "config-file"))
    return yaml_config


def _warn_of_lost_guards(version: str | None) -> None:
    """A program that the user exported does not record which kind of `Dim` was used."""
    if version and _AUTOMATIC_DIMS_SINCE <= release(version) < release(GUARDS_SINCE):
        say(
            f"warning: torch {version} drops the conditions on an axis exported as Dim.AUTO or "
            "Dim.DYNAMIC, so other sizes may get wrong answers. If you used those, export with "
            'named dimensions such as Dim("batch"), or pack the module itself'
        )


def _add_export(
    stage: Stage,
    module: torch.nn.Module,
    handler: Handler,
    messages: Iterable[bytes],
    config: dict[str, Any],
    progress: bool,
) -> None:
    """Export the module, and remove from `config` the settings that are baked into the program."""
    settings = Settings.from_config(config)
    examples = [decode(message) for message in messages]
    specs = settings.inputs
    if handler is not None:
        source = handler if isinstance(handler, type) else stage.options["handler"]
        examples, specs = hooks.prepare_examples(source, stage.files, examples, specs)
    if not examples:
        raise Error("a module is exported by running it, so it needs examples=[...]")
    path = stage.place("model.pt2", "serialized-file")
    with step("Exporting the module", shown=progress):
        specs = export_module(module, examples, replace(settings, inputs=specs), path)
    for key in _BAKED_IN_BY_EXPORT:
        config[SECTION].pop(key, None)
    if handler is None:  # an exported program does not keep the names of its axes
        config[SECTION]["inputs"] = specs


def _encoded_examples(
    examples: Iterable[Any], settings: Settings
) -> tuple[dict[str, bytes], Names | None]:
    """Each example as a message, under the name that the archive and errors will use for it.

    Also returns the names of the columns. Unless they are declared, the first header gives them.
    """
    if isinstance(examples, (Mapping, str, bytes, os.PathLike)) or hasattr(examples, "shape"):
        raise Error("expected a list of examples; put a single one in brackets")
    inputs = settings.inputs or {}
    columns = next(iter(inputs.values()), Spec()).columns or settings.example_columns
    values = []
    for example in examples:
        if not isinstance(example, os.PathLike):
            values.append((example, ""))
            continue
        found = read_examples(Path(example), inputs, columns)
        for note in found.notes:
            say(f"note: {os.fspath(example)}: {note}")
        values += _with_origins(found.values, Path(example))
        columns = columns or found.columns
    messages = {}
    for number, (value, origin) in enumerate(values, 1):
        name = f"example-{number:0{len(str(len(values)))}}{origin}"
        try:
            messages[name] = encode(value)
        except EncodeError as error:
            raise EncodeError(f"{name} could not be a request: {error}") from None
    return messages, columns


def _with_origins(values: list[Any], file: Path) -> list[tuple[Any, str]]:
    """Each value with a suffix for its name that says which file it came from."""
    origin = "-" + re.sub(r"[^\w.-]+", "_", file.name, flags=re.ASCII)[:100]
    if len(values) == 1:
        return [(values[0], origin)]
    return [(value, f"{origin}-record-{number}") for number, value in enumerate(values, 1)]
