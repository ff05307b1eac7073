"""The one rule for giving numbers a dtype, wherever they were read.

A decimal is rounded to the nearest value of a float dtype. Any other change raises `InvalidInput`:
an integer that the dtype cannot hold exactly, a fraction for an integer dtype, or an overflow.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tensorferry.errors import InvalidInput
from tensorferry.interop.arrays import Shape, flatten
from tensorferry.interop.bounds import Locator, Number, shown
from tensorferry.interop.leaves import named_leaves
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.tensors import map_tensors

EXACT_BELOW = 2**53  # from here up, a float64 may stand for several integers
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
DEFAULT_FLOAT = torch.float32  # for decimals that are given no dtype, as in torch.tensor

_NUMBERS = {bool, int, float}
_DIGITS = re.compile(r"-?[0-9]{1,300}(\.0)?")
_CHUNK = 2**20  # elements of a tensor cast at a time, as each takes several float64 meanwhile
_FLOAT64_MAX = int(torch.finfo(torch.float64).max)


def cast_numbers(numbers: Sequence[Number], dtype: torch.dtype, place: Locator) -> torch.Tensor:
    """Numbers from text, as a tensor with one axis."""
    try:
        wide = np.array(numbers, np.float64)
    except OverflowError:
        index = next(i for i, n in enumerate(numbers) if math.inf > abs(n) > _FLOAT64_MAX)
        raise _out_of_range(place(index), dtype, numbers[index]) from None
    if not has_fractions(dtype):
        _check_integers(wide, numbers.__getitem__, dtype, place)
        return torch.from_numpy(np.array(numbers, dtype_name(dtype)))
    rounded = _rounded(wide, numbers.__getitem__, dtype, place)
    if int in set(map(type, numbers)):
        advice = "write {}.0 to allow rounding"
        _check_unrounded(wide, rounded, numbers.__getitem__, dtype, place, advice)
    return torch.from_numpy(rounded).to(dtype)


def cast_scalar(number: Number, kind: object, place: Locator) -> Number:
    """For an input of type `kind`. JavaScript writes 1.0 as 1, so the text does not show that."""
    if kind is float and type(number) is int:
        return cast_numbers([number], torch.float64, place).item()
    if kind is int and type(number) is float and number.is_integer() and abs(number) < EXACT_BELOW:
        return int(number)
    return number


def cast_tensors(value: Any, dtype: torch.dtype) -> Any:
    """Cast the tensors of the dtype's own kind, such as floats. A lone tensor is always cast."""
    is_lone = sum(isinstance(leaf, torch.Tensor) for _, leaf in named_leaves(value)) == 1

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is dtype or not (is_lone or _family(tensor.dtype) == _family(dtype)):
            return tensor
        return _cast_tensor(tensor, dtype)

    return map_tensors(value, cast)


def json_tensor(value: Any, dtype: torch.dtype | None, path: str | None) -> torch.Tensor:
    """A number of parsed JSON, or nested lists of them. `path` names the value in errors."""
    shape, items = flatten(value)
    place = locator(path, shape)
    if not set(map(type, items)) <= _NUMBERS:
        items = list(map(_unquoted, items))
        _check_numbers(items, place)
    dtype = dtype or (inferred_dtype(items, DEFAULT_FLOAT) if items else DEFAULT_FLOAT)
    return cast_numbers(items, dtype, place).view(shape)


def json_scalar(value: Any, kind: object, path: str | None) -> Any:
    """The value for an input of type `kind`. A wrong type is left for the signature's check."""
    if kind not in (int, float):
        return value
    return cast_scalar(_unquoted(value), kind, locator(path, ()))


def shown_json(item: Any) -> str:
    return "null" if item is None else shown(item)


def inferred_dtype(numbers: Sequence[Number], decimals: torch.dtype) -> torch.dtype:
    """The dtype for numbers that are given none. `decimals` is for any that are not all whole."""
    kinds = set(map(type, numbers))
    if kinds == {bool}:
        return torch.bool
    if float in kinds:
        return decimals
    return torch.uint64 if max(numbers) >= 2**63 and min(numbers) >= 0 else torch.int64


