"""Exports an `nn.Module` with `torch.export`, so that serving it needs none of its source.

Tracing follows one path through the Python code, and adds guards on the sizes that chose that path.
It adds none for a size of 1, which it assumes to behave like any other. So the exported program's
outputs are compared with the module's.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export.dynamic_shapes import ShapesCollection

from tensorferry.archive.named_dims import export_with_named_dims
from tensorferry.errors import Error, InvalidInput
from tensorferry.runner import axes, causes, outputs
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.variants import Window, variant
from tensorferry.runner.checks import check
from tensorferry.runner.intake import Records, as_one_input, explained
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.graph import axis_name
from tensorferry.runner.loading.versions import KEEPS_GUARDS
from tensorferry.runner.settings import Settings
from tensorferry.runner.state.reach import Reach
from tensorferry.runner.state.snapshot import State
from tensorferry.wire import trees
from tensorferry.wire.signature import (
    BATCH,
    Signature,
    Size,
    Spec,
    as_arguments,
    bind,
    flat_specs,
    spec_of,
)
from tensorferry.wire.tensors import map_tensors

Inputs = dict[str, Any]

_ADVICE = (
    "Pack its class and weights instead (pack('model.py', weights=...)), which needs no tracing, "
    "or give inputs= with fixed sizes"
)


class _Exportable(torch.nn.Module):
    """Takes inputs by keyword, and returns plain containers that need no user class to load."""

    def __init__(
        self, model: torch.nn.Module, settings: Settings, names: list[str], positional: int
    ) -> None:
        super().__init__()
        self.model = model
        self._settings = settings
        self._positional = names[:positional]
        self._records = _records_of(model, settings)

        def forward(**inputs: Any) -> Any:
            return self._run(inputs)

        # torch.export cannot give dynamic axes to **kwargs, so the signature lists each name.
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward

    def _run(self, inputs: Inputs) -> Any:
        if self._settings.dtype:
            inputs = map_tensors(inputs, lambda t: t.float() if t.is_floating_point() else t)
        args = [inputs.pop(name) for name in self._positional]
        method = getattr(self.model, self._settings.method) if self._settings.method else self.model
        positional, keywords = self._records.rebuilt(args, inputs)
        output = method(*positional, **keywords, **self._settings.kwargs)
        return outputs.plain(output)


def export_module(
    module: torch.nn.Module, examples: Sequence[Any], settings: Settings, path: Path
) -> dict[str, Spec]:
    """Save the exported program to `path`, and raise unless its outputs match the module's.

    The module is left unchanged. Returns the specs of the program's inputs.
    """
    on_host = all(
        tensor.is_cpu for tensor in module.state_dict().values() if torch.is_tensor(tensor)
    )
    if settings.dtype or not on_host:
        module = copy.deepcopy(module).cpu()
    if settings.dtype:  # a worker casts the program, so that it can be compared with this one
        module.float()
    adapt.apply_settings(module, replace(settings, dtype=None))
    inputs, positional = _named_inputs(module, examples[0], settings)
    named = [inputs, *(_named_inputs(module, other, settings)[0] for other in examples[1:])]
    try:
        model = _Exportable(module, settings, list(inputs), positional)
    except ValueError as error:
        raise Error(f"an exported module's inputs need names that Python allows: {error}") from None

    with _evaluating(module), torch.no_grad():
        initial = _snapshot(module)
        try:
            _run_once(model, inputs, initial)
        except Exception as error:
            cause = explained(causes.summary(error), tuple(inputs.values()))
            raise Error(f"the module fails on the first example: {cause}") from error
        if settings.inputs:
            specs = {name: settings.inputs[name] for name in inputs}
        else:
            specs = _with_free_axes(model, named, initial)
        try:
            program = _export(model, inputs, specs)
            served = ExportedModel(program)
        except Exception as error:
            cause = causes.summary(error).split("\n\n")[0]
            raise Error(
                f"torch.export cannot trace this module with the inputs "
                f"{', '.join(f'{name}: {spec}' for name, spec in specs.items())}. "
                f"{_ADVICE}. {cause}"
            ) from error
        finally:
            initial.restore()
        torch.export.save(program, path)  # torch checks guards only if the example is saved too
        _compare(model, served, named, specs)
    traced = served.signature.inputs
    return {
        name: replace(_with_frozen_inputs(spec, traced[name]), optional=False)
        for name, spec in specs.items()
    }


def _with_frozen_inputs(spec: Spec, traced: Spec) -> Spec:
    """`spec`, with each non-tensor input that tracing turned into a constant marked as such."""
    if traced.frozen:
        return traced
    if not (spec.parts and traced.parts):
        return spec
    parts = {k: _with_frozen_inputs(s, traced.parts.get(k, Spec())) for k, s in spec.parts.items()}
    return replace(spec, parts=parts)


def _named_inputs(module: torch.nn.Module, example: Any, settings: Settings) -> tuple[Inputs, int]:
    """The example's inputs by name, in parameter order, and how many to pass by position."""
    callee = adapt.without_inputs(adapt.signature_of(module, settings.method), settings.kwargs)
    known = Signature(settings.inputs) if settings.inputs else callee
    records = _records_of(module, settings).kinds
    args, kwargs = as_arguments(as_one_input(example, known, records, guess=True))
    found = adapt.with_numbered_inputs(callee, len(args))
    signature = Signature(settings.inputs) if settings.inputs else found
    bound = bind(signature, args, kwargs)
    check(signature, bound)
    inputs = {name: bound[name] for name in [*signature.inputs, *bound] if name in bound}

    parameters = inspect.signature(getattr(module, settings.method or "forward")).parameters
    renamed = inputs.keys() - parameters.keys() and not callee.takes_other_inputs
    return inputs, len(inputs) if renamed else len(args)


