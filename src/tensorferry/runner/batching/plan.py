"""Joins requests of one form into a batch, and divides the batch's output among them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Union

import torch

from tensorferry.runner.axes import Axes, shaped_tensors, with_size
from tensorferry.runner.outputs import is_cache, parts_of, rebuilt
from tensorferry.wire.tensors import is_array
from tensorferry.wire.trees import Path, child_path, replaced


class Unbatchable(Exception):
    """Says why requests cannot share a pass."""


class Extent(NamedTuple):
    rows: int
    length: int | None = None  # along the padded axis


class TensorLayout(NamedTuple):
    """Where the rows are in an output tensor. Archives store these fields by name."""

    rank: int
    rows: int  # the batch axis
    lengths: tuple[int, ...]  # the padded axes


_ITEM_PER_ROW = "a list with an item for each row"  # archives store this exact text
Layout = Union[TensorLayout, str, dict[Any, "Layout"], None]


class Padding(NamedTuple):
    axis: int
    fills: Mapping[Path, float]

    def with_length(self, value: Any, length: int) -> Any:
        return with_size(value, [(path, self.axis) for path in self.fills], length)


def form_of(value: Any) -> Hashable:
    """An input's form: everything about it except its tensors' sizes and contents.

    A plan is valid for one form only, because with another option the model may mix rows. The order
    of a nested dict's keys is part of the form, as the model can read it. The order of keyword
    arguments is not.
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
    max_rows: int | None = None  # the most that were examined in one pass
    masks: frozenset[Path] = frozenset()  # the model takes a shortcut if one of these is all true

    def join_key(self, value: Any) -> Hashable | None:
        """A key that is equal for inputs that can be joined, or None if this one must run alone."""
        tensors = shaped_tensors(value)
        fills = self.padding.fills if self.padding else {}
        rows = {tensors[path].shape[axis] for path, axis in self.axes.items()}
        lengths = {tensors[path].shape[self.padding.axis] for path in fills if self.padding}
        if len(rows) > 1 or len(lengths) > 1 or 0 in rows | lengths:
            return None
        # A request takes the same branch as it would alone, unless padding changes its mask anyway.
        full = frozenset(path for path in self.masks if path not in fills and tensors[path].all())
        return self.other_sizes(value), full

    def other_sizes(self, value: Any) -> tuple[tuple[int, ...], ...]:
        """The tensors' shapes, with -1 for the rows and for the padded length."""
        tensors = shaped_tensors(value)
        shapes = []
        for path, axis in self.axes.items():
            sizes = list(tensors[path].shape)
            sizes[axis] = -1
            if self.padding and path in self.padding.fills:
                sizes[self.padding.axis] = -1
            shapes.append(tuple(sizes))
        return tuple(shapes)

    def extent(self, value: Any) -> Extent:
        tensors = shaped_tensors(value)
        path, axis = next(iter(self.axes.items()))
        rows = tensors[path].shape[axis]
        if self.padding is None:
            return Extent(rows)
        return Extent(rows, tensors[next(iter(self.padding.fills))].shape[self.padding.axis])

    def with_rows(self, value: Any, rows: int) -> Any:
        return with_size(value, list(self.axes.items()), rows)

    def join(self, values: Sequence[Any]) -> Any:
        each = [shaped_tensors(value) for value in values]
        joined = {}
        for path, axis in self.axes.items():
            tensors = [tensors[path] for tensors in each]
            if self.padding and path in self.padding.fills:
                tensors = _padded(tensors, self.padding.axis, self.padding.fills[path])
            joined[path] = torch.cat(tensors, axis)
        return replaced(values[0], joined)

    def divide(self, output: Any, values: Sequence[Any]) -> list[Any]:
        extents = [self.extent(value) for value in values]
        length = max(e.length or 0 for e in extents) or None
        whole = Extent(sum(e.rows for e in extents), length)
        shares = []
        start = 0
        for extent in extents:
            shares.append(_slice_for(self.layout, output, start, extent, whole))
            start += extent.rows
        return shares


def _padded(tensors: list[torch.Tensor], axis: int, fill: float) -> list[torch.Tensor]:
    longest = max(tensor.shape[axis] for tensor in tensors)
    after_axis = [0, 0] * (tensors[0].ndim - 1 - axis)
    return [
        torch.nn.functional.pad(t, [*after_axis, 0, longest - t.shape[axis]], value=fill)
        for t in tensors
    ]


def find_layout(
    outputs: Sequence[Any], extents: Sequence[Extent], path: str | None = None
) -> Layout:
    """Find the batch axis of each part of the output, from runs with different numbers of rows.

    An axis counts only if its size equals the number of rows in every run. So a size that matches
    by chance, as in an LSTM's [layers, batch, hidden], is not mistaken for it.
    """
    first = outputs[0]
    name = "the output" if path is None else f'output "{path}"'
    if all(output is None or is_cache(output) for output in outputs):
        return None
    if all(is_array(output) and output.ndim == first.ndim for output in outputs):
        columns = list(zip(*(output.shape for output in outputs)))
        rows, lengths = zip(*extents)
        row_axes = [axis for axis, sizes in enumerate(columns) if sizes == rows]
        if len(row_axes) != 1:
            raise Unbatchable(f"{name} has {len(row_axes) or 'no'} axes that follow the rows")
        padded = tuple(axis for axis, sizes in enumerate(columns) if sizes == lengths)
        return TensorLayout(first.ndim, row_axes[0], padded)

    keys = [_keys(output) for output in outputs]
    if isinstance(first, (list, tuple)) and keys == [list(range(e.rows)) for e in extents]:
        return _ITEM_PER_ROW
    if keys[0] is None or any(other != keys[0] for other in keys):
        raise Unbatchable(f"{name} does not divide into rows")
    return {
        key: find_layout([output[key] for output in outputs], extents, child_path(path, key))
        for key in keys[0]
    }


def _slice_for(layout: Layout, output: Any, start: int, own: Extent, whole: Extent) -> Any:
    """One request's part of the output, in containers of the same types."""
    if layout is None and (output is None or is_cache(output)):
        return None
    if isinstance(layout, TensorLayout) and is_array(output) and output.ndim == layout.rank:
        sizes = {layout.rows: whole.rows} | dict.fromkeys(layout.lengths, whole.length)
        if all(output.shape[axis] == size for axis, size in sizes.items()):
            index = [slice(own.length if a in layout.lengths else None) for a in range(layout.rank)]
            index[layout.rows] = slice(start, start + own.rows)
            return output[tuple(index)]
    if layout == _ITEM_PER_ROW and isinstance(output, (list, tuple)) and len(output) == whole.rows:
        return output[start : start + own.rows]
    if isinstance(layout, dict) and _keys(output) == list(layout):
        parts = zip(layout.items(), (parts_of(output) or {}).values())
        return rebuilt(
            output, {k: _slice_for(at, part, start, own, whole) for (k, at), part in parts}
        )
    raise Unbatchable("the output is not laid out as it was when the model loaded")


def _keys(container: Any) -> list[Any] | None:
    parts = parts_of(container)
    return None if parts is None else list(parts)
