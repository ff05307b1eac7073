"""A value as named leaves: to show them, to pick one, and to tell whether two values differ."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tensorferry.errors import Error, InvalidInput, quoted, suggestion
from tensorferry.interop.arrays import flatten, raw_bytes
from tensorferry.interop.bounds import shown
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.trees import Path, walk


def named_leaves(value: Any, name: str | None = None) -> Iterator[tuple[str, Any]]:
    """Regular lists of one kind of string or number count as one leaf. `name` starts each path."""
    unnamed = BARE_NAME if name is None and isinstance(value, torch.Tensor) else "value"
    for path, part in walk(value, _is_leaf, () if name is None else (name,)):
        if _is_leaf(part):
            yield _name(path) or unnamed, part


def leaves_by_name(value: Any, name: str | None = None) -> dict[str, Any]:
    leaves = {}
    for path, leaf in named_leaves(value, name):
        if path in leaves:
            raise InvalidInput(
                f"two parts would be named {quoted(path)}; use tensorferry's own format, which "
                "keeps them apart"
            )
        leaves[path] = leaf
    return leaves


def picked(value: Any, pick: str) -> Any:
    found = [part for path, part in walk(value) if path and _name(path) == pick]
    if len(found) != 1:
        known = [path for path, _ in named_leaves(value)][:20]
        raise Error(
            f"expected --pick to name one part, such as {', '.join(map(quoted, known))}, got "
            f"{quoted(pick)}, which names {len(found)}{suggestion(pick, known)}"
        )
    return found[0]


def difference(before: Any, after: Any) -> str | None:
    """Describe the first difference in structure, names, order, dtype, shape or bits, if any."""
    for (path, old), (_, new) in zip(walk(before), walk(after)):
        if type(old) is not type(new) or _outline(old) != _outline(new):
            return f"{_place(path)} is {_outline(old)}, and would come back as {_outline(new)}"
        for key, new_key in zip(old, new) if isinstance(old, dict) else ():
            if difference(key, new_key):
                return f"the key {shown(key)} of {_place(path)} would come back as {shown(new_key)}"
        if not isinstance(old, (dict, list, tuple)) and not _has_same_bits(old, new):
            return f"{_place(path)} would come back with other bits"
    return None


def _is_leaf(value: Any) -> bool:
    if not isinstance(value, (dict, list, tuple)) or not value:
        return True
    kinds = set(map(type, flatten(value)[1]))
    return len(kinds) <= 1 and not kinds & {dict, list, tuple, torch.Tensor}


def _name(path: Path) -> str:
    return ".".join(key if isinstance(key, str) else shown(key) for key in path)


def _place(path: Path) -> str:
    return quoted(_name(path)) if path else "the value"


def _has_same_bits(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor):
        return np.array_equal(np.asarray(raw_bytes(old)), np.asarray(raw_bytes(new)))
    return struct.pack("d", old) == struct.pack("d", new) if type(old) is float else old == new


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)} {list(value.shape)}"
    kind = type(value).__name__
    return f"{kind} of {len(value):,}" if isinstance(value, (dict, list, tuple, bytes)) else kind
