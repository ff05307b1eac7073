"""Lets the views in an exported graph copy where they have to.

Tracing drops a contiguous() that did nothing. Another device's kernels, such as attention's, lay
their results out in another order, and a view of those fails. A reshape then copies, but a copy
misses later writes. So a view whose memory may yet be written to stays: it can fail, but not lie.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

_aten = torch.ops.aten
_COPYING_IF_NEEDED: dict[Any, Any] = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _aten.reshape.default,
    _aten.view_as.default: _aten.reshape_as.default,
}
# Any other operator may return its input's memory. Schemas do not always say so, as for dropout.
_MAKES_NEW_MEMORY = re.compile(
    r"aten::(linear|matmul|b?mm|addmm|conv\dd|(layer|batch|group)_norm|embedding|softmax|relu|gelu"
    "|silu|scaled_dot_product_attention|add|sub|mul|div|clone|lift_fresh_copy)"
)


def loosen_views(root: GraphModule) -> None:
    modules = [module for module in root.modules() if isinstance(module, GraphModule)]
    has_writes = any(_writes(node) for module in modules for node in module.graph.nodes)
    for module in modules:
        nodes = list(module.graph.nodes)
        for node in _never_written(nodes, is_nested=module is not root) if has_writes else nodes:
            node.target = _COPYING_IF_NEEDED.get(node.target, node.target)
        module.recompile()


def _never_written(nodes: list[Node], *, is_nested: bool) -> Iterator[Node]:
    """Those whose memory nothing after them can write to."""
    makers: dict[Node, set[Node | None]] = {}  # of its memory. None is for all that comes in
    for node in nodes:
        if node.op in ("placeholder", "get_attr"):
            makers[node] = {None}
        elif _MAKES_NEW_MEMORY.fullmatch(getattr(_schema(node), "name", "")) and not _writes(node):
            makers[node] = {node}
        else:
            makers[node] = set().union(*map(makers.__getitem__, node.all_input_nodes)) or {node}
    written: set[Node | None] = set()
    for node in reversed(nodes):
        if makers[node].isdisjoint(written):
            yield node
        # Whatever enters or leaves a nested graph, such as an autocast block, may be written there.
        enters = isinstance(node.target, torch._ops.HigherOrderOperator)
        if _writes(node) or enters or (is_nested and node.op == "output"):
            written |= makers[node]


def _schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def _writes(node: Node) -> bool:
    return bool(getattr(_schema(node), "is_mutable", False))
