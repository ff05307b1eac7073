"""`pack`: stage, archive, try, and only then put the archive in place."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorferry.archive import build, hooks, hub
from tensorferry.archive.config import model_config, write_config
from tensorferry.archive.export import export_module
from tensorferry.archive.progress import step
from tensorferry.archive.stage import Stage, source_of
from tensorferry.errors import EncodeError, Error, printable, quoted
from tensorferry.files.requests import read_requests
from tensorferry.runner.settings import SECTION, Settings
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Spec

PathLike = str | os.PathLike[str]
Model = torch.nn.Module | type[torch.nn.Module] | PathLike | None

_BAKED_IN_BY_EXPORT = ("method", "kwargs", "dtype")


def pack(
    model: Model,
    *,
    name: str,
    examples: Iterable[Any] = (),
    store: PathLike = "model_store",
    version: str = "1.0",
    weights: PathLike | None = None,
    handler: PathLike | None = None,
    extra_files: Iterable[PathLike] = (),
    batch_size: int | None = None,
    config: Mapping[str, Any] | PathLike | None = None,
    progress: bool = True,
    inputs: Mapping[str, Spec] | None = None,
    method: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    compile: bool | Mapping[str, Any] | None = None,
    batching: str | None = None,
    pad: Mapping[str, float] | None = None,
    init: Mapping[str, Any] | None = None,
) -> Path:
    """Make STORE/NAME.mar, once it has loaded and run its examples in a clean process.

    `model` is a module; a class or its .py file, with `weights`; a TorchScript, .pt2 or ONNX
    file; a Hugging Face folder or name; or None, if `handler` loads its own. An example is a
    request's value, or the `Path` of a file that holds one, or several as a TF Serving warmup file
    does. `config` is TorchServe's model YAML, and the arguments from `inputs` on are the settings
    in its `tensorferry:` section.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise Error(f"expected a name of letters, digits, _, - and ., got {quoted(name)}")
    if not re.fullmatch(r"\w[\w.+-]*", str(version), re.ASCII):
        raise Error(f'expected a version such as "1.0", got {quoted(version)}')
    settings: dict[str, Any] = {
        "inputs": inputs,
        "method": method,
        "kwargs": kwargs,
        "dtype": dtype,
    }
    settings |= {"compile": compile, "batching": batching, "pad": pad, "init": init}
    given = Path(config) if isinstance(config, str | os.PathLike) else config
    yaml_config = model_config(given, batch_size, settings)
    messages = _encoded_examples(examples, Settings.from_config(yaml_config).inputs or {})
    extras = [extra_files] if isinstance(extra_files, str | os.PathLike) else extra_files

    try:
        Path(store).mkdir(parents=True, exist_ok=True)
        # Inside the store, so that the last step is a rename, and hidden, so no server loads it.
        with tempfile.TemporaryDirectory(prefix=".pack-", dir=Path(store).absolute()) as work:
            stage = Stage(Path(work))
            stage.add_handler(Path(handler) if handler else None)
            stage.add_examples(messages)
            for path in extras:
                stage.add_extra(Path(path), Path(store))
            _Source(stage, yaml_config, messages, progress).add(model, weights, bool(handler))
            write_config(yaml_config, stage.place("model-config.yaml", "config-file"))

            with step("Writing the archive", shown=progress):
                archive = build.run_archiver(stage, name, str(version))
            with step("Loading it and running its examples in a clean process", shown=progress):
                limits = yaml_config["batchSize"], yaml_config["startupTimeout"]
                report = build.try_archive(archive, *limits)
            for note in report.get("notes", []) if progress else []:
                print(printable(note), file=sys.stderr)
            return archive.replace(Path(store, archive.name))
    except OSError as error:
        raise Error(f"cannot pack {name}: {error}") from error


class _Source:
    """Puts a model on the stage, in whatever form it was given."""

    def __init__(
        self, stage: Stage, config: dict[str, Any], examples: Mapping[str, bytes], progress: bool
    ) -> None:
        self._stage = stage
        self._config = config
        self._examples = examples
        self._progress = progress

    def add(self, model: Model, weights: PathLike | None, has_handler: bool) -> None:
        if isinstance(model, type):
            model = f"{source_of(model)}:{model.__name__}"
        text = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        if source := re.fullmatch(r"(.+\.py)(?::(\w+))?", text):
            if source[2]:
                self._config[SECTION]["model_class"] = source[2]
            self._stage.add_class(Path(source[1]), Path(weights) if weights else None)
        elif weights is not None:
            raise Error("weights go with a model's class, or with the .py file that defines it")
        elif text:
            self._stage.add_model(self._located(text), has_own_loader=has_handler)
        elif isinstance(model, torch.jit.ScriptModule):
            model.save(self._stage.place("model.pt", "serialized-file"))
        elif isinstance(model, torch.export.ExportedProgram):
            torch.export.save(model, self._stage.place("model.pt2", "serialized-file"))
        elif isinstance(model, torch.nn.Module):
            self._export(model, has_handler)
        elif model is not None:
            raise Error(f"expected a module, a class or a path, got {type(model).__name__}")
        elif not has_handler:
            raise Error("there is nothing to pack; give a model, or a handler that loads one")

    def _located(self, text: str) -> Path:
        if Path(text).exists():
            return Path(text)
        if not hub.may_be_a_name(text):
            raise Error(f"there is no file or folder {text}; a Hugging Face name is OWNER/MODEL")
        with step(f"Fetching {text}", shown=self._progress):
            return hub.download(text)

    def _export(self, module: torch.nn.Module, has_handler: bool) -> None:
        settings = Settings.from_config(self._config)
        examples, specs = [decode(message) for message in self._examples.values()], settings.inputs
        if has_handler:
            source = self._stage.options["handler"]
            examples, specs = hooks.through_handler(source, self._stage.files, examples, specs)
        if not examples:
            raise Error("a module is exported by running it, so it needs examples=[...]")
        path = self._stage.place("model.pt2", "serialized-file")
        with step("Exporting the module", shown=self._progress):
            specs = export_module(module, examples, replace(settings, inputs=specs), path)
        section = self._config[SECTION]
        for key in _BAKED_IN_BY_EXPORT:
            section.pop(key, None)
        if not has_handler:  # the program forgets its axes' names
            section["inputs"] = specs


def _encoded_examples(examples: Iterable[Any], inputs: Mapping[str, Spec]) -> dict[str, bytes]:
    """By the names that they will have in the archive, and in errors."""
    if isinstance(examples, Mapping | str | bytes | os.PathLike) or hasattr(examples, "shape"):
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
