"""Where each request's share lies in a batched output.

A layout is read from runs on different numbers of rows. An axis holds the rows only if it follows
that number in every run, so an LSTM's [layers, batch, hidden] cannot mislead it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Union

from tensorferry.runner.outputs import is_cache
from tensorferry.wire.tensors import is_array
from tensorferry.wire.trees import CONTAINERS, child_path, children


class Unbatchable(Exception):
    """Says why requests cannot share a pass."""


class Extent(NamedTuple):
    rows: int
    length: int | None = None  # along the padded axis


class _Axes(NamedTuple):
    rank: int
    rows: int
    lengths: tuple[int, ...]


_ITEM_PER_ROW = "a list with an item for each row"
Layout = Union[_Axes, str, dict[Any, "Layout"], None]


def find_layout(
    outputs: Sequence[Any], extents: Sequence[Extent], path: str | None = None
) -> Layout:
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
        return _Axes(first.ndim, row_axes[0], padded)

    keys = [_keys(output) for output in outputs]
    if isinstance(first, (list, tuple)) and keys == [list(range(e.rows)) for e in extents]:
        return _ITEM_PER_ROW
    if keys[0] is None or any(other != keys[0] for other in keys):
        raise Unbatchable(f"{name} does not divide into rows")
    return {
        key: find_layout([output[key] for output in outputs], extents, child_path(path, key))
        for key in keys[0]
    }


def share(layout: Layout, output: Any, start: int, own: Extent, whole: Extent) -> Any:
    """One request's part of the output, in containers of the same types."""
    if layout is None and (output is None or is_cache(output)):
        return None
    if isinstance(layout, _Axes) and is_array(output) and output.ndim == layout.rank:
        sizes = {layout.rows: whole.rows} | dict.fromkeys(layout.lengths, whole.length)
        if all(output.shape[axis] == size for axis, size in sizes.items()):
            index = [slice(own.length if a in layout.lengths else None) for a in range(layout.rank)]
            index[layout.rows] = slice(start, start + own.rows)
            return output[tuple(index)]
    if layout is _ITEM_PER_ROW and isinstance(output, (list, tuple)) and len(output) == whole.rows:
        return output[start : start + own.rows]
    if isinstance(layout, dict) and _keys(output) == list(layout):
        parts = {key: share(part, output[key], start, own, whole) for key, part in layout.items()}
        return _rebuilt(output, parts)
    raise Unbatchable("the output is not laid out as it was when the model loaded")


def _keys(container: Any) -> list[Any] | None:
    return [key for key, _ in children(container)] if isinstance(container, CONTAINERS) else None


def _rebuilt(original: Any, parts: dict[Any, Any]) -> Any:
    """`finish` may read a ModelOutput or a named tuple by attribute."""
    if isinstance(original, Mapping):
        kept = {key: part for key, part in parts.items() if not is_cache(original[key])}
        return type(original)(**kept) if dataclasses.is_dataclass(original) else kept
    if hasattr(original, "_make"):
        return original._make(parts.values())
    return type(original)(list(parts.values()))
