"""Loads a `torch.export` program onto any device, whichever it was traced on."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_aten = torch.ops.aten
_COPYING_IF_NEEDED = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _aten.reshape.default,
    _aten.view_as.default: _aten.reshape_as.default,
}
_READERS = ("torch._export.serde.serialize", "torch.export.pt2_archive._package")


@contextlib.contextmanager
def loading_onto(device: torch.device) -> Iterator[None]:
    """`torch.export.load` has no `map_location`, and would first fill the GPU that was saved.

    So every device in the graph and its weights is read as this one. What is pickled, such as the
    example, goes to the CPU.
    """
    readers = []
    for name in _READERS:
        with contextlib.suppress(ImportError):  # older versions have only the first
            readers.append(importlib.import_module(name))

    def read_device(saved: object) -> torch.device:
        return device

    with contextlib.ExitStack() as patches:
        for reader in readers:
            if hasattr(reader, "deserialize_device"):
                patches.enter_context(mock.patch.object(reader, "deserialize_device", read_device))
        to_cpu = functools.partial(torch.load, map_location="cpu")
        patches.enter_context(mock.patch.object(torch, "load", to_cpu))
        yield


def settle_on(program: Any, device: torch.device) -> None:
    """Finish what `loading_onto` began."""
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor) and tensor.device != device:
                moved = tensor.detach().to(device)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                tensors[name] = (
                    torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
                )
    # Tracing drops a contiguous() that did nothing. Another device's kernels, such as attention's,
    # lay their results out in another order, and a view of those fails.
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.target = _COPYING_IF_NEEDED.get(node.target, node.target)
            module.recompile()
