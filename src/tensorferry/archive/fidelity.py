"""Compares an exported program with its module.

Tracing follows one path through the Python code. It guards the sizes that chose that path, except
for a size of 1, which it takes to be like any other.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tensorferry.errors import Error, InvalidInput
from tensorferry.runner import causes, discovery
from tensorferry.runner.axes import shaped_tensors, with_size
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.variants import Window, variant
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.wire.signature import BATCH, Spec, flat_specs, spec_of
from tensorferry.wire.tensors import map_tensors

Inputs = dict[str, Any]

WAY_OUT = (
    "Pack its class and weights instead (pack('model.py', weights=...)), which needs no tracing, "
    "or give inputs= with fixed sizes"
)


def compare(
    module: torch.nn.Module,
    program: ExportedModel,
    examples: Sequence[Inputs],
    specs: Mapping[str, Spec],
) -> None:
    """Raise unless the program takes each example, and answers as the module does."""
    buffers = [*module.buffers(), *program.module.buffers()]
    for number, example in enumerate(examples, 1):
        try:
            expected = _answer(module, example, buffers)
        except Exception as error:
            raise Error(f"the module fails on example {number}: {causes.summary(error)}") from error
        try:
            _expect(expected, program, example, buffers)
        except InvalidInput as error:
            raise Error(
                f"example {number} does not fit the module's export, which follows the first "
                "example. Name the free axes with inputs=, or pack the class and weights. "
                f"{error}"
            ) from None

    for inputs in _made_up(examples[0], specs):
        try:
            expected = _answer(module, inputs, buffers)
        except Exception:
            continue  # it has no answer to compare with
        try:
            _expect(expected, program, inputs, buffers)
        except InvalidInput:
            continue  # a caller would be told so too


def _made_up(example: Inputs, specs: Mapping[str, Spec]) -> Iterator[Inputs]:
    """Other contents, at the example's sizes and at others on each free axis."""
    resized = [example]
    for label, places in discovery.places_by_axis(specs, example).items():
        path, axis = places[0]
        size = shaped_tensors(example)[path].shape[axis]
        sizes = {1, 3} if label == BATCH else {1, size + 1, size // 2 if size > 7 else size * 2}
        resized += [with_size(example, places, n) for n in sorted(sizes - {size})]
    for seed, inputs in enumerate(resized):
        yield variant(inputs, Window(0, 1), seed, all_integers=False)
        if any(not t.is_floating_point() for t in shaped_tensors(inputs).values()):
            yield variant(inputs, Window(0, 1), seed, all_integers=True)


def _expect(
    expected: Any, program: ExportedModel, inputs: Inputs, buffers: list[torch.Tensor]
) -> None:
    try:
        if agree(_answer(program, inputs, buffers), expected):
            return
        finding = "answers differently"
    except InvalidInput:
        raise
    except Exception as error:
        finding = f"fails ({causes.summary(error)})"
    sizes = flat_specs({name: spec_of(value) for name, value in inputs.items()})
    raise Error(
        f"the export is not true to the module: it {finding} on "
        f"{', '.join(f'{path}: {spec}' for path, spec in sizes)}. Tracing follows one path, and "
        f"misses what depends on a size of 1, as squeeze() does, or on Python's state. {WAY_OUT}"
    )


def _answer(model: Any, inputs: Inputs, buffers: list[torch.Tensor]) -> Any:
    """From the same random numbers and the same state each time."""
    saved = [buffer.clone() for buffer in buffers]
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            output = model(**copy.deepcopy(inputs))
        return map_tensors(output, torch.clone)
    finally:
        for buffer, before in zip(buffers, saved):
            if not torch.equal(buffer, before):
                buffer.copy_(before)
