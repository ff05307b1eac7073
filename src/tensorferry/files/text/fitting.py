"""Turns numbers from text into tensors, with the dtype and axes that a model's input asks for.

`decimals` is the dtype for decimals if the input has none. None keeps them exact.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

from tensorferry.errors import DecodeError, listed
from tensorferry.files.disk import FileBudget
from tensorferry.files.text.columns import column_order
from tensorferry.files.text.tables import Table
from tensorferry.interop.arrays import Shape, flatten, nest, tensor_of_numbers
from tensorferry.interop.bounds import Locator, shown
from tensorferry.interop.casts import (
    cast_numbers,
    cast_scalar,
    inferred_dtype,
    json_scalar,
    json_tensor,
    locator,
)
from tensorferry.wire.header import MAX_NESTING
from tensorferry.wire.signature import BATCH, Spec
from tensorferry.wire.trees import child_path


def table_tensor(table: Table, decimals: torch.dtype | None) -> torch.Tensor:
    numbers = table.numbers
    if len(set(map(type, numbers))) > 1:  # a column of TRUE and FALSE among others
        numbers = [int(number) if isinstance(number, bool) else number for number in numbers]
    tensor = _inferred_tensor(numbers, table.place, decimals)
    if tensor is None:
        index = max(range(len(numbers)), key=lambda i: type(numbers[i]) is int and abs(numbers[i]))
        raise DecodeError(
            f"{table.place(index)}: expected a number that shares a dtype with the others, got "
            f"{shown(numbers[index])}; end it in .0 if it may be rounded"
        )
    return tensor.view(table.shape)


def matched(table: Table, spec: Spec) -> Table:
    """The table with its columns in the spec's order, if both name them."""
    if not spec.columns:
        return table
    if order := column_order(table.heading, spec.columns):
        return table.in_order(order)
    note = f"there is no header, so the columns are taken as {listed(spec.columns)}"
    return table._replace(notes=[*table.notes, note])


def fit_table(table: Table, spec: Spec, decimals: torch.dtype | None) -> Any:
    if spec.dtype in (bool, int, float) and len(table.numbers) == 1:
        return cast_scalar(table.numbers[0], spec.dtype, table.place)
    if isinstance(spec.dtype, torch.dtype):
        tensor = cast_numbers(table.numbers, spec.dtype, table.place)
    else:
        tensor = table_tensor(table, decimals)
    # A table has two axes even if it is one row, one column or one number.
    squeezed = tuple(size for size in table.shape if size != 1)
    return tensor.view(_with_missing_axes(spec, table.shape, squeezed))


def with_tensors(
    node: Any, decimals: torch.dtype | None, path: str | None = None, depth: int = 0
) -> Any:
    """Regular lists of numbers become tensors; everything else stays as it is."""
    if not isinstance(node, (list, dict)):
        return node
    if depth >= MAX_NESTING:
        raise DecodeError(f"the text is nested past the limit of {MAX_NESTING} levels")
    if isinstance(node, dict):
        return {
            key: with_tensors(item, decimals, child_path(path, key[:80]), depth + 1)
            for key, item in node.items()
        }
    shape, items = flatten(node)
    tensor = _inferred_tensor(items, locator(path, shape), decimals)
    if tensor is not None:
        return tensor.view(shape)
    inner = [
        with_tensors(item, decimals, child_path(path, index), depth + len(shape))
        for index, item in enumerate(items)
    ]
    return nest(inner, shape, FileBudget())


def fit_lists(node: Any, spec: Spec, decimals: torch.dtype | None, path: str | None = None) -> Any:
    """Convert parsed JSON to fit `spec`. What the spec omits is left for the server to check."""
    if isinstance(spec.dtype, torch.dtype) and not isinstance(node, (dict, type(None))):
        tensor = json_tensor(node, spec.dtype, path)
        return tensor.view(_with_missing_axes(spec, tuple(tensor.shape)))
    parts = spec.parts or {}
    if spec.dtype is dict and isinstance(node, dict):
        return {
            key: fit_lists(item, parts.get(key, Spec()), decimals, child_path(path, key))
            for key, item in node.items()
        }
    if spec.dtype in (list, tuple) and isinstance(node, list):
        items = [
            fit_lists(item, parts.get(str(index), Spec()), decimals, child_path(path, index))
            for index, item in enumerate(node)
        ]
        return tuple(items) if spec.dtype is tuple else items
    value = with_tensors(node, decimals, path)
    if isinstance(value, torch.Tensor):
        return value.view(_with_missing_axes(spec, tuple(value.shape)))
    return json_scalar(value, spec.dtype, path)


def _with_missing_axes(spec: Spec, *shapes: Shape) -> Shape:
    """The first of `shapes` that fits the spec after adding a batch axis or axes of size 1."""
    wanted = spec.shape or ()
    batch = wanted.index(BATCH) if BATCH in wanted else 0
    addable = [batch] + [axis for axis, size in enumerate(wanted) if size == 1 and axis != batch]
    for shape in shapes if spec.shape is not None else ():
        if len(shape) > len(wanted):
            continue
        for added in itertools.combinations(addable, len(wanted) - len(shape)):
            sizes = iter(shape)
            full = tuple(1 if axis in added else next(sizes) for axis in range(len(wanted)))
            if all(type(w) is not int or w == n for w, n in zip(wanted, full)):
                return full
    return shapes[0]


def _inferred_tensor(
    items: list[Any], place: Locator, decimals: torch.dtype | None
) -> torch.Tensor | None:
    """A tensor of bools, integers or `decimals`. None if no one dtype holds all the items.

    If `decimals` is None, fractions become float32 if that is exact, and float64 otherwise.
    """
    kinds = set(map(type, items))
    if decimals is not None and kinds and kinds <= {int, float}:
        return cast_numbers(items, inferred_dtype(items, decimals), place)
    tensor = tensor_of_numbers(items, kinds)
    if tensor is None or tensor.dtype is not torch.float64:
        return tensor
    return tensor.float() if ((tensor.float() == tensor) | tensor.isnan()).all() else tensor
