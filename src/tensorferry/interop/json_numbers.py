"""Reads JSON's numbers, and nested lists of them, for a dtype."""

from __future__ import annotations

import math
import re
from typing import Any

import torch

from tensorferry.errors import InvalidInput
from tensorferry.interop.arrays import flatten
from tensorferry.interop.bounds import Locator, shown
from tensorferry.interop.casts import cast_numbers, cast_scalar, inferred_dtype, locator

NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
DEFAULT_FLOAT = torch.float32  # for decimals that are given no dtype, as in torch.tensor

_NUMBERS = {bool, int, float}
_DIGITS = re.compile(r"-?[0-9]{1,300}(\.0)?")


def json_tensor(value: Any, dtype: torch.dtype | None, path: str | None) -> torch.Tensor:
    """`path` names the value in errors."""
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
