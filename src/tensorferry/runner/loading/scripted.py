"""A TorchScript module."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def load_script(path: Path, device: torch.device) -> Any:
    model = torch.jit.load(path, map_location=device).eval()  # type: ignore[no-untyped-call]
    for module in model.modules():
        for name in module._c._method_names():
            _move_traced(module._c._get_method(name).graph, device)
    return model


def _move_traced(graph: Any, device: torch.device) -> None:
    """Tracing writes `x.device` as a constant, which `map_location` leaves as it was."""
    constants = (node.output() for node in graph.findAllNodes("prim::Constant"))
    stale = [c for c in constants if c.type().kind() == "DeviceObjType" and c.toIValue() != device]
    uses = [use for constant in stale for use in constant.uses() if _is_traced(use.user)]
    on_host = {node for value in _host_values(graph) for node in _placing(value)} if uses else ()
    for use in uses:
        if use.user not in on_host:
            with graph.insert_point_guard(use.user):
                use.user.replaceInput(use.offset, graph.insertConstant(device))


def _is_traced(node: Any) -> bool:
    """A script names a device only on purpose. Its nodes quote their source, not a call stack."""
    return not node.sourceRange().lstrip().startswith('File "')


def _host_values(graph: Any) -> Iterator[Any]:
    """A packed sequence's lengths have to be on the CPU, and so has whatever reorders them."""
    for node in graph.findAllNodes("aten::_pack_padded_sequence"):
        yield node.inputsAt(1)
    for node in graph.findAllNodes("aten::_pad_packed_sequence"):
        for use in node.outputsAt(1).uses():
            if use.user.kind() == "aten::index":
                yield use.user.inputsAt(1)


def _placing(value: Any) -> Iterator[Any]:
    """The nearest nodes before a value that name a device."""
    seen, waiting = set(), [value.node()]
    while waiting:
        node = waiting.pop()
        if any(given.type().kind() == "DeviceObjType" for given in node.inputs()):
            yield node
        elif node not in seen:
            seen.add(node)
            waiting += (given.node() for given in node.inputs())
