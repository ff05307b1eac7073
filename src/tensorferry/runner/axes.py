"""The axes of the tensors in a value: which may hold the rows, and how to resize them."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from tensorferry.wire.trees import Path, leaves, replaced

Axes = dict[Path, int]  # one axis for each tensor
TensorAxis = tuple[Path, int]

_MAX_CANDIDATES = 16


def shaped_tensors(value: Any) -> dict[Path, torch.Tensor]:
    return {p: leaf for p, leaf in leaves(value).items() if torch.is_tensor(leaf) and leaf.ndim}


def resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Cut or repeated along one axis."""
    repeats = -(-size // tensor.shape[axis])
    return torch.cat([tensor] * repeats, axis).narrow(axis, 0, size).contiguous()


def with_size(value: Any, places: list[TensorAxis], size: int) -> Any:
    tensors = shaped_tensors(value)
    for path, axis in places:
        tensors[path] = resized(tensors[path], axis, size)
    return replaced(value, tensors)


def batch_axis_candidates(value: Any) -> Iterator[Axes]:
    """Where each tensor's rows may lie, given that the first tensor's lie on its first axis.

    A matching length only makes an axis worth trying; the model has to bear it out.
    """
    tensors = shaped_tensors(value)
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        return
    first, *others = tensors.values()
    options = [[a for a, size in enumerate(t.shape) if size == len(first)] for t in others]
    for axes in itertools.islice(itertools.product([0], *options), _MAX_CANDIDATES):
        yield dict(zip(tensors, axes))
