"""Checks that an ONNX graph keeps rows apart, from the intermediate values in ONNX Runtime.

A node combines rows if its input has a batch axis and its output has none, or has two. A node that
works along the batch axis, such as a cumulative sum, is found from its `axis`. For kinds of node
that are not known here, one row's values are changed. That row's result has to change, and no
other row's may.
"""

from __future__ import annotations

import contextlib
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
from tensorferry.runner.loading.onnx import Node, OnnxModel, nodes_of, with_outputs

_FEW = 3  # rows
_MORE = 5
_ZEROS = -1  # in place of a row's number. It changes a mask too, and is a valid index
_SHAPE_ONLY = ("Shape", "Size")
_SIZED_BY_VALUES = ("NonZero", "Compress", "Unique", "NonMaxSuppression")
# These nodes can be checked from shapes and attributes. Not keeping their values saves most of the
# memory.
_CHECKED_BY_SHAPE = re.compile(
    "Add|Sub|Mul|Div|Mod|Pow|Sqrt|Exp|Log|Abs|Neg|Sign|Reciprocal|Floor|Ceil|Round|Sin|Cos|Erf|Sum"
    "|Mean|Min|Max|(P|Leaky)?Relu|Gelu|[CS]?[Ee]lu|(Hard)?Sigmoid|HardSwish|Softplus|Mish|Tanh|Clip"
    "|Cast(Like)?|Where|Equal|(Greater|Less)(OrEqual)?|Not|And|Or|Xor|IsNaN|IsInf|Identity|Dropout"
    r"|Reshape|Flatten|Transpose|(Uns|S)queeze|Expand|Reduce\w+|Arg(Min|Max)|MatMul|Gemm|Slice"
    r"|Concat|Split|CumSum|(Log)?Softmax|Hardmax|TopK|(Layer|RMS|Lp)Normalization"
)
# These take each slice along the first axis by itself.
_FIRST_AXIS = re.compile(r"Conv(Transpose)?|\w+Pool|(Batch|Instance|Group)Normalization|LRN")
_DEFAULT_AXES = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"], -1),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], -1),
    **dict.fromkeys(["Gather", "GatherElements", "ScatterElements", "Concat", "Split"], 0),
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
        chosen = torch.tensor(rows, device="cpu")
        parts = {}
        for name, [axis] in axes.items():
            part = _widened(inputs[name].cpu()).index_select(axis, chosen % len(vector))
            part = part.masked_fill(placed(chosen == _ZEROS, axis, part.ndim), 0)
            parts[name] = part.to(inputs[name].dtype)
        return {**inputs, **parts}

    known = _examined.setdefault(model, {})
    key = repr([axes, *(np.shape(x) or _as_array(x).item() for x in feed(0).values())])
    rows = known[key] = known.get(key) or _rows_in_graph(model, feed, set(axes))

    def at_rank(found: _Rows) -> Callable[[int], torch.Tensor]:
        return lambda rank: placed(vector.repeat_interleave(found.size), found.axis, rank)

    return [at_rank(rows[name]) if name in rows else None for name in model.output_names]


