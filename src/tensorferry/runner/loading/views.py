"""Replaces `view` with `reshape` in an exported graph, so that it runs on other devices.

Tracing drops a contiguous() that did nothing. On another device, kernels such as attention's return
other strides, and a view of such a result fails. A reshape copies instead, but the copy misses
later in-place writes. So a view whose memory may be written later is kept: an error is better than
a wrong answer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tensorferry.torch_internals import UNSAFE_VIEW, HigherOrderOperator, schema_of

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


def replace_views_with_reshapes(root: GraphModule) -> None:
    modules = [module for module in root.modules() if isinstance(module, GraphModule)]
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
