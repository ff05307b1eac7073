"""How requests of one form are joined, and their output divided."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorferry.runner.axes import Axes, shaped_tensors
from tensorferry.runner.batching.layout import Extent, Layout, share
from tensorferry.wire import trees


class Padding(NamedTuple):
    axis: int
    fills: Mapping[trees.Path, float]


def form_of(value: Any) -> Hashable:
    """All about an input but its tensors' sizes and contents.

    A plan holds for one form only: with another option, the model may well mix rows. The order
    of a nested dict counts, as the model can read it. That of keyword arguments does not.
    """
    if isinstance(value, dict):
        return frozenset((name, _form(item)) for name, item in value.items())
    return _form(value)


def _form(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim or repr(value.item())
    if isinstance(value, Mapping):
        return type(value), *((key, _form(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return type(value), *map(_form, value)
    if isinstance(value, (str, bytes)):
        return type(value), value
    if isinstance(value, (int, float, type(None))):
        return repr(value)
    return object()  # equal to nothing


class Plan(NamedTuple):
    axes: Axes
    padding: Padding | None = None
    layout: Layout = None

    def fit(self, value: Any) -> Hashable | None:
        """Equal for the inputs that can be joined. None for one that has to run alone."""
        tensors = shaped_tensors(value)
        rows, lengths, rest = set(), set(), []
        for path, axis in self.axes.items():
            sizes = list(tensors[path].shape)
            rows.add(sizes[axis])
            sizes[axis] = -1
            if self.padding and path in self.padding.fills:
                lengths.add(sizes[self.padding.axis])
                sizes[self.padding.axis] = -1
            rest.append(tuple(sizes))
        if len(rows) > 1 or len(lengths) > 1 or 0 in rows | lengths:
            return None
        return tuple(rest)

    def extent(self, value: Any) -> Extent:
        tensors = shaped_tensors(value)
        path, axis = next(iter(self.axes.items()))
        rows = tensors[path].shape[axis]
        if self.padding is None:
            return Extent(rows)
        return Extent(rows, tensors[next(iter(self.padding.fills))].shape[self.padding.axis])

    def join(self, values: Sequence[Any]) -> Any:
        each = [shaped_tensors(value) for value in values]
        joined = {}
        for path, axis in self.axes.items():
            tensors = [tensors[path] for tensors in each]
            if self.padding and path in self.padding.fills:
                tensors = _padded(tensors, self.padding.axis, self.padding.fills[path])
            joined[path] = torch.cat(tensors, axis)
        return trees.replaced(values[0], joined)

    def divide(self, output: Any, values: Sequence[Any]) -> list[Any]:
        extents = [self.extent(value) for value in values]
        length = max(e.length or 0 for e in extents) or None
        whole = Extent(sum(e.rows for e in extents), length)
        shares, start = [], 0
        for extent in extents:
            shares.append(share(self.layout, output, start, extent, whole))
            start += extent.rows
        return shares


def _padded(tensors: list[torch.Tensor], axis: int, fill: float) -> list[torch.Tensor]:
    longest = max(tensor.shape[axis] for tensor in tensors)
    after_axis = [0, 0] * (tensors[0].ndim - 1 - axis)
    return [
        torch.nn.functional.pad(t, [*after_axis, 0, longest - t.shape[axis]], value=fill)
        for t in tensors
    ]
