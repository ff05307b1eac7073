"""Moves an exported program's `torch.autocast` blocks, which name a kind of device."""

from __future__ import annotations

from collections.abc import Set

import torch
from torch.fx import GraphModule, Node

from tensorferry.runner.loading.relocating import graphs_in
from tensorferry.torch_internals import is_autocast_block


def move_blocks(root: GraphModule, saved_on: Set[str], device: torch.device) -> None:
    """Each block does on `device` what it did in the trace, even if that was nothing."""
    traced = min(saved_on - {"cpu", "meta"}, default="cpu")
    if traced == device.type or not torch.amp.is_autocast_available(device.type):
        return
    casting: dict[GraphModule, None] = {}
    for module in graphs_in(root):
        for block in filter(is_autocast_block, module.graph.nodes):
            kind, dtype, is_enabled, caches, body, *inputs = block.args
            if kind == traced:
                block.update_arg(0, device.type)
                if is_enabled:
                    casting |= dict.fromkeys(graphs_in(module.get_submodule(body.target)))
            elif kind == device.type:
                block.args = (traced, dtype, False, caches, body, *inputs)
        module.recompile()
    for module in casting:
        _keep_dtypes(module)


def _keep_dtypes(module: GraphModule) -> None:
    """Give each result the dtype that it was traced with, as the rest of the graph relies on that.

    Autocast differs between devices. For one, only a GPU computes a power in float32, and in
    float16 that may overflow.
    """
    for node in list(module.graph.nodes):
        dtype = _traced_dtype(node)
        if node.op != "call_function" or dtype is None or not dtype.is_floating_point:
            continue
        if dtype is torch.float32 and _takes_any_float(node.target):
            _widen_inputs(node)
        users = list(node.users)
        cast = _cast(node, dtype, before=node.next)
        for user in users:
            user.replace_input_with(node, cast)
    module.recompile()


def _takes_any_float(operator: object) -> bool:
    """A view reads its input's bits. A nested block or a custom operator may check its dtype."""
    is_torchs_own = getattr(operator, "namespace", None) == "aten"
    return is_torchs_own and operator is not torch.ops.aten.view.dtype


def _widen_inputs(node: Node) -> None:
    for given in node.all_input_nodes:
        if _traced_dtype(given) in (torch.float16, torch.bfloat16):
            node.replace_input_with(given, _cast(given, torch.float32, before=node))


def _traced_dtype(node: Node) -> torch.dtype | None:
    traced = node.meta.get("val")
    return traced.dtype if torch.is_tensor(traced) else None


def _cast(node: Node, dtype: torch.dtype, before: Node) -> Node:
    with node.graph.inserting_before(before):
        cast = node.graph.call_function(torch.ops.aten.to.dtype, (node, dtype))
    cast.meta = dict(node.meta)
    return cast
