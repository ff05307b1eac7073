"""Checks that an ONNX graph keeps rows apart, from the intermediate values in ONNX Runtime.

A node combines rows if its input has a batch axis and its output has none, or has two. A node that
works along the batch axis, such as a cumulative sum, is found from its `axis`. For kinds of node
whose axis is not known here, one row's values are changed, and no other row's may change.
"""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorferry.runner.batching.flow import location
from tensorferry.runner.batching.flow.owners import COMBINES_ROWS, along, merged, placed
from tensorferry.runner.batching.plan import Unbatchable
from tensorferry.runner.loading.onnx import OnnxModel
from tensorferry.runner.loading.onnx_graph import Node, nodes_of, with_outputs

_FEW, _MORE = 3, 5  # rows
_SHAPE_ONLY = ("Shape", "Size")
_SIZED_BY_VALUES = ("NonZero", "Compress", "Unique", "NonMaxSuppression")
# These nodes can be checked from shapes alone. Not keeping their values saves most of the memory.
_CHECKED_BY_SHAPE = re.compile(
    "Add|Sub|Mul|Div|Pow|Sqrt|Erf|Relu|Gelu|Sigmoid|Tanh|Clip|Cast|Where|Reshape|Transpose|Conv"
)
_DEFAULT_AXES = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"], -1),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], -1),
    **dict.fromkeys(["Gather", "GatherElements", "ScatterElements"], 0),
}
# Results, cached by the shapes of one row: each check needs a new session and a copy of the
# weights.
_examined: weakref.WeakKeyDictionary[OnnxModel, dict[str, Any]] = weakref.WeakKeyDictionary()


class _Rows(NamedTuple):
    """The batch axis of a value in the graph."""

    axis: int
    size: int  # of the axis, for each row


def owners_of_outputs(
    model: OnnxModel, inputs: Mapping[str, Any], owners: Callable[[torch.Tensor], torch.Tensor]
) -> list[Callable[[int], torch.Tensor] | None]:
    """For each output with a batch axis, a function from its rank to its owners.

    Raises `Unbatchable` if the graph combines rows.
    """
    owned = {name: owners(x) for name, x in inputs.items() if torch.is_tensor(x)}
    axes = {
        name: [a for a, n in enumerate(o.shape) if n > 1] for name, o in owned.items() if o.any()
    }
    if not axes or any(len(found) != 1 for found in axes.values()):
        raise Unbatchable("the inputs of the ONNX graph do not each have one axis of rows")
    vector = merged(along(owned[name], axis) for name, [axis] in axes.items())

    def feed(*rows: int) -> dict[str, Any]:
        chosen = torch.tensor(rows, device="cpu") % len(vector)
        parts = {name: inputs[name].cpu().index_select(a, chosen) for name, [a] in axes.items()}
        return model.feed_of({**inputs, **parts})

    known = _examined.setdefault(model, {})
    key = repr([axes, *(x.shape if np.ndim(x) else x for x in feed(0).values())])
    rows = known[key] = known.get(key) or _rows_in_graph(model, feed, set(axes))

    def at_rank(found: _Rows) -> Callable[[int], torch.Tensor]:
        return lambda rank: placed(vector.repeat_interleave(found.size), found.axis, rank)

    return [at_rank(rows[name]) if name in rows else None for name in model.output_names]


