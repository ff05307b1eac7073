"""A TorchScript module."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tensorferry.torch_internals import script_methods

_PICKLED_GPU = re.compile(rb"X.\0\0\0cuda:\d", re.DOTALL)  # where a tensor was when it was saved


def load_script(path: Path, device: torch.device) -> Any:
    model = torch.jit.load(path, map_location=device).eval()  # type: ignore[no-untyped-call]
    graphs = [method.graph for layer in model.modules() for method in script_methods(layer)]
    named = {constant.toIValue().type for graph in graphs for constant in _devices(graph)}
    # If a trace from a GPU names the CPU, the model's code asked for the CPU, so keep that.
    is_from_gpu = "cpu" in named and ("cuda" in named or _has_gpu_weights(path))
    kept = {device, torch.device("cpu")} if is_from_gpu else {device}
    for graph in graphs:
        _move_traced(graph, device, kept)
    return model


def _devices(graph: Any) -> list[Any]:
    constants = (node.output() for node in graph.findAllNodes("prim::Constant"))
    return [constant for constant in constants if constant.type().kind() == "DeviceObjType"]


def _has_gpu_weights(path: Path) -> bool:
    with zipfile.ZipFile(path) as saved:
        pickles = (n for n in saved.namelist() if n.endswith(("/data.pkl", "/constants.pkl")))
        return any(_PICKLED_GPU.search(saved.read(name)) for name in pickles)


def _move_traced(graph: Any, device: torch.device, kept: set[torch.device]) -> None:
    """Tracing writes `x.device` as a constant, which `map_location` leaves as it was."""
    stale = [constant for constant in _devices(graph) if constant.toIValue() not in kept]
    uses = [use for constant in stale for use in constant.uses() if _is_traced(use.user)]
    on_host = (
        {node for value in _host_values(graph) for node in _nodes_setting_device(value)}
        if uses
        else ()
    )
    for use in uses:
        if use.user not in on_host:
            with graph.insert_point_guard(use.user):
                use.user.replaceInput(use.offset, graph.insertConstant(device))


def _is_traced(node: Any) -> bool:
    """Whether the node was traced. A scripted node's device is explicit, and must be kept.

    A scripted node's source range quotes its code, while a traced node's is a call stack.
    """
    return not node.sourceRange().lstrip().startswith('File "')


def _host_values(graph: Any) -> Iterator[Any]:
    """Values that torch needs on the CPU: split points, and packed sequences' lengths and order."""
    for node in graph.findAllNodes("aten::tensor_split"):
        if node.inputsAt(1).type().kind() == "TensorType":
            yield node.inputsAt(1)
    for node in graph.findAllNodes("aten::_pack_padded_sequence"):
        yield node.inputsAt(1)
    for node in graph.findAllNodes("aten::_pad_packed_sequence"):
        for use in node.outputsAt(1).uses():
            if use.user.kind() == "aten::index":
                yield use.user.inputsAt(1)


def _nodes_setting_device(value: Any) -> Iterator[Any]:
    """The nearest nodes before a value that name a device."""
    seen = set()
    waiting = [value.node()]
    while waiting:
        node = waiting.pop()
        if any(given.type().kind() == "DeviceObjType" for given in node.inputs()):
            yield node
        elif node not in seen:
            seen.add(node)
            waiting += (given.node() for given in node.inputs())
