"""A live `nn.Module` as a `torch.export` program, so that serving it needs none of its source."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorferry.archive import fidelity
from tensorferry.errors import Error
from tensorferry.runner import causes, discovery, outputs
from tensorferry.runner.axes import TensorAxis, batch_axis_candidates, shaped_tensors, with_size
from tensorferry.runner.checks import check
from tensorferry.runner.intake import explained
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.graph import axis_name, numbered_names
from tensorferry.runner.settings import Settings
from tensorferry.wire import trees
from tensorferry.wire.signature import BATCH, Signature, Size, Spec, as_arguments, bind
from tensorferry.wire.tensors import map_tensors


class _Exportable(torch.nn.Module):
    """Takes every input by keyword and gives plain containers, which load anywhere."""

    def __init__(
        self, model: torch.nn.Module, settings: Settings, names: list[str], positional: int
    ) -> None:
        super().__init__()
        self.model = model
        self._settings = settings
        self._positional = names[:positional]

        def forward(**inputs: Any) -> Any:
            return self._run(inputs)

        # Export cannot give free axes to what comes through **kwargs, so it is told the names.
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward

    def _run(self, inputs: dict[str, Any]) -> Any:
        if dtype := self._settings.dtype:
            inputs = map_tensors(inputs, lambda t: t.to(dtype) if t.is_floating_point() else t)
        args = [inputs.pop(name) for name in self._positional]
        method = getattr(self.model, self._settings.method) if self._settings.method else self.model
        output = method(*args, **inputs, **self._settings.kwargs)
        return trees.map_leaves(outputs.without_caches(output), lambda _, leaf: leaf, plain=True)


def export_module(
    module: torch.nn.Module, examples: Sequence[Any], settings: Settings, path: Path
) -> dict[str, Spec]:
    """Save the program if it is true to the module, which stays as it was.

    Returns its inputs' specs.
    """
    on_host = all(
        tensor.is_cpu for tensor in module.state_dict().values() if torch.is_tensor(tensor)
    )
    if settings.dtype or not on_host:
        module = copy.deepcopy(module).cpu()
        module.to(settings.dtype)
    adapt.apply_settings(module, settings)
    inputs, positional = _named_inputs(module, examples[0], settings)
    named = [inputs, *(_named_inputs(module, other, settings)[0] for other in examples[1:])]
    try:
        model = _Exportable(module, settings, list(inputs), positional)
    except ValueError as error:
        raise Error(f"an exported module's inputs need names that Python allows: {error}") from None

    with _evaluating(module), torch.no_grad():
        try:
            model(**copy.deepcopy(inputs))
        except Exception as error:
            cause = explained(causes.summary(error), inputs)
            raise Error(f"the module fails on the first example: {cause}") from error
        if settings.inputs:
            specs = {name: settings.inputs[name] for name in inputs}
        else:
            specs = _with_free_axes(model, named)
        try:
            program = _export(model, inputs, specs)
            served = ExportedModel(program)
        except Exception as error:
            cause = causes.summary(error).split("\n\n")[0]
            raise Error(
                f"torch.export cannot trace this module with the inputs "
                f"{', '.join(f'{name}: {spec}' for name, spec in specs.items())}. "
                f"{fidelity.WAY_OUT}. {cause}"
            ) from error
        torch.export.save(program, path)  # with its example, or torch would check no guard
        fidelity.compare(model, served, named, specs)
    traced = served.signature.inputs
    return {
        name: replace(_with_constants(spec, traced[name]), optional=False)
        for name, spec in specs.items()
    }


def _with_constants(spec: Spec, traced: Spec) -> Spec:
    if traced.frozen:
        return traced
    if not (spec.parts and traced.parts):
        return spec
    parts = {k: _with_constants(s, traced.parts.get(k, Spec())) for k, s in spec.parts.items()}
    return replace(spec, parts=parts)


def _named_inputs(
    module: torch.nn.Module, example: Any, settings: Settings
) -> tuple[dict[str, Any], int]:
    """The example by name, in the order of parameters, and how many to pass by position."""
    args, kwargs = as_arguments(example)
    callee = adapt.signature_of(module, settings.method)
    if settings.inputs:
        signature = Signature(settings.inputs)
    else:
        unnamed = (
            numbered_names(len(args))[len(callee.inputs) :] if callee.takes_other_inputs else []
        )
        named = {name: s for name, s in callee.inputs.items() if name not in settings.kwargs}
        signature = replace(callee, inputs=named | dict.fromkeys(unnamed, Spec()))
    bound = bind(signature, args, kwargs)
    check(signature, bound)
    inputs = {name: bound[name] for name in [*signature.inputs, *bound] if name in bound}

    parameters = inspect.signature(getattr(module, settings.method or "forward")).parameters
    renamed = inputs.keys() - parameters.keys() and not callee.takes_other_inputs
    return inputs, len(inputs) if renamed else len(args)


def _with_free_axes(model: _Exportable, examples: list[dict[str, Any]]) -> dict[str, Spec]:
    """The batch axis, and each in which the examples differ."""
    inputs = examples[0]
    free = _differing_axes(examples)
    for axes in batch_axis_candidates(inputs):
        with suppress(Exception):
            rows = len(next(iter(shaped_tensors(inputs).values())))
            model(**copy.deepcopy(with_size(inputs, list(axes.items()), rows + 1)))
            free |= dict.fromkeys(axes.items(), BATCH)
            break
    return {name: discovery.freed(value, (name,), free) for name, value in inputs.items()}


def _differing_axes(examples: list[dict[str, Any]]) -> dict[TensorAxis, Size]:
    """Those that change together, as tokens and their mask do, share a name."""
    each = [shaped_tensors(example) for example in examples]
    groups: dict[tuple[int, tuple[int, ...]], list[TensorAxis]] = {}
    for path, first in each[0].items():
        shapes = [t[path].shape for t in each if path in t and t[path].ndim == first.ndim]
        for axis, sizes in enumerate(zip(*shapes)):
            if len(set(sizes)) > 1:
                groups.setdefault((axis, sizes), []).append((path, axis))
    names: dict[Any, str] = {None: BATCH}  # which only a trial may give
    return {
        place: axis_name(names, key, key[0]) if len(places) > 1 else None
        for key, places in groups.items()
        for place in places
    }


def _export(model: _Exportable, inputs: dict[str, Any], specs: Mapping[str, Spec]) -> Any:
    groups = discovery.places_by_axis(specs, inputs).values()
    for places in groups:
        path, axis = places[0]
        if shaped_tensors(inputs)[path].shape[axis] < 2:  # export would freeze it
            inputs = with_size(inputs, places, 2)
    inputs = map_tensors(inputs, torch.clone)  # shapes are noted by each tensor's identity

    tensors = shaped_tensors(inputs)
    free: dict[trees.Path, dict[int, Any]] = {}
    for path, axis in (place for places in groups for place in places):
        free.setdefault(path, {})[axis] = torch.export.Dim.DYNAMIC
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for path, axes in free.items():
        shapes[tensors[path]] = axes
    return torch.export.export(model, (), inputs, dynamic_shapes=shapes)  # type: ignore[arg-type]


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
