"""Runs the handler's `prepare` on the examples, as a module is exported on prepared inputs."""

from __future__ import annotations

import copy
import runpy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.runner import causes
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Signature, Spec, as_arguments, bind, spec_of
from tensorferry.worker.isolation import Isolation


def prepare_examples(
    source: Path | type[Any], files: Path, examples: list[Any], specs: Mapping[str, Spec] | None
) -> tuple[list[Any], Mapping[str, Spec] | None]:
    """The examples after `prepare`, and their specs if those still apply."""
    from tensorferry.worker.handler import TensorHandler

    try:
        with Isolation(files).importing():
            classes = [source] if isinstance(source, type) else _classes_in(source)
            if len(classes) != 1 or not issubclass(classes[0], TensorHandler):
                return examples, specs
            handler = classes[0]()
            handler.device = torch.device("cpu")
            if classes[0].examples is not TensorHandler.examples:
                examples = [decode(encode(value)) for value in handler.examples()]
            specs = specs or handler.inputs
            if not examples or classes[0].prepare is TensorHandler.prepare:
                return examples, specs
            prepared = [_prepared(handler, example) for example in examples]
    except Exception as error:
        raise Error(
            "exporting a module runs the handler's examples and prepare hooks without its load "
            f"hook, and that failed: {causes.summary(error)}. Pack the module's class and weights "
            "instead"
        ) from error
    return prepared, specs and _specs_after_prepare(specs, examples[0], prepared[0])


def _classes_in(source: Path) -> list[type[Any]]:
    found = runpy.run_path(str(source), run_name=source.stem).values()
    own = [kind for kind in found if isinstance(kind, type) and kind.__module__ == source.stem]
    return [getattr(kind, "stands_for", kind) for kind in own]  # unwraps entry.py's class


def _prepared(handler: Any, example: Any) -> Any:
    value = handler.prepare(copy.deepcopy(example))
    # Copied, as the hook may reuse its buffer for the next example.
    return copy.deepcopy(dict(value) if isinstance(value, Mapping) else value)


def _specs_after_prepare(
    specs: Mapping[str, Spec], sent: Any, prepared: Any
) -> dict[str, Spec] | None:
    """If `prepare` keeps each shape, the axes that are free before it are free after it."""
    before = bind(Signature(specs), *as_arguments(sent))
    args, kwargs = as_arguments(prepared)
    after = kwargs or dict(zip(before, args))
    if [spec_of(v).shape for v in before.values()] != [spec_of(v).shape for v in after.values()]:
        return None
    pairs = zip(before, after.items())
    return {new: replace(spec_of(value), shape=specs[old].shape) for old, (new, value) in pairs}