def _records_of(module: torch.nn.Module, settings: Settings) -> Records:
    return Records(getattr(module, settings.method or "forward"))


def _with_free_axes(model: _Exportable, examples: list[Inputs], initial: State) -> dict[str, Spec]:
    """Specs in which the batch axis is free, and so is each axis in which the examples differ."""
    inputs = examples[0]
    free = _differing_axes(examples)
    for candidate in axes.batch_axis_candidates(inputs):
        places = list(candidate.items())
        with suppress(Exception):
            _run_once(
                model, axes.with_size(inputs, places, axes.size_at(inputs, places) + 1), initial
            )
            free |= dict.fromkeys(places, BATCH)
            break
    return {name: axes.spec_with_free_axes(value, (name,), free) for name, value in inputs.items()}


def _differing_axes(examples: list[Inputs]) -> dict[axes.TensorAxis, Size]:
    """Axes whose sizes change together, as those of tokens and their mask do, share a name."""
    each = [axes.shaped_tensors(example) for example in examples]
    groups: dict[tuple[int, tuple[int, ...]], list[axes.TensorAxis]] = {}
    for path, first in each[0].items():
        shapes = [t[path].shape for t in each if path in t and t[path].ndim == first.ndim]
        for axis, sizes in enumerate(zip(*shapes)):
            if len(set(sizes)) > 1:
                groups.setdefault((axis, sizes), []).append((path, axis))
    names: dict[Any, str] = {None: BATCH}  # reserved for the axis that _with_free_axes finds
    return {
        place: axis_name(names, key, key[0]) if len(places) > 1 else None
        for key, places in groups.items()
        for place in places
    }


