"""A model's input as a flat dict of leaves, so that tensors can be swapped in it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

Path = tuple[Any, ...]
Axes = dict[Path, int]

_MAX_CANDIDATES = 16


def leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    if not (isinstance(value, Mapping | list | tuple) and value):
        return {path: value}
    found: dict[Path, Any] = {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        found |= leaves(item, (*path, key))
    return found


def shaped_tensors(value: Any) -> dict[Path, torch.Tensor]:
    return {p: leaf for p, leaf in leaves(value).items() if torch.is_tensor(leaf) and leaf.ndim}


def replaced(value: Any, new: Mapping[Path, Any], path: Path = (), *, plain: bool = False) -> Any:
    """A copy of the structure, with other leaves at some paths. `plain` unnames named tuples."""
    if path in new:
        return new[path]
    if isinstance(value, Mapping):
        return {key: replaced(item, new, (*path, key), plain=plain) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = [replaced(item, new, (*path, i), plain=plain) for i, item in enumerate(value)]
    if isinstance(value, list):
        return items
    return tuple(items) if plain else getattr(value, "_make", tuple)(items)


def resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Cut or repeated along one axis."""
    repeats = -(-size // tensor.shape[axis])
    return torch.cat([tensor] * repeats, axis).narrow(axis, 0, size).contiguous()


def with_size(value: Any, places: list[tuple[Path, int]], size: int) -> Any:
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
        yield dict(zip(tensors, axes, strict=True))
