"""Exporting with an older torch, whose programs do not keep their guards on input sizes.

With `Dim.DYNAMIC`, such a torch drops the guards, and the program gives wrong outputs for sizes
that break one. With named dimensions, export raises instead, and suggests ranges and multiples that
are safe. These are applied, and the export is tried again.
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
from tensorferry.torch_internals import is_constraint_violation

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
    """Export the model, narrowing the range of each free axis until torch accepts it.

    `sizes` has the example's size for each group of free axes. `shapes_for` turns a `Dim` for each
    group into export's `dynamic_shapes`.
    """
    dims = [torch.export.Dim(f"size{number}") for number in range(len(sizes))]
    for _ in range(_ATTEMPTS):
        try:
            shapes = shapes_for(dims)
            with _without_fused_attention():
                return torch.export.export(model, (), inputs, dynamic_shapes=shapes, strict=False)
        except Exception as error:
            if not is_constraint_violation(error):
                raise
            # Torch 2.8 cannot parse its own suggestions with this last paragraph after them.
            violation = str(error).partition("\n\nThe error above")[0]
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
    """The dims with torch's suggested fixes. None if they change nothing, or fix an axis's size."""
    with suppress(Exception):  # torch cannot parse some of its own suggestions
        refined = list(refine_dynamic_shapes_from_suggested_fixes(violation, dims))
        is_free = not any(isinstance(dim, int) for dim in refined)
        if is_free and list(map(_name_and_range, refined)) != list(map(_name_and_range, dims)):
            return refined
    return None


def _narrowed(dims: list[Any], sizes: Sequence[int], violation: str) -> list[Any] | None:
    """Narrow the dims for two common guards for which torch suggests no fix.

    The new ranges are guesses, which the next export checks.
    """
    narrowed = list(dims)
    for number, guard in ((int(n), text) for n, text in _VIOLATED.findall(violation)):
        dim = dims[number]
        size = sizes[number]
        name = f"size{number}"
        guard = _UNEQUAL.sub(r"\1 != \2", _SOURCE.sub("n", guard))
        low = dim.min
        high = dim.max
        if guard.endswith(" != 1"):  # typical of a convolution on a tiny image
            low = min(max(low * 2 - 2, 3), size)
        elif bound := _UPPER_BOUND.search(guard):  # typical of a position embedding
            high = int(bound[bound.lastindex or 0]) - ("!=" in bound[0])
        if dim.__name__ == name and low <= size <= high and (low, high) != (dim.min, dim.max):
            narrowed[number] = torch.export.Dim(name, min=low, max=high)
    return None if narrowed == dims else narrowed


def _name_and_range(dim: Any) -> tuple[Any, ...]:
    return dim.__name__, dim.min, dim.max
