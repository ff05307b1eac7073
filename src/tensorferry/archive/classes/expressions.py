"""Writes a value as a Python expression that recreates it, for the types that allow this."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import logging
import re
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensorferry.archive.classes.imports import import_path
from tensorferry.wire.encoder import encode

# The constructor arguments that recreate a value of each type.
_ARGUMENTS: dict[type, Callable[[Any], list[Any]]] = {
    OrderedDict: lambda value: [dict(value)],
    Counter: lambda value: [dict(value)],
    defaultdict: lambda value: [value.default_factory, dict(value)],
    deque: lambda value: [list(value), value.maxlen],
    slice: lambda value: [value.start, value.stop, value.step],
    typing.ForwardRef: lambda value: [value.__forward_arg__],
}


class Inexpressible(Exception):
    """Raised with the value, or the part of a value, that cannot be written as source."""


def expression(value: Any, define: Callable[[Any], str]) -> str:
    """Source for `value`, which uses the names that `PRELUDE` defines.

    `define` is called with each class or function that cannot be imported, and returns its name.
    """

    def spell(part: Any) -> str:
        return expression(part, define)

    kind = type(value)
    if kind in (type(None), bool, int, str, bytes, range):
        return repr(value)
    if kind in (float, complex):
        return (
            repr(value) if kind is float and np.isfinite(value) else f"{kind.__name__}('{value}')"
        )
    if kind is dict:
        return "{" + ", ".join(f"{spell(k)}: {spell(item)}" for k, item in value.items()) + "}"
    if kind in (list, tuple):
        items = "".join(f"{spell(item)}, " for item in value)
        return f"[{items}]" if kind is list else f"({items})"
    if kind in (set, frozenset):
        return f"{kind.__name__}([{', '.join(sorted(map(spell, value)))}])"
    if value is ... or value is type(None):
        return "..." if value is ... else "type(None)"
    if kind in _ARGUMENTS:
        return f"{spell(kind)}(*{spell(_ARGUMENTS[kind](value))})"
    if kind in (SimpleNamespace, argparse.Namespace):
        return f"{spell(kind)}(**{spell(vars(value))})"
    if kind is functools.partial:
        return f"{spell(kind)}(*{spell([value.func, *value.args])}, **{spell(value.keywords)})"
    if isinstance(value, ModuleType):
        return f"_import({value.__name__!r})"
    if kind is torch.dtype:
        return f"_import('torch').{str(value).removeprefix('torch.')}"
    if kind is torch.device or isinstance(value, PurePath):
        return f"{spell(kind)}({str(value)!r})"
    if kind is torch.Size:
        return f"{spell(kind)}({list(value)})"
    if kind is re.Pattern:
        return f"_import('re').compile({value.pattern!r}, {value.flags})"
    if isinstance(value, logging.Logger):
        return f"_import('logging').getLogger({value.name!r})"
    if kind is torch.Tensor and value.is_cpu:
        return f"_import('tensorferry').decode({encode(value)!r})"
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        flat = f"_import('numpy').frombuffer({value.tobytes()!r}, {value.dtype.str!r})"
        return f"{flat}.reshape({value.shape}).copy(){'' if kind is np.ndarray else '[()]'}"
    if isinstance(value, enum.Enum):
        return f"{spell(kind)}({spell(value.value)})"
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return f"{spell(kind)}._make({spell(list(value))})"
    if dataclasses.is_dataclass(kind):
        # Bypasses the constructor, as __post_init__ may transform the fields a second time.
        state = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return f"_instance({spell(kind)}, {spell(getattr(value, '__dict__', state))})"
    if path := import_path(value):
        return "_import({!r}).{}".format(*path)
    if kind.__name__ == "UnionType":
        return f"({' | '.join(map(spell, value.__args__))})"
    if typing.get_origin(value) is not None:  # such as List[float]
        make, arguments = value.__reduce__()
        return f"{spell(make)}(*{spell(arguments)})"
    return define(value)


PRELUDE = """\
from importlib import import_module as _import


def _instance(kind, state):
    made = object.__new__(kind)
    for name, value in state.items():
        object.__setattr__(made, name, value)
    return made
"""
