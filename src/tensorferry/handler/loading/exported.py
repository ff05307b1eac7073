"""A `torch.export` program."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass

from tensorferry.handler.loading.graph import FrozenCall, GraphModel, axis_name
from tensorferry.wire.signature import Signature, Size, Spec


class ExportedModel(GraphModel):
    def __init__(self, path: Path, device: torch.device) -> None:
        with path.open("rb") as file:  # a path would have to end in .pt2
            program = move_to_device_pass(torch.export.load(file), device)
        self.module: Any = program.module()
        entry = program.module_call_graph[0].signature
        positional_names = entry.forward_arg_names if entry else None
        self._call = FrozenCall(program.call_spec.in_spec, positional_names or ())

        names: dict[Any, str] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        leaves = [
            _spec_of(node.meta.get("val"), names)
            for node, role in zip(placeholders, program.graph_signature.input_specs, strict=True)
            if role.kind is InputKind.USER_INPUT
        ]
        ranges = {}
        for symbol, bounds in program.range_constraints.items():
            # Export records a minimum of 2 for sizes that work from 0 or 1.
            low = int(bounds.lower) if bounds.lower > 2 else 0
            high = int(bounds.upper) if bounds.upper.is_Integer else None
            if str(symbol) in names and (low or high):
                ranges[names[str(symbol)]] = low, high
        self.signature = Signature(self._call.specs(leaves), ranges=ranges)
        if program.example_inputs:
            args, kwargs = program.example_inputs
            self.examples = [dict(zip(self.signature.inputs, args, strict=False)) | kwargs]

    def run(self, inputs: Mapping[str, Any]) -> Any:
        return self._call.invoke(self.module, self._call.leaves(inputs))


def _spec_of(traced: Any, names: dict[Any, str]) -> Spec:
    if not isinstance(traced, torch.Tensor):
        return Spec.of(traced)
    shape: list[Size] = []
    sizes: Any = traced.shape
    for axis, size in enumerate(sizes):
        if isinstance(size, int) or size.node.expr.is_Integer:
            shape.append(int(size))
        else:  # the program itself checks a size that is derived, such as 2 * s0
            shape.append(axis_name(names, str(size), axis) if size.node.expr.is_Symbol else None)
    return Spec(traced.dtype, tuple(shape))
