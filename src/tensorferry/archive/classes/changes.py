"""Compares a class, and all that it uses, with the copy that a worker will get."""

from __future__ import annotations

import contextlib
import copyreg
import enum
import inspect
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from tensorferry.archive.classes.modules import is_generated, variables_of
from tensorferry.archive.classes.pickling import CACHED_FUNCTION

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_ABSENT = object()
# What makes up each kind of object that pickle cannot take apart.
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__dict__"),
    CodeType: ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    CACHED_FUNCTION: ("__wrapped__",),
    ModuleType: (),  # `variables_of` gives the attributes that are used
    weakref.WeakKeyDictionary: (),  # only a cache
}


def first_change(live: type[Any], copy: Any) -> str | None:
    """The name of the first variable or attribute that differs, or None."""
    # This list keeps the objects alive, so that no id is reused.
    waiting: list[tuple[str, Any, Any]] = [(live.__name__, live, copy)]
    seen = set()
    for path, ours, theirs in waiting:
        if ours is theirs or (id(ours), id(theirs)) in seen:
            continue
        seen.add((id(ours), id(theirs)))
        if not _are_alike(ours, theirs):
            return path
        if type(ours) not in _PLAIN:
            waiting += _pairs(path, ours, theirs)
    return None


def _are_alike(ours: Any, theirs: Any) -> bool:
    """A shallow comparison. `_pairs` gives the parts that remain to be compared."""
    if ours is _ABSENT or theirs is _ABSENT or type(ours).__name__ != type(theirs).__name__:
        return False
    if type(ours) in _PLAIN:
        return bool(ours == theirs or repr(ours) == repr(theirs))  # NaN is not equal to itself
    if isinstance(ours, (type, ModuleType)):
        return bool(ours.__name__ == theirs.__name__)
    if isinstance(ours, np.ndarray):
        is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return is_alike and (ours.dtype.hasobject or ours.tobytes() == theirs.tobytes())
    if torch.is_tensor(ours) and not torch.nn.parameter.is_lazy(ours) and not ours.is_meta:
        return _are_equal(ours, theirs)
    return len(_parts(ours)) == len(_parts(theirs))


def _are_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_device=False)
        return True
    return False


def _pairs(path: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    yield path, type(ours), type(theirs)
    yield from ((path, *pair) for pair in zip(_parts(ours), _parts(theirs)))
    if isinstance(ours, FunctionType):
        used = variables_of(ours)
        copied = variables_of(theirs)
        for name in {**used, **copied}:
            yield name, used.get(name, _ABSENT), copied.get(name, _ABSENT)
    elif isinstance(ours, type):
        for name, member in {**vars(theirs), **vars(ours)}.items():
            if not is_generated(name, member):
                mine = inspect.getattr_static(ours, name, _ABSENT)
                yield f"{ours.__name__}.{name}", mine, inspect.getattr_static(theirs, name, _ABSENT)


def _parts(thing: Any) -> list[Any]:
    for kind, names in _ATTRIBUTES.items():
        if isinstance(thing, kind):
            return [getattr(thing, name) for name in names]
    if isinstance(thing, type):
        return list(thing.__bases__)
    if isinstance(thing, enum.Enum):
        return [thing.value, {k: v for k, v in vars(thing).items() if not k.endswith("_")}]
    if isinstance(thing, np.ndarray):
        return list(thing.flat) if thing.dtype.hasobject else []
    if isinstance(thing, torch.Tensor):
        return []
    if type(thing) in (dict, MappingProxyType):
        return [part for item in thing.items() for part in item]
    if type(thing) in (list, tuple):
        return list(thing)
    if type(thing) in (set, frozenset):
        return sorted(thing, key=repr)
    with contextlib.suppress(Exception):  # what pickle would save
        reduce = copyreg.dispatch_table.get(type(thing))
        recipe = reduce(thing) if reduce else thing.__reduce_ex__(4)
        if isinstance(recipe, tuple):
            return [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]
        return [recipe]
    return [getattr(thing, "__dict__", None)]
