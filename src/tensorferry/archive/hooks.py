"""What exporting a module needs from the user's handler: an example as the module will get it."""

import copy
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.runner import log
from tensorferry.wire.checks import as_arguments, bind
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Signature, Spec, spec_of


def through_handler(
    source: Path, files: Path, examples: list[Any], specs: Mapping[str, Spec] | None
) -> tuple[list[Any], Mapping[str, Spec] | None]:
    """The examples after `prepare`, and the specs that still describe them."""
    from tensorferry.hosts.torchserve.handler import TensorHandler

    try:
        with _importing_from(files):
            found = runpy.run_path(str(source), run_name=source.stem).values()
            classes = [c for c in found if isinstance(c, type) and c.__module__ == source.stem]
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
            f"to export the module, {source.name} has to prepare an example without its load hook, "
            f"and that failed: {log.summary(error)}. Pack the module's class and weights instead"
        ) from error
    return prepared, specs and _carried_over(specs, examples[0], prepared[0])


def _prepared(handler: Any, example: Any) -> Any:
    value = handler.prepare(copy.deepcopy(example))
    # A copy, as the hook may write the next one over it.
    return copy.deepcopy(dict(value) if isinstance(value, Mapping) else value)


def _carried_over(specs: Mapping[str, Spec], sent: Any, prepared: Any) -> dict[str, Spec] | None:
    """If `prepare` keeps each shape, the axes that are free before it are free after it."""
    before = bind(Signature(specs), *as_arguments(sent))
    args, kwargs = as_arguments(prepared)
    after = kwargs or dict(zip(before, args, strict=False))
    if [spec_of(v).shape for v in before.values()] != [spec_of(v).shape for v in after.values()]:
        return None
    pairs = zip(before, after.items(), strict=True)
    return {new: replace(spec_of(value), shape=specs[old].shape) for old, (new, value) in pairs}


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        staged = {path.stem for path in folder.iterdir()} - known
        for name in [name for name in sys.modules if name.partition(".")[0] in staged]:
            del sys.modules[name]
