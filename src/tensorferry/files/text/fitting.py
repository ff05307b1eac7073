"""What was read from text, in the dtype and with the axes that a model's input asks for."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from tensorferry.errors import DecodeError, InvalidInput
from tensorferry.files.text.casting import cast_numbers, index_in, natural_tensor
from tensorferry.files.text.list_text import with_tensors
from tensorferry.files.text.tables import Table
from tensorferry.interop.arrays import Shape, flatten
from tensorferry.interop.bounds import shown
from tensorferry.wire.signature import BATCH, Spec
from tensorferry.wire.trees import child_path

USUAL_DECIMALS = torch.float32  # where nothing says otherwise, as in torch.tensor


def table_tensor(table: Table, decimals: torch.dtype | None) -> torch.Tensor:
    numbers = table.numbers
    if len(set(map(type, numbers))) > 1:  # a column of TRUE and FALSE among others
        numbers = [int(number) if isinstance(number, bool) else number for number in numbers]
    tensor = natural_tensor(numbers, table.place, decimals)
    if tensor is None:
        index = max(range(len(numbers)), key=lambda i: type(numbers[i]) is int and abs(numbers[i]))
        raise DecodeError(
            f"{table.place(index)}: expected a number that shares a dtype with the others, got "
            f"{shown(numbers[index])}; end it in .0 if it may be rounded"
        )
    return tensor.view(table.shape)


def fit_table(table: Table, spec: Spec) -> Any:
    if spec.dtype in (bool, int, float) and len(table.numbers) == 1:
        return table.numbers[0]
    if isinstance(spec.dtype, torch.dtype):
        tensor = cast_numbers(table.numbers, spec.dtype, table.place)
    else:
        tensor = table_tensor(table, USUAL_DECIMALS)
    # A table has two axes even if it is one row, one column or one number.
    squeezed = tuple(size for size in table.shape if size != 1)
    return tensor.view(_with_missing_axes(spec, table.shape, squeezed))


def fit_lists(node: Any, spec: Spec, path: str | None) -> Any:
    """What the spec does not describe is read as usual, and left for the server to judge."""
    if isinstance(spec.dtype, torch.dtype) and not isinstance(node, (dict, type(None))):
        return _tensor(node, spec, spec.dtype, path)
    parts = spec.parts or {}
    if spec.dtype is dict and isinstance(node, dict):
        return {
            key: fit_lists(item, parts.get(key, Spec()), child_path(path, key))
            for key, item in node.items()
        }
    if spec.dtype in (list, tuple) and isinstance(node, list):
        items = [
            fit_lists(item, parts.get(str(index), Spec()), child_path(path, index))
            for index, item in enumerate(node)
        ]
        return tuple(items) if spec.dtype is tuple else items
    value = with_tensors(node, USUAL_DECIMALS, path)
    if isinstance(value, torch.Tensor):
        return value.view(_with_missing_axes(spec, tuple(value.shape)))
    return value


def _tensor(node: Any, spec: Spec, dtype: torch.dtype, path: str | None) -> torch.Tensor:
    shape, items = flatten(node)
    place = index_in(path, shape)
    for index, item in enumerate(items):
        if isinstance(items[0], list):
            if not isinstance(item, list) or len(item) != len(items[0]):
                raise InvalidInput(
                    f"{place(index)}: expected a list of {len(items[0]):,}, as the first is, got "
                    f"{shown(item)}; pad the rows to one length"
                )
        elif not isinstance(item, (int, float)):
            got = "null" if item is None else shown(item)
            raise InvalidInput(
                f"{place(index)}: expected a number, got {got}; write one, with no quotation marks"
            )
    if items and isinstance(items[0], list):
        raise InvalidInput(f"expected {spec}, got lists nested more than {len(shape)} deep")
    return cast_numbers(items, dtype, place).view(_with_missing_axes(spec, shape))


def _with_missing_axes(spec: Spec, *shapes: Shape) -> Shape:
    """The first shape that fits once it has its batch axis, and any that can only be 1."""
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
