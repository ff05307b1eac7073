"""Puts what the user gave on a stage: the model in any form, its handler, files and examples."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Union

import torch

from tensorferry.archive import hooks, hub
from tensorferry.archive.config import model_config, write_config
from tensorferry.archive.export import export_module
from tensorferry.archive.progress import step
from tensorferry.archive.stage import Stage, source_of
from tensorferry.errors import EncodeError, Error, printable
from tensorferry.files.requests import read_requests
from tensorferry.runner.settings import SECTION, Settings
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Spec

PathLike = Union[str, os.PathLike[str]]
Model = Union[torch.nn.Module, type[torch.nn.Module], PathLike, None]
Handler = Union[Path, type[Any], None]

_BAKED_IN_BY_EXPORT = ("method", "kwargs", "dtype")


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
    messages = _encoded_examples(examples, Settings.from_config(yaml_config).inputs or {})
    if not isinstance(handler, type):
        stage.add_handler(handler)
    stage.add_examples(messages)
    for path in [extra_files] if isinstance(extra_files, (str, os.PathLike)) else extra_files:
        stage.add_extra(Path(path))
    _Source(stage, yaml_config, messages, progress).add(model, weights, handler)
    write_config(yaml_config, stage.place("model-config.yaml", "config-file"))
    return yaml_config


class _Source:
    """Puts a model on the stage, in whatever form it was given."""

    def __init__(
        self, stage: Stage, config: dict[str, Any], examples: Mapping[str, bytes], progress: bool
    ) -> None:
        self._stage = stage
        self._config = config
        self._examples = examples
        self._progress = progress

    def add(self, model: Model, weights: PathLike | None, handler: Handler) -> None:
        if isinstance(model, type):
            model = f"{source_of(model)}:{model.__name__}"
        text = os.fspath(model) if isinstance(model, (str, os.PathLike)) else ""
        if source := re.fullmatch(r"(.+\.py)(?::(\w+))?", text):
            if source[2]:
                self._config[SECTION]["model_class"] = source[2]
            self._stage.add_class(Path(source[1]), Path(weights) if weights else None)
        elif weights is not None:
            raise Error("weights go with a model's class, or with the .py file that defines it")
        elif text:
            self._stage.add_model(self._located(text), has_own_loader=handler is not None)
        elif isinstance(model, torch.jit.ScriptModule):
            model.save(self._stage.place("model.pt", "serialized-file"))
        elif isinstance(model, torch.export.ExportedProgram):
            torch.export.save(model, self._stage.place("model.pt2", "serialized-file"))
        elif isinstance(model, torch.nn.Module):
            self._export(model, handler)
        elif model is not None:
            raise Error(f"expected a module, a class or a path, got {type(model).__name__}")
        elif handler is None:
            raise Error("there is nothing to pack; give a model, or a handler that loads one")

    def _located(self, text: str) -> Path:
        if Path(text).exists():
            return Path(text)
        if not hub.may_be_a_name(text):
            raise Error(f"there is no file or folder {text}; a Hugging Face name is OWNER/MODEL")
        with step(f"Fetching {text}", shown=self._progress):
            return hub.download(text)

    def _export(self, module: torch.nn.Module, handler: Handler) -> None:
        settings = Settings.from_config(self._config)
        examples, specs = [decode(message) for message in self._examples.values()], settings.inputs
        if handler is not None:
            examples, specs = hooks.through_handler(handler, self._stage.files, examples, specs)
        if not examples:
            raise Error("a module is exported by running it, so it needs examples=[...]")
        path = self._stage.place("model.pt2", "serialized-file")
        with step("Exporting the module", shown=self._progress):
            specs = export_module(module, examples, replace(settings, inputs=specs), path)
        section = self._config[SECTION]
        for key in _BAKED_IN_BY_EXPORT:
            section.pop(key, None)
        if handler is None:  # the program forgets its axes' names
            section["inputs"] = specs


def _encoded_examples(examples: Iterable[Any], inputs: Mapping[str, Spec]) -> dict[str, bytes]:
    """By the names that they will have in the archive, and in errors."""
    if isinstance(examples, (Mapping, str, bytes, os.PathLike)) or hasattr(examples, "shape"):
        raise Error("expected a list of examples; put a single one in brackets")
    values = [found for example in examples for found in _with_origins(example, inputs)]
    messages = {}
    for number, (value, origin) in enumerate(values, 1):
        name = f"example-{number:0{len(str(len(values)))}}{origin}"
        try:
            messages[name] = encode(value)
        except EncodeError as error:
            raise EncodeError(f"{name} could not be a request: {error}") from None
    return messages


def _with_origins(example: Any, inputs: Mapping[str, Spec]) -> list[tuple[Any, str]]:
    """The example's values, each with what its name should say of where it came from."""
    if not isinstance(example, os.PathLike):
        return [(example, "")]
    origin = "-" + re.sub(r"[^\w.-]+", "_", Path(example).name, flags=re.ASCII)[:100]
    values, notes = read_requests(Path(example), inputs)
    for note in notes:
        print(printable(f"note: {os.fspath(example)}: {note}"), file=sys.stderr)
    if len(values) == 1:
        return [(values[0], origin)]
    return [(value, f"{origin}-record-{number}") for number, value in enumerate(values, 1)]
