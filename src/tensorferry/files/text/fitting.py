"""Turns numbers from text into tensors, with the dtype and axes that a model's input asks for.

A fraction may be rounded to the dtype. Any other change of value is an error.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tensorferry.errors import DecodeError, InvalidInput
from tensorferry.files.disk import FileBudget
from tensorferry.files.text.cells import Locator, Number
from tensorferry.files.text.tables import Table
from tensorferry.interop.arrays import Shape, flatten, nest, tensor_of_numbers
from tensorferry.interop.bounds import shown
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.header import MAX_NESTING
from tensorferry.wire.signature import BATCH, Spec
from tensorferry.wire.trees import child_path

_DEFAULT_FLOAT = torch.float32  # if the spec has no dtype, as in torch.tensor
_EXACT_IN_FLOAT64 = 2**53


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


def fit_table(table: Table, spec: Spec) -> Any:
    if spec.dtype in (bool, int, float) and len(table.numbers) == 1:
        return table.numbers[0]
    if isinstance(spec.dtype, torch.dtype):
        tensor = cast_numbers(table.numbers, spec.dtype, table.place)
    else:
        tensor = table_tensor(table, _DEFAULT_FLOAT)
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
    tensor = _inferred_tensor(items, _locator(path, shape), decimals)
    if tensor is not None:
        return tensor.view(shape)
    inner = [
        with_tensors(item, decimals, child_path(path, index), depth + len(shape))
        for index, item in enumerate(items)
    ]
    return nest(inner, shape, FileBudget())


def fit_lists(node: Any, spec: Spec, path: str | None) -> Any:
    """Convert parsed JSON to fit `spec`. What the spec omits is left for the server to check."""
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
    value = with_tensors(node, _DEFAULT_FLOAT, path)
    if isinstance(value, torch.Tensor):
        return value.view(_with_missing_axes(spec, tuple(value.shape)))
    return value


def _tensor(node: Any, spec: Spec, dtype: torch.dtype, path: str | None) -> torch.Tensor:
    shape, items = flatten(node)
    place = _locator(path, shape)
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
    numbers: list[Number], place: Locator, decimals: torch.dtype | None
) -> torch.Tensor | None:
    """A tensor of bools, integers or `decimals`. None if no one dtype holds all the numbers.

    If `decimals` is None, fractions become float32 if that is exact, and float64 otherwise.
    """
    tensor = tensor_of_numbers(numbers, set(map(type, numbers)))
    if tensor is None or tensor.dtype is not torch.float64:
        return tensor
    if decimals is not None:
        return cast_numbers(numbers, decimals, place)
    return tensor.float() if ((tensor.float() == tensor) | tensor.isnan()).all() else tensor


def cast_numbers(numbers: Sequence[Number], dtype: torch.dtype, place: Locator) -> torch.Tensor:
    if dtype.is_complex:
        return cast_numbers(numbers, dtype.to_real(), place).to(dtype)
    if dtype.is_floating_point:
        return _floats(numbers, dtype, place)
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for index, number in enumerate(numbers):
        if not low <= number <= high or number != int(number):
            expected = f"a whole number from {low:,} to {high:,}"
            raise _cast_error(place(index), expected, dtype, number, "correct it")
        if isinstance(number, float) and abs(number) >= _EXACT_IN_FLOAT64:
            fix = "write out its digits, with no point"
            raise _cast_error(place(index), "an exact number", dtype, number, fix)
    return torch.tensor([int(number) for number in numbers], dtype=dtype)


def _locator(path: str | None, shape: Shape) -> Locator:
    """Names an item of nested lists as code would: `ids[0][3]`."""

    def place(index: int) -> str:
        steps = (index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
        name = "" if path is None else shown(path)
        return f"at {name + ''.join(f'[{step}]' for step in steps) or 'the top'}"

    return place


def _floats(numbers: Sequence[Number], dtype: torch.dtype, place: Locator) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    # torch.finfo reports too small an eps for float8_e5m2fnuz.
    step = 0.25 if dtype is torch.float8_e5m2fnuz else torch.finfo(dtype).eps
    # Up to half a step past the largest value rounds down to it, as NumPy's 3.4028235e38 does.
    limit = largest + 2.0 ** (math.frexp(largest)[1] - 2) * step
    for index, number in enumerate(numbers):
        if limit <= abs(number) != math.inf or (type(number) is int and abs(number) > largest):
            expected = f"a number from {-largest:.6g} to {largest:.6g}"
            raise _cast_error(place(index), expected, dtype, number, "scale or correct it")
    tensor = torch.tensor(list(map(float, numbers)), dtype=torch.float64).to(dtype)
    for index, (number, cast) in enumerate(zip(numbers, tensor.double().tolist())):
        if number == cast or math.isnan(number):
            continue
        if isinstance(number, int):
            fix = f"it would become {cast:.0f}, so write {number}.0 if it may be rounded"
        elif cast == 0 or not math.isfinite(number + cast):
            fix = f"it would become {cast:g}, so scale or correct it"
        else:
            continue
        raise _cast_error(place(index), "a number that keeps its value", dtype, number, fix)
    return tensor


def _cast_error(
    place: str, expected: str, dtype: torch.dtype, got: Number, fix: str
) -> InvalidInput:
    return InvalidInput(
        f"{place}: expected {expected} as {dtype_name(dtype)}, got {shown(got)}; {fix}"
    )
