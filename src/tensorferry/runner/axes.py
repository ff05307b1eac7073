"""Finds the batch axes and the free axes of a value's tensors, and resizes them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from tensorferry.wire.signature import Size, Spec, spec_of
from tensorferry.wire.trees import Path, children, leaves, replaced

Axes = dict[Path, int]  # one axis for each tensor
TensorAxis = tuple[Path, int]

_MAX_CANDIDATES = 16


def shaped_tensors(value: Any) -> dict[Path, torch.Tensor]:
    """The value's tensors that have at least one axis."""
    return {p: leaf for p, leaf in leaves(value).items() if torch.is_tensor(leaf) and leaf.ndim}


def size_at(value: Any, places: list[TensorAxis]) -> int:
    """The size that these axes share."""
    path, axis = places[0]
    return shaped_tensors(value)[path].shape[axis]


def with_size(value: Any, places: list[TensorAxis], size: int) -> Any:
    """The value, with its tensors cut or repeated along these axes."""
    tensors = shaped_tensors(value)
    for path, axis in places:
        repeated = torch.cat([tensors[path]] * math.ceil(size / tensors[path].shape[axis]), axis)
        tensors[path] = repeated.narrow(axis, 0, size).contiguous()
    return replaced(value, tensors)


def batch_axis_candidates(value: Any) -> Iterator[Axes]:
    """Yield a possible batch axis for each tensor. The first tensor's is taken to be axis 0.

    An axis is a candidate if its size matches. Only running the model can confirm it.
    """
    tensors = shaped_tensors(value)
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        return
    first, *others = tensors.values()
    options = [[a for a, size in enumerate(t.shape) if size == len(first)] for t in others]
    for axes in itertools.islice(itertools.product([0], *options), _MAX_CANDIDATES):
        yield dict(zip(tensors, axes))


def free_axes(
    specs: Mapping[str, Spec], container: Any, path: Path = ()
) -> dict[object, list[TensorAxis]]:
    """A value's free axes, grouped by name. Each unnamed axis is a group of its own."""
    groups: dict[object, list[TensorAxis]] = {}
    for key, item in children(container):
        spec = specs.get(str(key), Spec())
        here = (*path, key)
        if item is None:
            continue
        for label, places in free_axes(spec.parts, item, here).items() if spec.parts else ():
            groups.setdefault(label, []).extend(places)
        for axis, size in enumerate(spec.shape or ()):
            if not isinstance(size, int):
                groups.setdefault(size or (here, axis), []).append((here, axis))
    return groups


def spec_with_free_axes(value: Any, path: Path, free: Mapping[TensorAxis, Size]) -> Spec:
    """The value's spec, with a name or None in place of the size of each axis in `free`."""
    spec = spec_of(value)
    if spec.parts is not None:
        parts = {
            str(key): spec_with_free_axes(item, (*path, key), free) for key, item in children(value)
        }
        return replace(spec, parts=parts)
    if spec.shape is None:
        return spec
    return replace(spec, shape=tuple(free.get((path, a), n) for a, n in enumerate(spec.shape)))
