"""Loads a `torch.export` program onto any device, whichever it was traced on."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule, Node

from tensorferry.torch_internals import UNSAFE_VIEW, HigherOrderOperator, device_readers, schema_of

_PATCHING = threading.RLock()  # or two threads could undo their patches in the wrong order

_aten = torch.ops.aten
_COPYING_IF_NEEDED: dict[Any, Any] = {
    _aten.view.default: _aten.reshape.default,
    UNSAFE_VIEW: _aten.reshape.default,
    _aten.view_as.default: _aten.reshape_as.default,
}
# Any other operator may return its input's memory. Schemas do not always say so, as for dropout.
_MAKES_NEW_MEMORY = re.compile(
    r"aten::(linear|matmul|b?mm|addmm|conv\dd|(layer|batch|group)_norm|embedding|softmax|relu|gelu"
    "|silu|scaled_dot_product_attention|add|sub|mul|div|clone|lift_fresh_copy)"
)


@contextlib.contextmanager
def loading_onto(device: torch.device) -> Iterator[set[str]]:
    """Give `torch.export.load` a `map_location`, so that it never uses the GPU it was saved on.

    Every device in the graph and its weights is read as `device`. Pickled values, such as the
    example, are loaded onto the CPU. The set that this gives collects the saved kinds of device.
    """
    readers = device_readers()
    kinds: set[str] = set()

    def read_device(original: object, saved: Any) -> torch.device:
        kinds.add(saved.type)
        return device

    with _PATCHING, contextlib.ExitStack() as patches:
        for module, name in readers:
            patches.enter_context(_in_this_thread(module, name, read_device))
        patches.enter_context(_in_this_thread(torch, "load", _load_to_cpu))
        yield kinds


def _load_to_cpu(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return load(f, map_location or "cpu", *args, **kwargs)


def _in_this_thread(owner: object, name: str, wrapper: Callable[..., Any]) -> Any:
    """A patch that other threads do not notice. `wrapper` gets the original function first."""
    original = getattr(owner, name)
    thread = threading.get_ident()

    def patched(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, patched)


def finish_moving(program: Any, device: torch.device) -> None:
    """Move the tensors that `loading_onto` left elsewhere, and make the views work on `device`."""
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor) and tensor.device != device:
                moved = tensor.detach().to(device)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                tensors[name] = (
                    torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
                )
    _replace_views_with_reshapes(program.graph_module)


def graphs_in(root: torch.nn.Module) -> list[GraphModule]:
    """A graph, and those nested in it, such as an autocast block's."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def _replace_views_with_reshapes(root: GraphModule) -> None:
    """Tracing drops a contiguous() that did nothing, which another device may need.

    There, kernels such as attention's return other strides, and a view of such a result fails. A
    reshape copies instead, but the copy misses later in-place writes. So a view whose memory may be
    written later is kept: an error is better than a wrong answer.
    """
    modules = graphs_in(root)
    has_writes = any(_writes(node) for module in modules for node in module.graph.nodes)
    for module in modules:
        nodes = list(module.graph.nodes)
        for node in _never_written(nodes, is_nested=module is not root) if has_writes else nodes:
            node.target = _COPYING_IF_NEEDED.get(node.target, node.target)
        module.recompile()


def _never_written(nodes: list[Node], *, is_nested: bool) -> Iterator[Node]:
    """The nodes whose memory no later node can write to."""
    # The nodes that may have allocated each node's memory. None stands for inputs and weights.
    allocators: dict[Node, set[Node | None]] = {}
    for node in nodes:
        name = getattr(schema_of(node.target), "name", "")
        if node.op in ("placeholder", "get_attr"):
            allocators[node] = {None}
        elif _MAKES_NEW_MEMORY.fullmatch(name) and not _writes(node):
            allocators[node] = {node}
        else:
            inherited = {each for given in node.all_input_nodes for each in allocators[given]}
            allocators[node] = inherited or {node}
    written: set[Node | None] = set()
    for node in reversed(nodes):
        if allocators[node].isdisjoint(written):
            yield node
        # Whatever enters or leaves a nested graph, such as an autocast block, may be written there.
        enters = isinstance(node.target, HigherOrderOperator)
        if _writes(node) or enters or (is_nested and node.op == "output"):
            written |= allocators[node]


def _writes(node: Node) -> bool:
    return bool(getattr(schema_of(node.target), "is_mutable", False))
