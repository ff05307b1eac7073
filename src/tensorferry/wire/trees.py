"""Walking the dicts, lists and tuples of a value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]  # the keys and indices that lead from a value to one of its parts

CONTAINERS = (Mapping, list, tuple)


def child_path(path: str | None, key: object) -> str:
    """`logits`, `hidden_states.0`: how tensors and errors name a place in a value."""
    return str(key) if path is None else f"{path}.{key}"


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """A container's items, each with its key or index. Anything else has none."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple)) else ()


def walk(
    value: Any, is_leaf: Callable[[Any], bool] | None = None, path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """The value and every part of it, outer ones first. Stops where `is_leaf` is true."""
    yield path, value
    if is_leaf is None or not is_leaf(value):
        for key, item in children(value):
            yield from walk(item, is_leaf, (*path, key))


def leaves(value: Any) -> dict[Path, Any]:
    """Every part that contains no other part, including empty containers."""
    return {path: part for path, part in walk(value) if not (isinstance(part, CONTAINERS) and part)}


def map_leaves(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of the structure, with `change(path, leaf)` in place of each leaf."""
    if not isinstance(value, CONTAINERS):
        return change(path, value)
    items = [map_leaves(item, change, (*path, key)) for key, item in children(value)]
    if isinstance(value, Mapping):
        return dict(zip(value, items))
    if isinstance(value, list):
        return items
    return getattr(value, "_make", tuple)(items)


def replaced(value: Any, new: Mapping[Path, Any]) -> Any:
    """A copy of the structure, with other leaves at some paths."""
    return map_leaves(value, new.get)
