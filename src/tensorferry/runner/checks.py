"""Checks a request against a signature, and describes each mismatch for the caller."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorferry.errors import InvalidInput, listed, quoted, suggestion
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.lookalikes import media_hint
from tensorferry.wire.signature import (
    BATCH,
    Bounds,
    Signature,
    Size,
    Spec,
    items_of,
    range_of,
    spec_of,
)
from tensorferry.wire.trees import child_path, leaves

_INTERCHANGEABLE = ({bool, int, float}, {list, tuple})  # most Python code accepts either


class InputWarnings(NamedTuple):
    """How a request differs from the guessed parts of a signature.

    The request may still run. If the model then fails, these are reported as the likely cause.
    """

    sizes: str
    values: str


def check(signature: Signature, inputs: Mapping[str, Any]) -> InputWarnings | None:
    """Raise one `InvalidInput` that lists every error, or else return any warnings."""
    findings = _Findings(signature)
    findings.compare_items(signature.inputs, inputs, None)
    if findings.errors:
        raise InvalidInput("\n".join(findings.errors + findings.shape_warnings))
    if findings.shape_warnings or findings.range_warnings:
        return InputWarnings("\n".join(findings.shape_warnings), "\n".join(findings.range_warnings))
    return None


class _Findings:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._axes: dict[str, tuple[int, str]] = {}  # each name's size, and the input that set it
        self.errors: list[str] = []
        self.shape_warnings: list[str] = []
        self.range_warnings: list[str] = []  # values outside a guessed range

    def compare_items(
        self, specs: Mapping[str, Spec], items: Mapping[str, Any], path: str | None
    ) -> None:
        if items.keys() != specs.keys():
            self._compare_names(specs, items, path)
        for name, spec in specs.items():
            if name in items and not (spec.optional and items[name] is None):
                self._compare(spec, items[name], child_path(path, name))

    def _compare_names(
        self, specs: Mapping[str, Spec], items: Mapping[str, Any], path: str | None
    ) -> None:
        missing = [name for name, spec in specs.items() if not spec.optional and name not in items]
        surplus = [name for name in items if name not in specs]
        if not missing and (not surplus or (path is None and self._signature.takes_other_inputs)):
            return
        problems = [f"missing {listed(missing)}"] if missing else []
        if surplus:
            problems.append(f"surplus {listed(surplus)}{suggestion(surplus[0], specs)}")
        whole = "inputs" if path is None else f"input {quoted(path)}"
        self.errors.append(f"{whole}: {'; '.join(problems)}. Expected {listed(specs)}")

    def _compare(self, spec: Spec, value: Any, path: str) -> None:
        if spec.frozen:
            if not _is_constant(value, spec.frozen[0]):
                self.errors.append(_not_the_constant(spec.frozen[0], value, path))
        elif isinstance(spec.dtype, type):
            if not isinstance(value, spec.dtype) and (spec.dtype, type(value)) != (float, int):
                is_similar = any({spec.dtype, type(value)} <= kinds for kinds in _INTERCHANGEABLE)
                self._report(_mismatch(spec, value, path, []), certain=not is_similar)
            elif spec.parts is not None:
                self.compare_items(spec.parts, items_of(value), path)
        elif isinstance(value, torch.Tensor):
            self._compare_tensor(spec, value, path)
        elif spec.dtype is not None or spec.shape is not None:
            is_numbers = isinstance(value, (list, int, float))
            hint = "make it a tensor" if is_numbers else media_hint(value)
            self.errors.append(_mismatch(spec, value, path, [hint]))
        if spec.values and not self.errors and (outlier := _outside(spec.values, value)):
            found = self.range_warnings if spec.values_are_guessed else self.errors
            found.append(f"input {quoted(path)}: expected {range_of(spec)}, got {outlier}")

    def _compare_tensor(self, spec: Spec, tensor: torch.Tensor, path: str) -> None:
        wrong_dtype = spec.dtype is not None and tensor.dtype != spec.dtype
        hints = [dtype_hint(spec.dtype, tensor.dtype)] if wrong_dtype else []
        if spec.shape is None:
            certain = wrong_dtype
        elif _fits(spec.shape, tensor.shape):
            hints += self._axis_conflicts(spec.shape, tensor.shape, path)
            certain = wrong_dtype
        else:
            # Another rank may be valid, as for nn.Linear, so only a common mistake is an error.
            mistakes = _common_mistakes(spec.shape, tuple(tensor.shape))
            hints += mistakes or [_rank_hint(spec.shape, tuple(tensor.shape))]
            certain = wrong_dtype or bool(mistakes)
        if hints:
            self._report(_mismatch(spec, tensor, path, hints), certain=certain)

    def _report(self, finding: str, *, certain: bool) -> None:
        is_warning = self._signature.sizes_are_guessed and not certain
        (self.shape_warnings if is_warning else self.errors).append(finding)

    def _axis_conflicts(self, expected: Sequence[Size], got: Sequence[int], path: str) -> list[str]:
        conflicts = []
        for axis, size in zip(expected, got):
            if isinstance(axis, str):
                earlier, source = self._axes.setdefault(axis, (size, path))
                low, high = self._signature.ranges.get(axis, (0, None))
                if size != earlier:
                    conflicts.append(f"{axis} is {size} here but {earlier} in {quoted(source)}")
                elif size < low:
                    conflicts.append(f"{axis} has to be at least {low}")
                elif high is not None and size > high:
                    conflicts.append(f"{axis} can be at most {high}")
        return conflicts


def _fits(expected: Sequence[Size], got: Sequence[int]) -> bool:
    return len(expected) == len(got) and all(
        size == wanted or type(wanted) is not int for wanted, size in zip(expected, got)
    )


def _outside(bounds: Bounds, value: Any) -> str | None:
    """Describe a part of the value that is outside the bounds, if there is one."""
    low, high = bounds
    if low is None and high is None:
        return None
    if isinstance(value, (int, float)):
        extremes = [value]
    elif not isinstance(value, torch.Tensor) or value.is_complex():
        return "None" if value is None else str(spec_of(value))
    elif value.numel():
        # NumPy lacks bfloat16 and float8, and torch lacks min() for most unsigned dtypes.
        is_narrow = value.is_floating_point() and value.itemsize < 4
        array = (value.float() if is_narrow else value).numpy(force=True)
        extremes = [array.min().item(), array.max().item()]
    else:
        return None
    for number in extremes:  # NaN fails either comparison
        if not ((low is None or number >= low) and (high is None or number <= high)):
            return quoted(number).strip('"')
    return None


def _common_mistakes(expected: Sequence[Size], got: tuple[int, ...]) -> list[str]:
    """Hints about misplaced channels or a missing batch axis, if fixing that gives the shape."""
    orders = [(got, "")]
    if len(got) >= 3:
        *outer, first, second, third = got
        if third <= 4:
            hint = "the channels are last (HWC); put them first with .movedim(-1, -3)"
            orders.append(((*outer, third, first, second), hint))
        if first <= 4:
            hint = "the channels are first (CHW); put them last with .movedim(-3, -1)"
            orders.append(((*outer, second, third, first), hint))
    for shape, hint in orders:
        if _fits(expected, shape):
            return [hint]
        if _fits(expected, (1, *shape)):
            return [hint, "the batch axis is missing; add it with [None]"]
    return []


def _rank_hint(expected: Sequence[Size], got: tuple[int, ...]) -> str:
    if _fits(expected, (*got, 1)):
        return "the last axis is missing; add it with [..., None]"
    if got[:1] == (1,) and _fits(expected, got[1:]):
        return "there is one axis too many; drop the first with [0]"
    return ""


def _is_constant(value: Any, constant: Any) -> bool:
    is_plain = isinstance(value, (int, float, str, type(None)))
    return is_plain and (value == constant or repr(value) == repr(constant))  # the latter for NaN


def _not_the_constant(constant: Any, value: Any, path: str) -> str:
    got = spec_of(value) if isinstance(value, torch.Tensor) else quoted(value)
    return (
        f"input {quoted(path)}: the model was traced or compiled with the value {constant!r}, and "
        f"cannot take {got} in its place. To vary it, pack the model's class and weights"
    )


def dtype_hint(expected: object, got: torch.dtype) -> str:
    convert = f".to({expected})"
    if isinstance(expected, torch.dtype) and expected.is_floating_point:
        if got is torch.float64:
            return (
                f"NumPy makes float64 by default; convert it with {convert}, or for a file, give "
                f"--dtype {dtype_name(expected)} to tensorferry predict or convert"
            )
        if got is torch.uint8:
            return f"these look like raw pixels; convert with {convert}, and scale as in training"
    if expected is torch.uint8 and got.is_floating_point:
        return "the model takes raw pixels from 0 to 255, not scaled ones"
    return f"convert it with {convert}"


def with_media_hint(failure: str, example: Any) -> str:
    """Add a hint to the failure if the example holds an undecoded image or sound file."""
    hint = next(filter(None, map(media_hint, leaves(example).values())), "")
    # Python's errors name the type `bytes`. If the handler decodes the file, the error won't.
    if hint and hint[1:] not in failure and re.search(r"\b(bytes?|sequence)\b", failure):
        return f"{hint}. The model said: {failure}"
    return failure


def _mismatch(spec: Spec, value: Any, path: str, hints: list[str]) -> str:
    got = "None" if value is None else spec_of(value)
    text = f"input {quoted(path)}: expected {spec}{_row_bytes(spec)}, got {got}"
    return ". ".join([text, *(hint[0].upper() + hint[1:] for hint in hints if hint)])


def _row_bytes(spec: Spec) -> str:
    if not isinstance(spec.dtype, torch.dtype) or not spec.shape:
        return ""
    fixed = [size for size in spec.shape if isinstance(size, int)]
    free = [size for size in spec.shape if not isinstance(size, int)]
    size = math.prod(fixed) * spec.dtype.itemsize
    if not free:
        return f" ({size:,} bytes)"
    return f" ({size:,} bytes a row)" if free == [BATCH] else ""