def has_fractions(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def locator(path: str | None, shape: Shape) -> Locator:
    """Names an item of nested lists as code would: `"ids"[0][3]`."""

    def place(index: int) -> str:
        steps = (index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
        name = "" if path is None else shown(path)
        return f"at {name + ''.join(f'[{step}]' for step in steps) or 'the top'}"

    return place


def _unquoted(item: Any) -> Any:
    """Numbers that JSON cannot hold, or that JavaScript cannot write, come as strings."""
    if not isinstance(item, str):
        return item
    if digits := _DIGITS.fullmatch(item):
        return float(item) if digits[1] else int(item)
    return NOT_FINITE.get(item, item)


def _check_numbers(items: list[Any], place: Locator) -> None:
    first = items[0]
    for index, item in enumerate(items):
        if isinstance(first, list) and not (isinstance(item, list) and len(item) == len(first)):
            raise InvalidInput(
                f"{place(index)}: expected a list of {len(first):,}, as the first is, got "
                f"{shown_json(item)}; pad ragged rows to one length"
            )
        if not isinstance(first, list) and type(item) not in _NUMBERS:
            advice = "; write one, with no quotation marks" if isinstance(item, str) else ""
            raise InvalidInput(f"{place(index)}: expected a number, got {shown_json(item)}{advice}")
    if isinstance(first, list):
        raise InvalidInput(f"{place(0)}: expected a number, got lists nested past a tensor's axes")


def _cast_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_complex():
        if not dtype.is_complex:
            raise InvalidInput(
                f"expected real numbers as {dtype_name(dtype)}, got {dtype_name(tensor.dtype)} "
                f"{list(tensor.shape)}; choose a complex dtype"
            )
        return torch.view_as_complex(_cast_tensor(torch.view_as_real(tensor), dtype.to_real()))
    result = torch.empty(tensor.shape, dtype=dtype)
    flat = tensor.reshape(-1)
    place = locator(None, tuple(tensor.shape))
    for start in range(0, len(flat), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        result.view(-1)[chunk] = _cast_chunk(flat[chunk], dtype, start, place)
    return result


def _cast_chunk(
    chunk: torch.Tensor, dtype: torch.dtype, start: int, in_tensor: Locator
) -> torch.Tensor:
    def place(index: int) -> str:
        return in_tensor(start + index)

    wide = chunk.double().numpy()
    exact = wide if chunk.is_floating_point() else chunk.numpy()
    if not has_fractions(dtype):
        _check_integers(wide, exact.item, dtype, place)
        return torch.from_numpy(exact.astype(dtype_name(dtype)))
    rounded = _rounded(wide, exact.item, dtype, place)
    if not chunk.is_floating_point():
        advice = "to allow rounding, write {}.0 in a text file, or save the tensor as floats"
        _check_unrounded(wide, rounded, exact.item, dtype, place, advice)
    return torch.from_numpy(rounded).to(dtype)


# Below, `wide` has the numbers as float64, which is fast but rounds the largest integers.
# `exact(index)` gives one number as it was.


def _rounded(
    wide: np.ndarray, exact: Callable[[int], Number], dtype: torch.dtype, place: Locator
) -> np.ndarray:
    """The nearest values of the dtype, as float64.

    torch's own cast is not always the nearest, as it rounds to float32 first. It also turns an
    overflow into infinity, NaN or the largest value, depending on the dtype.
    """
    limits = torch.finfo(dtype)
    # torch.finfo reports too small an eps for float8_e5m2fnuz.
    eps = 0.25 if dtype is torch.float8_e5m2fnuz else limits.eps
    with np.errstate(over="ignore", invalid="ignore"):
        exponent = np.frexp(np.maximum(np.abs(wide), limits.tiny))[1]
        step = np.ldexp(eps, exponent - 1)
        rounded: np.ndarray = np.rint(wide / step) * step
    overflows = np.abs(rounded) > limits.max
    if limits.min > 0:  # float8_e8m0fnu has no sign and no zero
        overflows |= rounded < limits.min
    if overflows.any():
        if torch.tensor(math.inf).to(dtype.to_real()).double().isinf():  # some float8 have none
            overflows &= np.isfinite(wide)
        for index in np.flatnonzero(overflows)[:1].tolist():
            raise _out_of_range(place(index), dtype, exact(index))
    return rounded


def _check_unrounded(
    wide: np.ndarray,
    rounded: np.ndarray,
    exact: Callable[[int], Number],
    dtype: torch.dtype,
    place: Locator,
    advice: str,
) -> None:
    """Refuse an integer that has been rounded. `advice` has a {} for that integer."""
    may_differ = (rounded != wide) | (np.abs(wide) >= EXACT_BELOW)
    with np.errstate(invalid="ignore"):
        is_whole = wide == np.floor(wide)
    for index in np.flatnonzero(may_differ & is_whole).tolist():
        number = exact(index)
        if type(number) is int and number != rounded.item(index):
            raise InvalidInput(
                f"{place(index)}: the integer {shown(number)} would become "
                f"{shown(int(rounded[index]))} as {dtype_name(dtype)}; {advice.format(number)}"
            )


def _check_integers(
    wide: np.ndarray, exact: Callable[[int], Number], dtype: torch.dtype, place: Locator
) -> None:
    low, high = _range_of(dtype)
    with np.errstate(invalid="ignore"):
        fits = (wide == np.floor(wide)) & (wide >= low) & (wide <= min(high, EXACT_BELOW - 1))
    for index in np.flatnonzero(~fits | (wide <= -EXACT_BELOW)).tolist():
        number = exact(index)
        if not low <= number <= high or number != int(number):
            raise _out_of_range(place(index), dtype, number)
        if type(number) is float:
            raise InvalidInput(
                f"{place(index)}: expected an exact number as {dtype_name(dtype)}, got "
                f"{shown(number)}, which may have been rounded; write out its digits, with no point"
            )


def _range_of(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _out_of_range(place: str, dtype: torch.dtype, got: Number) -> InvalidInput:
    if has_fractions(dtype):
        limits = torch.finfo(dtype)
        expected = f"a number from {limits.min:.6g} to {limits.max:.6g}"
    else:
        low, high = _range_of(dtype)
        expected = f"a whole number from {low:,} to {high:,}"
    return InvalidInput(f"{place}: expected {expected} as {dtype_name(dtype)}, got {shown(got)}")


def _family(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype.is_floating_point, dtype.is_complex, dtype is torch.bool
