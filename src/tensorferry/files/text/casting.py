"""Numbers from text as a tensor. A decimal may be rounded, and nothing else may change."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tensorferry.errors import InvalidInput
from tensorferry.files.text.cells import Locator, Number
from tensorferry.interop.arrays import Shape, tensor_of_numbers
from tensorferry.interop.bounds import shown
from tensorferry.wire.dtypes import dtype_name

_EXACT_IN_FLOAT64 = 2**53


def natural_tensor(
    numbers: list[Number], place: Locator, decimals: torch.dtype | None
) -> torch.Tensor | None:
    """Text has no dtype, so it is bool, int64 or `decimals`. None if no one dtype holds it.

    Without `decimals`, that is float32 if it holds every value, or else float64.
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
            raise _refusal(place(index), expected, dtype, number, "correct it")
        if isinstance(number, float) and abs(number) >= _EXACT_IN_FLOAT64:
            fix = "write out its digits, with no point"
            raise _refusal(place(index), "an exact number", dtype, number, fix)
    return torch.tensor([int(number) for number in numbers], dtype=dtype)


def index_in(path: str | None, shape: Shape) -> Locator:
    """Names an item of nested lists as code would: `ids[0][3]`."""

    def place(index: int) -> str:
        steps = (index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
        name = "" if path is None else shown(path)
        return f"at {name + ''.join(f'[{step}]' for step in steps) or 'the top'}"

    return place


def _floats(numbers: Sequence[Number], dtype: torch.dtype, place: Locator) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    # Half a step past the largest still rounds to it, as the 3.4028235e38 that NumPy prints does.
    limit = largest + 2.0 ** (math.frexp(largest)[1] - 2) * _step(dtype)
    for index, number in enumerate(numbers):
        if limit <= abs(number) != math.inf or (type(number) is int and abs(number) > largest):
            expected = f"a number from {-largest:.6g} to {largest:.6g}"
            raise _refusal(place(index), expected, dtype, number, "scale or correct it")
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
        raise _refusal(place(index), "a number that is not lost", dtype, number, fix)
    return tensor


def _step(dtype: torch.dtype) -> float:
    # torch reports too fine a step for this one.
    return 0.25 if dtype is torch.float8_e5m2fnuz else torch.finfo(dtype).eps


def _refusal(place: str, expected: str, dtype: torch.dtype, got: Number, fix: str) -> InvalidInput:
    return InvalidInput(
        f"{place}: expected {expected} as {dtype_name(dtype)}, got {shown(got)}; {fix}"
    )
