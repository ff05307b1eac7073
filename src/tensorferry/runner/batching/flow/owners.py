"""Which request each element of a tensor was computed from.

Owners are int16 tensors. They have size 1 along each axis on which they do not vary, so they
broadcast to the tensor that they describe.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

NOBODY = 0  # a weight or a constant. Requests count from 1
SEVERAL = 2**15 - 1
COMBINES_ROWS = "can combine the rows of different requests"  # follows an operator's name


def uniform(owner: int, rank: int = 0) -> torch.Tensor:
    return torch.full([1] * rank, owner, dtype=torch.int16, device="cpu")


def merged(all_owners: Iterable[torch.Tensor]) -> torch.Tensor:
    """The owners of an elementwise combination of tensors with these owners."""

    def merge(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        low = torch.minimum(a, b)
        high = torch.maximum(a, b)
        return high.masked_fill((low != NOBODY) & (low != high), SEVERAL)

    return functools.reduce(merge, all_owners, uniform(NOBODY))


def reduced(owners: torch.Tensor, axes: Iterable[int]) -> torch.Tensor:
    """The owners after a reduction along these axes, which are kept with size 1."""
    varying = [axis for axis in axes if owners.ndim and owners.shape[axis] > 1]
    if not varying:
        return owners
    high = owners.amax(varying, keepdim=True)
    low = owners.masked_fill(owners == NOBODY, SEVERAL).amin(varying, keepdim=True)
    return high.masked_fill(low < high, SEVERAL)


def along(owners: torch.Tensor, axis: int) -> torch.Tensor:
    """The owner of each slice along this axis, as a vector."""
    return reduced(owners, (other for other in range(owners.ndim) if other != axis)).flatten()


def placed(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """The inverse of `along`."""
    return vector.reshape([-1 if other == axis else 1 for other in range(rank)])


def overall(all_owners: Iterable[torch.Tensor]) -> int:
    """The one owner of all these elements: a request, NOBODY or SEVERAL."""
    return int(merged(reduced(each, range(each.ndim)).reshape(()) for each in all_owners))


def compact(owners: torch.Tensor) -> torch.Tensor:
    """Shrink to size 1 each axis along which the owners do not vary."""
    if not owners.numel():
        return uniform(NOBODY, owners.ndim)
    # Try all axes but the first together, as the first is usually the batch axis.
    for axes in [list(range(1, owners.ndim)), *([axis] for axis in range(owners.ndim))]:
        if any(owners.shape[axis] > 1 for axis in axes):
            high = owners.amax(axes, keepdim=True)
            if torch.equal(high, owners.amin(axes, keepdim=True)):
                owners = high
    return owners


@dataclass
class Shadow:
    """The labels of one storage. All of its views share them, so view operators need no rules."""

    fingerprint: int  # a hash of the operators that computed it, for comparing passes
    sources: frozenset[Any] = frozenset()  # the paths of the inputs that it depends on
    mixed_at: int | None = None  # the first step that gave an element several owners
    written_at: int = 0
    # 1 if its values are at least what they would be for any one request, as those of `any()` are.
    # -1 if they are at most that, as those of `all()` are. 0 if neither is known.
    trend: int = 0
    _cells: torch.Tensor | None = None  # an owner for every `_width` bytes
    _width: int = 1

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._cells is None or not tensor.numel():
            return uniform(NOBODY, tensor.ndim)
        return compact(reduced(self._view(tensor), [-1])[..., 0]).clone()

    def write(self, tensor: torch.Tensor, owners: torch.Tensor) -> None:
        if tensor.numel():
            self._view(tensor).copy_(owners[..., None])

    def _view(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's cells, with an extra last axis, as a wide dtype covers several cells."""
        width = tensor.element_size()
        if self._cells is None:
            self._cells = uniform(NOBODY, 1)
            self._width = width
        elif width < self._width:
            self._cells = self._cells.repeat_interleave(self._width // width)
            self._width = width
        missing = tensor.untyped_storage().nbytes() // self._width - len(self._cells)
        if missing > 0:
            self._cells = torch.nn.functional.pad(self._cells, (0, missing))
        count = width // self._width
        strides = [stride * count for stride in tensor.stride()]
        start = tensor.storage_offset() * count
        return self._cells.as_strided([*tensor.shape, count], [*strides, 1], start)
