"""A live `nn.Module` as a `torch.export` program, so that serving it needs none of its source."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.handler import discovery, log, outputs, trees
from tensorferry.handler.loading import adapt
from tensorferry.handler.loading.graph import numbered_names
from tensorferry.handler.settings import Settings
from tensorferry.wire.checks import as_arguments, bind, check
from tensorferry.wire.signature import BATCH, Signature, Spec
from tensorferry.wire.structure import map_tensors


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
        return trees.replaced(outputs.without_caches(output), {}, plain=True)


def export_module(
    module: torch.nn.Module, example: Any, settings: Settings, path: Path
) -> dict[str, Spec]:
    """Save the program, leaving the module as it was. Returns its inputs' specs."""
    on_host = all(
        tensor.is_cpu for tensor in module.state_dict().values() if torch.is_tensor(tensor)
    )
    if settings.dtype or not on_host:
        module = copy.deepcopy(module).cpu()
        module.to(settings.dtype)
    adapt.apply_settings(module, settings)
    inputs, positional = _named_inputs(module, example, settings)
    try:
        model = _Exportable(module, settings, list(inputs), positional)
    except ValueError as error:
        raise Error(f"an exported module's inputs need names that Python allows: {error}") from None

    with _evaluating(module), torch.no_grad():
        try:
            model(**copy.deepcopy(inputs))
        except Exception as error:
            raise Error(f"the module fails on the first example: {log.summary(error)}") from error
        if settings.inputs:
            specs = {name: settings.inputs[name] for name in inputs}
        else:
            specs = _with_batch_axes(model, inputs)
        try:
            program = _export(model, inputs, specs)
        except Exception as error:
            cause = log.summary(error).split("\n\n")[0]
            raise Error(
                f"torch.export cannot trace this module with the inputs "
                f"{', '.join(f'{name}: {spec}' for name, spec in specs.items())}. Pack its class "
                "and weights instead (pack('model.py', weights=...)), which needs no tracing, or "
                f"give inputs= with fixed sizes. {cause}"
            ) from error
    program.example_inputs = None  # the archive has the examples already
    torch.export.save(program, path)
    return {name: replace(spec, optional=False) for name, spec in specs.items()}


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


def _with_batch_axes(model: _Exportable, inputs: dict[str, Any]) -> dict[str, Spec]:
    free: dict[discovery.Place, Any] = {}
    for axes in trees.batch_axis_candidates(inputs):
        with suppress(Exception):
            rows = len(next(iter(trees.shaped_tensors(inputs).values())))
            model(**trees.with_size(inputs, list(axes.items()), rows + 1))
            free = dict.fromkeys(axes.items(), BATCH)
            break
    return {name: discovery.freed(value, (name,), free) for name, value in inputs.items()}


def _export(model: _Exportable, inputs: dict[str, Any], specs: Mapping[str, Spec]) -> Any:
    groups = discovery.places_by_axis(specs, inputs).values()
    for places in groups:
        path, axis = places[0]
        if trees.shaped_tensors(inputs)[path].shape[axis] < 2:  # export would freeze it
            inputs = trees.with_size(inputs, places, 2)
    inputs = map_tensors(inputs, torch.clone)  # shapes are noted by each tensor's identity

    tensors = trees.shaped_tensors(inputs)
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