def _rows_in_graph(
    model: OnnxModel, feed: Callable[..., Any], inputs: set[str]
) -> dict[str, _Rows]:
    """The batch axis of each value that is computed from the requests."""
    graph = model.path.read_bytes()
    nodes, owned = [], set(inputs)
    for node in nodes_of(graph):
        if node.has_subgraph:
            raise _rejection(node, "holds a graph of its own, which cannot be watched")
        if node.kind not in _SHAPE_ONLY and owned.intersection(node.inputs):
            if node.kind in _SIZED_BY_VALUES:
                raise _rejection(node, "gives a result whose size depends on the whole batch")
            nodes.append(node)
            owned.update(node.outputs)

    shaped = sorted({name for node in nodes for name in (*node.inputs, *node.outputs)} | inputs)
    kept = [
        name
        for node in nodes
        if not _CHECKED_BY_SHAPE.fullmatch(node.kind)
        for name in node.outputs
    ]
    summed = [node.inputs[1] for node in nodes if node.kind == "CumSum"]  # their axes
    extended, shape_names = with_outputs(graph, [*kept, *dict.fromkeys(summed)], shapes_of=shaped)
    del graph
    session = model.plain_session(extended)
    few, more = (session.run(shape_names, feed(*range(count))) for count in (_FEW, _MORE))
    rows = _follow_shapes(nodes, owned, dict(zip(shaped, zip(few, more))))

    constants = dict(zip(summed, session.run(summed, feed(0, 1, 2)))) if summed else {}
    shapes = dict(zip(shaped, few))
    for node in nodes:
        if _crosses_rows(node, rows, shapes, constants):
            raise _rejection(node, COMBINES_ROWS)

    def values(*chosen: int) -> dict[str, Any]:
        return dict(zip(kept, session.run(kept, feed(*chosen)))) if kept else {}

    before = values(0, 1, 2)
    for row, after in ((0, values(3, 1, 2)), (2, values(0, 1, 3))):
        for node in nodes:
            if any(
                not _only_in(row, before[n], after[n], rows[n]) for n in node.outputs if n in after
            ):
                raise _rejection(node, COMBINES_ROWS)
    return rows


def _follow_shapes(
    nodes: list[Node], owned: set[str], shapes: Mapping[str, tuple[Any, Any]]
) -> dict[str, _Rows]:
    growing = {
        name: [(axis, int(a), int(b)) for axis, (a, b) in enumerate(zip(*pair)) if a != b]
        for name, pair in shapes.items()
    }
    for node in nodes:
        for name in (*node.inputs, *node.outputs):
            found = growing[name]
            has_rows = len(found) == 1 and found[0][1] * _MORE == found[0][2] * _FEW
            if len(found) > 1 or (name in owned and not has_rows):
                raise _rejection(node, COMBINES_ROWS)
    return {name: _Rows(axis, size // _FEW) for name in owned for axis, size, _ in growing[name]}


def _crosses_rows(
    node: Node, rows: Mapping[str, _Rows], shapes: Mapping[str, Any], constants: Mapping[str, Any]
) -> bool:
    data, result = node.inputs[0], node.outputs[0]
    if data not in rows:
        return False
    if node.kind == "Reshape":
        # A reshape keeps the elements' order, so the sizes before the batch axis must still match.
        outer = {name: math.prod(shapes[name][: rows[name].axis]) for name in (data, result)}
        return bool(max(outer.values()) > min(n * rows[name].size for name, n in outer.items()))
    if node.kind == "CumSum":
        axis = int(constants[node.inputs[1]].item())
    elif node.kind in _DEFAULT_AXES:
        axis = node.integers.get("axis", _DEFAULT_AXES[node.kind])
    else:
        return False
    axis %= len(shapes[data])
    if node.kind.startswith("Gather"):  # pooling takes each row's token from a flattened batch
        return rows[data] == (axis, 1) and node.inputs[1] in rows
    return axis <= rows[data].axis if "Normalization" in node.kind else axis == rows[data].axis


def _only_in(row: int, before: Any, after: Any, rows: _Rows) -> bool:
    """Whether only that row changed. In a merged axis, rows may be in blocks or interleaved."""
    changed = (before != after) & ((before == before) | (after == after))  # NaN is no change
    places = np.flatnonzero(np.moveaxis(changed, rows.axis, 0).reshape(rows.size * _FEW, -1).any(1))
    return bool((places // rows.size == row).all() or (places % _FEW == row).all())


def _rejection(node: Node, finding: str) -> Unbatchable:
    line = location.line_in(node.stack)
    return Unbatchable(f"ONNX's {node.kind} {finding} (at {line or 'node ' + repr(node.name)})")