def _export(model: _Exportable, inputs: Inputs, specs: Mapping[str, Spec]) -> Any:
    groups = axes.free_axes(specs, inputs).values()
    for places in groups:
        if axes.size_at(inputs, places) < 2:  # export treats sizes 0 and 1 as constants
            inputs = axes.with_size(inputs, places, 2)
    inputs = map_tensors(inputs, torch.clone)  # ShapesCollection tells tensors apart by id()

    tensors = axes.shaped_tensors(inputs)

    def shapes_for(dims: Sequence[Any]) -> Any:
        free: dict[trees.Path, dict[int, Any]] = {}
        for places, dim in zip(groups, dims):
            for path, axis in places:
                free.setdefault(path, {})[axis] = dim
        shapes = ShapesCollection()  # type: ignore[no-untyped-call]
        for path, by_axis in free.items():
            shapes[tensors[path]] = by_axis
        return shapes.dynamic_shapes(model, (), inputs) if free else None  # type: ignore[no-untyped-call]

    if not KEEPS_GUARDS:
        sizes = [axes.size_at(inputs, places) for places in groups]
        return export_with_named_dims(model, inputs, sizes, shapes_for)
    shapes = shapes_for([torch.export.Dim.DYNAMIC] * len(groups))
    return torch.export.export(model, (), inputs, dynamic_shapes=shapes)


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


def _compare(
    module: _Exportable, program: ExportedModel, examples: list[Inputs], specs: Mapping[str, Spec]
) -> None:
    """Raise unless the program accepts each example, and its outputs match the module's."""
    initial = _snapshot(module, program)
    for number, example in enumerate(examples, 1):
        try:
            expected = _run_once(module, example, initial)
        except Exception as error:
            raise Error(f"the module fails on example {number}: {causes.summary(error)}") from error
        try:
            _check_agrees(expected, program, example, initial)
        except InvalidInput as error:
            raise Error(
                f"example {number} does not fit the module's export, which follows the first "
                "example. Name the free axes with inputs=, or pack the class and weights. "
                f"{error}"
            ) from None

    for inputs in _trial_inputs(examples[0], specs):
        try:
            expected = _run_once(module, inputs, initial)
        except Exception:
            continue  # the module fails too, so there is nothing to compare with
        with suppress(InvalidInput):  # refusing an input is safe; only a wrong output is not
            _check_agrees(expected, program, inputs, initial)


def _trial_inputs(example: Inputs, specs: Mapping[str, Spec]) -> Iterator[Inputs]:
    """Random inputs, at the example's sizes and at other sizes on each free axis."""
    resized = [example]
    for label, places in axes.free_axes(specs, example).items():
        size = axes.size_at(example, places)
        sizes = {1, 3} if label == BATCH else {1, size + 1, size // 2 if size > 7 else size * 2}
        resized += [axes.with_size(example, places, n) for n in sorted(sizes - {size})]
    for seed, inputs in enumerate(resized):
        yield variant(inputs, Window(0, 1), seed, all_integers=False)
        if any(not t.is_floating_point() for t in axes.shaped_tensors(inputs).values()):
            yield variant(inputs, Window(0, 1), seed, all_integers=True)


def _check_agrees(expected: Any, program: ExportedModel, inputs: Inputs, initial: State) -> None:
    try:
        if agree(_run_once(program, inputs, initial), expected):
            return
        finding = "answers differently"
    except InvalidInput:
        raise
    except Exception as error:
        finding = f"fails ({causes.summary(error)})"
    sizes = flat_specs({name: spec_of(value) for name, value in inputs.items()})
    raise Error(
        f"the export is not true to the module: it {finding} on "
        f"{', '.join(f'{path}: {spec}' for path, spec in sizes)}. Tracing records one path "
        "through the code, so it misses behaviour that depends on a size of 1 (such as squeeze()) "
        f"or on Python variables that change. {_ADVICE}"
    )


def _snapshot(*models: Any) -> State:
    return State(Reach({"the module": models}).places.values(), "complete")


def _run_once(model: Any, inputs: Inputs, initial: State) -> Any:
    """Call the model with a fixed random seed, and restore its state afterwards."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            output = model(**copy.deepcopy(inputs))
        return map_tensors(output, torch.clone)
    finally:
        initial.restore()
