"""Exporting with a torch whose programs do not keep their guards.

With `Dim.DYNAMIC`, such a torch drops a guard, and the program answers wrongly where it does not
hold. With named dimensions it raises, and suggests the ranges and multiples that would be safe.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes

from tensorferry.errors import Error
from tensorferry.files.needs import GUARDS_SINCE

_ATTEMPTS = 12
_VIOLATED = re.compile(r"(?m)Not all values of size(\d+) .* generated guard (.*?)\.?$")
_SOURCE = re.compile(r"L\[\S+?\.size\(\)\[\d+\]")
_UNEQUAL = re.compile(r"^Ne\((.*), (\w+)\)$")  # as torch 2.4 writes it
_UPPER_BOUND = re.compile(r"(?:^|and )n [<!]= (\d+)$|^(\d+) != n$")


def export_with_named_dims(
    model: torch.nn.Module,
    inputs: dict[str, Any],
    sizes: Sequence[int],
    shapes_for: Callable[[Sequence[Any]], Any],
) -> Any:
    """`shapes_for` puts a dimension on each group of free axes, which has one of `sizes`."""
    from torch._dynamo.exc import UserError, UserErrorType

    dims = [torch.export.Dim(f"size{number}") for number in range(len(sizes))]
    for _ in range(_ATTEMPTS):
        try:
            shapes = shapes_for(dims)
            with _without_fused_attention():
                return torch.export.export(model, (), inputs, dynamic_shapes=shapes, strict=False)
        except UserError as error:
            if error.error_type is not UserErrorType.CONSTRAINT_VIOLATION:
                raise
            violation = str(error).partition("\n\nThe error above")[0]  # which torch 2.8 trips on
        narrower = _suggested(dims, violation) or _narrowed(dims, sizes, violation)
        if narrower is None:
            break
        dims = narrower
    reason = next((line for line in violation.splitlines() if line.startswith("  - ")), violation)
    raise Error(
        f"The module sets a condition on its sizes that torch {torch.__version__} cannot keep in "
        f"an export, while torch {GUARDS_SINCE} and later can keep most: {reason.strip(' -')}"
    )


@contextmanager
def _without_fused_attention() -> Iterator[None]:
    """Torch 2.4 cannot trace the fast path of its own transformer layers."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _suggested(dims: list[Any], violation: str) -> list[Any] | None:
    """None if torch has nothing new to suggest, or would fix the size of a free axis."""
    with suppress(Exception):  # it cannot read all of its own suggestions
        refined = list(refine_dynamic_shapes_from_suggested_fixes(violation, dims))
        is_free = not any(isinstance(dim, int) for dim in refined)
        if is_free and list(map(_terms, refined)) != list(map(_terms, dims)):
            return refined
    return None


def _narrowed(dims: list[Any], sizes: Sequence[int], violation: str) -> list[Any] | None:
    """For two common guards that get no suggestion. The next export checks the new ranges."""
    narrowed = list(dims)
    for number, guard in ((int(n), text) for n, text in _VIOLATED.findall(violation)):
        dim, size, name = dims[number], sizes[number], f"size{number}"
        guard = _UNEQUAL.sub(r"\1 != \2", _SOURCE.sub("n", guard))
        low, high = dim.min, dim.max
        if guard.endswith(" != 1"):  # as after a convolution on a tiny image
            low = min(max(low * 2 - 2, 3), size)
        elif bound := _UPPER_BOUND.search(guard):  # as from a table of positions
            high = int(bound[bound.lastindex or 0]) - ("!=" in bound[0])
        if dim.__name__ == name and low <= size <= high and (low, high) != (dim.min, dim.max):
            narrowed[number] = torch.export.Dim(name, min=low, max=high)
    return None if narrowed == dims else narrowed


def _terms(dim: Any) -> tuple[Any, ...]:
    return dim.__name__, dim.min, dim.max
