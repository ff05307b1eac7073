"""Moves an exported program's `torch.autocast` blocks, which name a kind of device."""

from __future__ import annotations

from collections.abc import Set

import torch
from torch.fx import GraphModule, Node

from tensorferry.runner.loading.relocating import graphs_in
from tensorferry.torch_internals import is_autocast_block


def move_blocks(root: GraphModule, saved_on: Set[str], device: torch.device) -> None:
    """Each block does on `device` what it did in the trace, even if that was nothing."""
    traced = min(saved_on - {"cpu"}, default="cpu")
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

    Autocast differs between devices. For one, softmax gives float32 only on a GPU.
    """
    for node in list(module.graph.nodes):
        traced = node.meta.get("val")
        if node.op == "call_function" and torch.is_tensor(traced) and traced.is_floating_point():
            _cast_result(node, traced.dtype)
    module.recompile()


def _cast_result(node: Node, dtype: torch.dtype) -> None:
    users = list(node.users)
    with node.graph.inserting_after(node):
        cast = node.graph.call_function(torch.ops.aten.to.dtype, (node, dtype))
    cast.meta = dict(node.meta)
    for user in users:
        user.replace_input_with(node, cast)
