"""Finds layers that were left in training mode. Once traced, `eval()` cannot change them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorferry.runner.casting import class_name
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.onnx import OnnxModel, nodes_of, scalar_flags
from tensorferry.torch_internals import DROPOUT_AND_BATCH_NORM, parse_schema, schema_of


def train_mode_warning(model: Any, method: str | None) -> str | None:
    found = next(_in_training(model, method), None)
    has_switch = isinstance(model, torch.nn.Module) and any(_layers_in_training(model))
    when = "in load" if has_switch else "before you trace or export it"
    return found and (
        f"the model's {found} is in training mode, so its answers are not those of the trained "
        f"model, and equal requests may differ. Call eval() on the model {when}"
    )


def _layers_in_training(model: torch.nn.Module) -> Iterator[str]:
    for layer in model.modules():
        name = class_name(layer)
        is_kind = isinstance(layer, DROPOUT_AND_BATCH_NORM) or name.startswith(
            ("Dropout", "BatchNorm")
        )
        if is_kind and getattr(layer, "training", False) and getattr(layer, "p", None) != 0:
            yield name


def _in_training(model: Any, method: str | None) -> Iterator[str]:
    if isinstance(model, torch.jit.ScriptModule):
        graph = getattr(getattr(model, method or "forward", None), "inlined_graph", None)
        for node in graph.nodes() if graph else ():
            if node.kind().startswith("aten::") and node.schema().startswith("aten::"):
                names = (a.name for a in parse_schema(node.schema()).arguments)
                if _trains(dict(zip(names, map(_constant, node.inputs())))):
                    yield node.kind().removeprefix("aten::")
    elif isinstance(model, ExportedModel):
        for node in model.module.graph.nodes:
            if schema := schema_of(node.target):
                names = (argument.name for argument in schema.arguments)
                if _trains({**dict(zip(names, node.args)), **node.kwargs}):
                    yield schema.name.removeprefix("aten::")
    elif isinstance(model, OnnxModel):
        saved = model.path.read_bytes()
        is_on = scalar_flags(saved)
        for node in nodes_of(saved):
            # Its inputs are the data, the rate and the mode.
            drops = node.kind == "Dropout" and [*map(is_on.get, node.inputs[1:])] == [True, True]
            if drops or node.integers.get("training_mode"):
                yield node.kind
    if isinstance(model, torch.nn.Module):
        yield from _layers_in_training(model)


def _constant(value: Any) -> Any:
    """A TorchScript value if it is known before the model runs, or else that value's handle."""
    return value.toIValue() if value.node().kind() == "prim::Constant" else value


def _trains(arguments: Mapping[str, Any]) -> bool:
    if isinstance(rate := arguments.get("dropout_p"), float):  # attention has no training flag
        return rate > 0
    is_on = any(arguments.get(name) is True for name in ("train", "training", "use_input_stats"))
    # A layer with no dropout, or with no stored statistics, is the same in both modes.
    has_rate = arguments.get("p", arguments.get("dropout")) != 0
    has_statistics = "running_mean" in arguments and arguments["running_mean"] is not None
    return is_on and (has_statistics if "eps" in arguments else has_rate)
