"""A value as named leaves: to show them, to pick one, and to tell whether two values differ."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tensorferry.errors import Error, quoted, suggestion
from tensorferry.interop.arrays import dtype_name, flatten, raw_bytes
from tensorferry.interop.bounds import shown
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.trees import child_path


def children(value: Any, path: str | None) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield child_path(path, key if isinstance(key, str) else shown(key)), item


def parts(value: Any, path: str | None = None) -> Iterator[tuple[str, Any]]:
    """Everything inside the value, containers too, by path."""
    for child, item in children(value, path):
        yield child, item
        yield from parts(item, child)


def leaves(value: Any, path: str | None = None) -> Iterator[tuple[str, Any]]:
    """Regular lists of one kind of string or number count as one leaf."""
    kinds = set(map(type, flatten(value)[1]))
    is_uniform = len(kinds) <= 1 and not kinds & {dict, list, tuple, torch.Tensor}
    if is_uniform or not isinstance(value, dict | list | tuple) or not value:
        yield (
            BARE_NAME if path is None and isinstance(value, torch.Tensor) else path or "value",
            value,
        )
    else:
        for child, item in children(value, path):
            yield from leaves(item, child)


def picked(value: Any, pick: str) -> Any:
    found = [part for path, part in parts(value) if path == pick]
    if len(found) != 1:
        known = [path for path, _ in leaves(value)][:20]
        raise Error(
            f"expected --pick to name one part, such as {', '.join(map(quoted, known))}, got "
            f"{quoted(pick)}, which names {len(found)}{suggestion(pick, known)}"
        )
    return found[0]


def difference(before: Any, after: Any, path: str | None = None) -> str | None:
    """The first thing that would change, in structure, names, order, dtype, shape or bits."""
    place = "the value" if path is None else quoted(path)
    if type(before) is not type(after) or _outline(before) != _outline(after):
        return f"{place} is {_outline(before)}, and would come back as {_outline(after)}"
    if isinstance(before, dict):
        for old, new in zip(before, after, strict=True):
            if difference(old, new):
                return f"the key {shown(old)} of {place} would come back as {shown(new)}"
    if isinstance(before, dict | list | tuple):
        pairs = zip(children(before, path), children(after, path), strict=True)
        found = (difference(old, new, child) for (child, old), (_, new) in pairs)
        return next(filter(None, found), None)
    if isinstance(before, torch.Tensor):
        is_same = np.array_equal(np.asarray(raw_bytes(before)), np.asarray(raw_bytes(after)))
    elif isinstance(before, float):
        is_same = struct.pack("d", before) == struct.pack("d", after)
    else:
        is_same = before == after
    return None if is_same else f"{place} would come back with other bits"


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)} {list(value.shape)}"
    kind = type(value).__name__
    return f"{kind} of {len(value):,}" if isinstance(value, dict | list | tuple | bytes) else kind
