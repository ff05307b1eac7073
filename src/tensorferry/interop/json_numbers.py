"""JSON's numbers as a tensor. A float may be rounded, and nothing else may change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorferry.errors import DecodeError
from tensorferry.interop.bounds import shown
from tensorferry.wire.dtypes import dtype_name

EXACT_BELOW = 2**53  # from here up, a float64 may stand for several integers


def flat_tensor(items: list[Any], dtype: torch.dtype, label: str) -> torch.Tensor:
    """`label` names the dtype in errors. Raises `DecodeError` if an item does not fit it."""
    kinds = set(map(type, items))
    if dtype is torch.bool:
        if not kinds <= {bool}:
            raise first_mismatch(
                items, f"true or false for {label}", lambda item: type(item) is bool
            )
        return torch.from_numpy(np.array(items, np.bool_))
    if not kinds <= {int, float}:
        raise first_mismatch(items, f"numbers for {label}", lambda item: type(item) in (int, float))
    return (_floats if dtype.is_floating_point else _integers)(items, dtype, label)


def is_whole(number: float) -> bool:
    """2.0 is whole, but a large float may have been rounded already."""
    return number.is_integer() and abs(number) < EXACT_BELOW


def first_mismatch(items: list[Any], wanted: str, fits: Callable[[Any], bool]) -> DecodeError:
    return _mismatch_at(items, wanted, next(i for i, item in enumerate(items) if not fits(item)))


def _floats(items: list[Any], dtype: torch.dtype, label: str) -> torch.Tensor:
    """Rounds each number to the nearest float, but refuses one outside the dtype's range."""
    limits = torch.finfo(dtype)
    wanted = f"numbers within ±{limits.max:g} for {label}"
    try:
        exact = np.array(items, np.float64)
    except OverflowError:
        raise first_mismatch(
            items, wanted, lambda n: type(n) is float or abs(n) < 2**1023
        ) from None
    tensor = torch.from_numpy(exact).to(dtype)
    # Overflow gives infinity, NaN or the dtype's largest value.
    beyond = np.flatnonzero(np.abs(exact) > limits.max)
    if len(beyond):
        is_close = np.isclose(tensor.double().numpy()[beyond], exact[beyond], limits.eps / 2)
        if not is_close.all():
            raise _mismatch_at(items, wanted, int(beyond[is_close.argmin()]))
    return tensor


def _integers(items: list[Any], dtype: torch.dtype, label: str) -> torch.Tensor:
    limits = torch.iinfo(dtype)
    low, high = limits.min, limits.max
    wanted = f"whole numbers from {low} to {high} for {label}"
    if float in set(map(type, items)):
        for index, n in enumerate(items):
            if type(n) is float and not is_whole(n):
                raise _mismatch_at(items, wanted, index)
    if items and not low <= min(items) <= max(items) <= high:
        raise first_mismatch(items, wanted, lambda n: low <= n <= high)
    return torch.from_numpy(np.array(items, dtype_name(dtype)))


def _mismatch_at(items: list[Any], wanted: str, index: int) -> DecodeError:
    item = items[index]
    got = "null" if item is None else shown(item)
    return DecodeError(f"expected {wanted}, got {got} at index {index:,}")
