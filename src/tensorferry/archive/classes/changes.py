"""Finds changes made to a class at run time, which a worker that runs its source would miss.

The source is run again, and the result is compared with the live object.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from tensorferry.archive.classes.bytecode import closure, fingerprint, is_same_code
from tensorferry.archive.classes.reruns import ABSENT, Reruns
from tensorferry.runner.state.parts import same_values

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def first_change(live: Any, copy: Any, path: str) -> str | None:
    """The name of the first part of `live`, or of anything it uses, that differs in `copy`.

    If `copy` is `live` itself, a worker would import it, so it is compared with what its file gives
    when run again.
    """
    reruns = Reruns()
    waiting = deque([(path, live, copy)])
    seen: dict[tuple[int, int], Any] = {}  # keeps the objects alive, so that no id is reused
    while waiting:
        path, ours, theirs = waiting.popleft()
        if type(ours) in _PLAIN:
            if type(theirs) is not type(ours) or (ours != theirs and repr(ours) != repr(theirs)):
                return path
        elif (id(ours), id(theirs)) not in seen:
            seen[id(ours), id(theirs)] = ours, theirs
            if ours is theirs:
                if (again := reruns.definition(ours)) is not ours:
                    waiting.append((ours.__name__, ours, again))
            elif not _are_alike(ours, theirs):
                return path
            else:
                waiting += _pairs(path, ours, theirs, reruns)
    return None


def _are_alike(ours: Any, theirs: Any) -> bool:
    """A shallow comparison. `_pairs` gives the parts that remain to be compared."""
    if theirs is ABSENT or type(ours).__name__ != type(theirs).__name__:
        return False
    if isinstance(ours, FunctionType):
        return is_same_code(ours.__code__, theirs.__code__)
    if isinstance(ours, (type, ModuleType)):
        return bool(ours.__name__ == theirs.__name__)
    if isinstance(ours, np.ndarray):
        is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return is_alike and same_values(ours, theirs)
    if not torch.is_tensor(ours) or torch.nn.parameter.is_lazy(ours) or ours.is_meta:
        return True
    return same_values(ours.detach().cpu(), theirs.detach().cpu())


def _pairs(path: str, ours: Any, theirs: Any, reruns: Reruns) -> Iterator[tuple[str, Any, Any]]:
    yield path, type(ours), type(theirs)
    mine, copied = _parts(ours), _parts(theirs)
    for key in {**mine, **copied}:
        place = f"{path}.{key}" if isinstance(ours, type) and key != "<bases>" else path
        yield place, mine.get(key, ABSENT), copied.get(key, ABSENT)
    if not isinstance(ours, FunctionType):
        return
    # In an excerpt, a variable of an enclosing function has become a global one.
    used, got = _scope_of(ours), _scope_of(theirs)
    names = dict.fromkeys(fingerprint(ours.__code__))
    is_shared = ours.__globals__ is theirs.__globals__
    for name in ours.__code__.co_freevars if is_shared else names:
        if name in used and name in got and not name.startswith("__"):
            yield path if name in theirs.__code__.co_freevars else name, used[name], got[name]
            yield from _members(used[name], names, reruns)


def _members(module: Any, names: Collection[str], reruns: Reruns) -> Iterator[tuple[str, Any, Any]]:
    """The attributes of a user's module that a function may read, such as `settings.LIMIT`."""
    if not isinstance(module, ModuleType) or (again := reruns.module(module)) is module:
        return
    for name in filter(vars(module).__contains__, names):
        path, member = f"{module.__name__}.{name}", vars(module)[name]
        if not isinstance(member, ModuleType):
            yield path, member, vars(again).get(name, ABSENT)
        elif member.__name__ == path:
            yield from _members(member, names, reruns)


def _scope_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    own = {*code.co_varnames, *code.co_cellvars}
    scope = {name: value for name, value in function.__globals__.items() if name not in own}
    return scope | closure(function)


def _parts(thing: Any) -> Mapping[Any, Any]:
    if isinstance(thing, type):
        own = {name: part for name, part in vars(thing).items() if not _is_generated(name, part)}
        return {**own, "<bases>": getattr(thing, "__bases__", ())}
    return dict(enumerate(_state(thing)))


def _is_generated(name: str, member: Any) -> bool:
    """Whether Python itself adds this to a class, as with __module__ or an enum's _member_map_."""
    is_method = isinstance(member, FunctionType) and not name.startswith("__annotate")
    return name.startswith("_") and name.endswith("_") and not is_method


def _state(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        return [thing.__defaults__, thing.__kwdefaults__, vars(thing)]
    if isinstance(thing, (staticmethod, classmethod, MethodType)):
        return [thing.__func__, getattr(thing, "__self__", None)]
    if isinstance(thing, property):
        return [thing.fget, thing.fset, thing.fdel]
    if isinstance(thing, enum.Enum):
        return [thing.value]
    if isinstance(thing, np.ndarray):
        return list(thing.flat) if thing.dtype.hasobject else []
    if isinstance(thing, (torch.Tensor, ModuleType, weakref.WeakKeyDictionary)):
        return []  # _are_alike compares the first two, and the last is only a cache
    if type(thing) in (dict, MappingProxyType):
        kept = (item for item in thing.items() if not _is_wraps_attribute(item[0]))
        return [part for item in kept for part in item]
    if type(thing) in (list, tuple):
        return list(thing)
    if type(thing) in (set, frozenset):
        return sorted(thing, key=repr)
    with contextlib.suppress(Exception):  # what pickle would save, though nothing is pickled
        reduce = copyreg.dispatch_table.get(type(thing))
        if isinstance(recipe := reduce(thing) if reduce else thing.__reduce_ex__(4), tuple):
            return [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]
    return [getattr(thing, "__dict__", None)]


def _is_wraps_attribute(key: Any) -> bool:
    """functools.wraps copies these into a wrapper's __dict__. They differ in an excerpt."""
    return isinstance(key, str) and key in ("__module__", "__qualname__", "__annotations__")