def _rows_in_graph(
    model: OnnxModel, feed: Callable[..., Any], inputs: set[str]
) -> dict[str, _Rows]:
    """The batch axis of each value that is computed from the requests."""
    graph = model.path.read_bytes()
    nodes = []
    owned = set(inputs)
    for node in nodes_of(graph):
        if node.has_subgraph:
            raise _rejection(node, "holds a graph of its own, which cannot be watched")
        if node.kind not in _SHAPE_ONLY and owned.intersection(node.inputs):
            if node.kind in _SIZED_BY_VALUES:
                raise _rejection(node, "gives a result whose size depends on the whole batch")
            nodes.append(node)
            owned.update(node.outputs)

    shaped = sorted({name for node in nodes for name in (*node.inputs, *node.outputs)} | inputs)
    unknown = [node for node in nodes if not _is_known(node, owned)]
    kept = [name for node in unknown for name in node.outputs]
    needed = list(dict.fromkeys(name for node in nodes for name in _arguments(node)))
    extended, shape_names = with_outputs(graph, [*kept, *needed], shapes_of=shaped)
    del graph
    session = model.plain_session(extended)

    def values(names: list[str], *chosen: int) -> dict[str, Any]:
        results = session.run(names, feed(*chosen)) if names else []
        return dict(zip(names, map(_as_array, results)))

    few, more = (values(shape_names, *range(count)).values() for count in (_FEW, _MORE))
    rows = _follow_shapes(nodes, owned, dict(zip(shaped, zip(few, more))))
    constants = values(needed, 0, 1, 2)
    shapes = dict(zip(shaped, few))
    for node in nodes:
        if _crosses_rows(node, rows, shapes, constants):
            raise _rejection(node, COMBINES_ROWS)

    before = values(kept, 0, 1, 2)
    trials = [(0, values(kept, 3, 1, 2)), (2, values(kept, 0, 1, 3))]
    with contextlib.suppress(Exception):  # the graph may refuse zeros
        trials += [(0, values(kept, _ZEROS, 1, 2)), (2, values(kept, 0, 1, _ZEROS))]
    for node in unknown:
        found = [
            (row, _changed_places(before[name], after[name], rows[name]), rows[name].size)
            for name in node.outputs
            for row, after in trials
        ]
        # In a merged axis, rows may be in blocks or interleaved.
        if not all(
            (at // size == row).all() or (at % _FEW == row).all() for row, at, size in found
        ):
            raise _rejection(node, COMBINES_ROWS)
        if not any(len(at) for _, at, _ in found):
            raise _rejection(node, "gave the same values in every trial, so it may mix rows unseen")
    return rows


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy lacks bfloat16, and most of torch's operators lack float8."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _as_array(value: Any) -> Any:
    return _widened(value).numpy(force=True) if torch.is_tensor(value) else np.asarray(value)


def _is_known(node: Node, owned: set[str]) -> bool:
    if node.kind == "Gather":  # in a table, or along an axis that is checked
        return node.inputs[0] not in owned or node.integers.get("axis", 0) > 0
    return bool(_CHECKED_BY_SHAPE.fullmatch(node.kind) or _FIRST_AXIS.fullmatch(node.kind))


def _arguments(node: Node) -> list[str]:
    """The inputs that say along which axes a node works, and in which direction."""
    return node.inputs[1:2] if node.kind == "CumSum" else node.inputs[3:] * (node.kind == "Slice")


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
    data = node.inputs[0]
    result = node.outputs[0]
    if node.kind == "Concat":
        data = result
    if _FIRST_AXIS.fullmatch(node.kind):
        has_rows_in_weights = any(name in rows for name in node.inputs[1:])
        return (
            has_rows_in_weights or rows[data].axis != 0 or bool(node.integers.get("training_mode"))
        )
    if data not in rows:
        return False
    if node.kind == "Slice" and len(node.inputs) == 5:  # it keeps every row, but may reverse them
        axes, steps = (constants[name] for name in _arguments(node))
        return bool((steps[axes % len(shapes[data]) == rows[data].axis] < 0).any())
    if node.kind in ("Reshape", "Flatten"):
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
        return rows[data].axis == axis and (
            axis > 0 or (rows[data].size == 1 and node.inputs[1] in rows)
        )
    return axis <= rows[data].axis if "Normalization" in node.kind else axis == rows[data].axis


def _changed_places(before: Any, after: Any, rows: _Rows) -> Any:
    """The positions along the batch axis at which the value has changed."""
    changed = (before != after) & ((before == before) | (after == after))  # NaN is no change
    return np.flatnonzero(np.moveaxis(changed, rows.axis, 0).reshape(rows.size * _FEW, -1).any(1))


def _rejection(node: Node, finding: str) -> Unbatchable:
    line = location.line_in(node.stack)
    return Unbatchable(f"ONNX's {node.kind} {finding} (at {line or 'node ' + repr(node.name)})")
