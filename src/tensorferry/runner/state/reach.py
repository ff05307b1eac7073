"""Finds the places that some code can read or write, starting from a function or an object.

The user's functions reach only what their code names. Any other object that is reached may be used
in any way, so all that it holds is reached too.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import io
import marshal
import queue
import socket
import sys
import sysconfig
import threading
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple, Optional

import numpy as np
import torch

from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.state.uses import Use, uses_in
from tensorferry.torch_internals import MODULE_TABLES, script_attributes, script_methods

PLAIN = (type(None), int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
CONTAINERS = (dict, list, set, collections.deque)

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_SERVER = ("tensorferry", "ts")
# These packages' objects are shared with other threads or processes, so they must not be restored.
_CONCURRENT = ("threading", "concurrent", "asyncio", "multiprocessing", "subprocess", "logging")
# So is a library's object that holds one of these.
_LIVE = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Event,
    threading.Thread,
    socket.socket,
    io.IOBase,
)
# Of those, hooks may hand each other data in these, whose contents a snapshot can read.
CHANNELS = (
    queue.Queue,
    queue.SimpleQueue,
    threading.Event,
    io.StringIO,
    io.BytesIO,
    SynchronizedBase,
)
CACHED_FUNCTION: Any = type(functools.cache(len))
_LARGE_TABLE = 1024  # items
_WRITABLE = (*CONTAINERS, *CHANNELS, contextvars.ContextVar)
_WRITING_METHODS = (
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "clear", "remove", "put", "set"),
)
ABSENT = object()

Key = tuple[int, Optional[str]]


class Place(NamedTuple):
    """One member of `holder`, or with no `name`, all of its contents."""

    label: str  # how the user's code gets there, for messages
    holder: Any
    name: str | None = None

    @property
    def key(self) -> Key:
        return id(self.holder), self.name


class Reach:
    """`packages` are installed packages whose code counts as the user's."""

    def __init__(self, roots: Mapping[str, Any], packages: Iterable[str] = ()) -> None:
        self.places: dict[Key, Place] = {}
        self.written: dict[Key, Place] = {}  # those that the code can be seen to write to
        self.expressions: set[str] = set()  # such as "self.context.get_request_id"
        self._packages = set(packages) - {*_SERVER, "builtins"}
        self._seen: dict[object, Any] = {}  # holds each value, so that its id cannot be reused
        self._roots = list(roots.values())
        self._waiting = collections.deque(roots.items())
        while self._waiting:
            with contextlib.suppress(Exception):  # a proxy may raise when it is looked at
                self._visit(*self._waiting.popleft())

    def includes(self, place: Place) -> bool:
        return place.key in self.places or (id(place.holder), None) in self.places

    def layers(self) -> list[torch.nn.Module]:
        holders = (place.holder for place in self.places.values())
        return [holder for holder in holders if isinstance(holder, torch.nn.Module)]

    def objects(self) -> Iterable[Any]:
        return self._seen.values()

    def script_graphs(self) -> Iterator[Any]:
        """The graph of each TorchScript method and function, with all that it calls."""
        for value in self._seen.values():
            if isinstance(value, torch.jit.ScriptModule):
                yield from (method.inlined_graph for method in script_methods(value))
            elif isinstance(value, (torch.jit.ScriptFunction, torch.ScriptMethod)):
                yield value.inlined_graph  # type: ignore[union-attr]

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, types.MethodType):
            self._visit_function(label, value.__func__, value.__self__)
        elif isinstance(value, types.FunctionType):
            self._visit_function(label, value)
        elif not isinstance(value, PLAIN) and self._is_new(id(value), value):
            self._visit_object(label, value)

    def _is_new(self, key: object, value: Any) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, value)
        return is_new

    def add(self, place: Place) -> None:
        self.places.setdefault(place.key, place)

    def _visit_object(self, label: str, value: Any) -> None:
        if isinstance(value, ExportedModel):
            self._waiting.append((label, value.module))
        elif isinstance(value, types.ModuleType):
            if self._is_own(value.__name__, vars(value).get("__file__")):
                self._visit_attributes(label, vars(value))
        elif isinstance(value, type):
            self._visit_class(label, value)
        elif isinstance(value, CHANNELS) or table_digest(value) is not None:
            self.add(Place(label, value))
        elif isinstance(value, CACHED_FUNCTION):
            self._visit_cache(label, value)
        elif self._may_hold_state(value):
            self.add(Place(label, value))
            self._waiting += _held_by(label, value)
            if not isinstance(value, torch.jit.ScriptModule) and _namespace(value) is not None:
                self._visit_attributes(label, vars(value))
            self._visit_class(label, type(value))

    def _visit_cache(self, label: str, cached: Any) -> None:
        function = cached.__wrapped__
        self._waiting.append((label, function))
        if self._is_own(function.__module__, function.__code__.co_filename):
            self.add(Place(f"the cache of {function.__name__}", cached))
            if cached.cache_info().currsize and not inspect.signature(function).parameters:
                self._waiting.append((f"{label}()", cached()))  # a singleton, made already

    def _visit_attributes(self, label: str, namespace: dict[str, Any]) -> None:
        self.add(Place(label, namespace))
        self._waiting += (
            (label if name in MODULE_TABLES else f"{label}.{name}", item)
            for name, item in list(namespace.items())
            if not isinstance(item, PLAIN) and name != "__builtins__"
        )

    def _visit_class(self, label: str, kind: type) -> None:
        """All of the instance is reached already, so only its class's globals can add anything."""
        for own in filter(self.is_own_class, kind.__mro__):
            if not self._is_new((id(own), "class"), own):
                continue
            self.add(Place(label, own))
            for name, member in list(vars(own).items()):
                if functions := _functions_in(member):
                    for function in functions:
                        self._visit_function(label, function, is_called=False)
                elif not name.startswith(("__", "_abc_")):
                    self._waiting.append((f"{label}.{name}", member))

    def _visit_function(
        self, label: str, function: Any, instance: Any = ABSENT, *, is_called: bool = True
    ) -> None:
        if not self._is_new((id(function), id(instance), is_called), (function, instance)):
            return
        is_own = isinstance(function, types.FunctionType) and self._is_own(
            function.__globals__.get("__name__"), function.__code__.co_filename
        )
        if not is_own:
            # A library's decorator, or torch.compile, holds the user's function or model.
            held = [_contents(cell) for cell in getattr(function, "__closure__", None) or ()]
            wrapped = (x for x in held if isinstance(x, torch.nn.Module) or inspect.isroutine(x))
            self._waiting += ((label, item) for item in wrapped)
            self._waiting += [] if instance is ABSENT else [(label, instance)]
            return

        code = function.__code__
        variables = {
            name: Place(name, cell, "cell_contents")
            for name, cell in zip(code.co_freevars, function.__closure__ or ())
        }
        own_name = code.co_varnames[0] if code.co_argcount else None
        if instance is not ABSENT and (own_name is None or "super" in code.co_names):
            self._waiting.append((label, instance))
        defaults = (function.__defaults__, function.__kwdefaults__)
        self._waiting += ((f"a default argument of {code.co_name}", item) for item in defaults)
        self._visit_attributes(code.co_name, vars(function))
        for use in uses_in(code):
            name = use.names[0]
            with contextlib.suppress(Exception):  # a proxy must not hide the other uses
                if use.is_global and name == "globals":
                    self._visit_attributes("globals()", function.__globals__)
                elif use.is_global:
                    self._follow(use, Place(name, function.__globals__, name), None, is_called)
                elif name in variables:
                    self._follow(use, variables[name], None, is_called)
                elif name == own_name and instance is not ABSENT:
                    self._follow(use, None, instance, is_called)
                elif self._is_own_module(name):  # imported inside the function
                    self._follow(use, None, sys.modules[name], is_called)

    def _follow(self, use: Use, place: Place | None, value: Any, is_called: bool) -> None:
        """Go along an expression from its variable, which is at `place` or else has `value`."""
        label, *names = use.names
        self.expressions.add(".".join(use.names))
        written = None
        if place:
            self.add(place)
            value = member_of(place.holder, place.name)
        for name in names:
            if _writes(value, name):
                written = Place(label, value)
            if not _has_plain_attributes(value):
                break
            owner = value
            label = f"{label}.{name}"
            place, value = self._attribute(label, owner, name)
        else:
            written = place if use.assigns else written
        if use.assigns_item and not isinstance(value, PLAIN):
            written = Place(label, value)
        if written and is_called and not _is_proxy(written.holder):
            self.add(written)
            self.written.setdefault(written.key, written)
        self._waiting.append((label, value))

    def _attribute(self, label: str, owner: Any, name: str) -> tuple[Place | None, Any]:
        """Where an attribute is kept, and its value. None of the owner's code runs."""
        is_class = isinstance(owner, type)
        kinds = (owner if is_class else type(owner)).__mro__
        holders = [] if is_class else [vars(owner)]
        if isinstance(owner, torch.nn.Module):
            holders += [vars(owner).get(table, {}) for table in MODULE_TABLES]
        holders += kinds
        found = next((h for h in holders if member_of(h, name) is not ABSENT), None)
        value = ABSENT if found is None else member_of(found, name)
        owner_label = label.rpartition(".")[0]
        if value is ABSENT and not is_class and hasattr(type(owner), "__getattr__"):
            self._waiting.append((owner_label, owner))
        if not self._may_be_written(owner):
            return None, _bound(value, owner, found)

        # An assignment may put the attribute in any of these, and it may be absent so far.
        for holder in holders:
            if not isinstance(holder, type) or self.is_own_class(holder):
                self.add(Place(label, holder, name))
        place = Place(label, holders[0], name)
        if isinstance(found, type) and not is_class and inspect.isdatadescriptor(value):
            accessors = _functions_in(value)
            self._waiting += ((owner_label, types.MethodType(f, owner)) for f in accessors)
            return place, None if accessors else owner
        return place, _bound(value, owner, found)

    def _may_be_written(self, owner: Any) -> bool:
        if isinstance(owner, types.ModuleType):
            return self._is_own(owner.__name__, vars(owner).get("__file__"))
        return self.is_own_class(owner) if isinstance(owner, type) else self._may_hold_state(owner)

    def _may_hold_state(self, value: Any) -> bool:
        kind = type(value)
        if _is_proxy(value):
            return False
        if isinstance(value, torch.nn.modules.lazy.LazyModuleMixin):
            return not value.has_uninitialized_params()  # type: ignore[misc]
        if isinstance(value, (torch.nn.Module, torch.Tensor, torch.optim.Optimizer)):
            return True
        if kind in CONTAINERS or kind is torch.Generator or self.is_own_class(kind):
            return True
        if any(value is root for root in self._roots):  # such as a plain TensorHandler
            return True
        if str(kind.__module__).partition(".")[0] in (*_SERVER, *_CONCURRENT, "torch"):
            return False
        held = [value, *(_namespace(value) or {}).values()]
        return dataclasses.is_dataclass(value) or not any(isinstance(x, _LIVE) for x in held)

    def is_own_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        if module is None:  # a model's modules may be hidden from the program that loaded it
            return True
        return self._is_own(kind.__module__, vars(module).get("__file__"))

    def _is_own_module(self, name: str) -> bool:
        module = sys.modules.get(name)
        return module is not None and self._is_own(name, vars(module).get("__file__"))

    def _is_own(self, module: str | None, file: str | None) -> bool:
        package = str(module).partition(".")[0]
        if package == "__main__" or package in self._packages:
            return True
        if file is None or package in (*_SERVER, "torch") or file.startswith("<frozen"):
            return False
        return "-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


def member_of(holder: Any, name: str | None) -> Any:
    """The member of a dict, a class or a closure's cell, or `ABSENT` if there is none."""
    if isinstance(holder, types.CellType):
        return _contents(holder)
    return (vars(holder) if isinstance(holder, type) else holder).get(str(name), ABSENT)


def table_digest(value: Any) -> int | None:
    """A checksum of a large table of plain records, which would take too long to go through."""
    if (
        not isinstance(value, (*CONTAINERS, tuple))
        or _is_proxy(value)
        or len(value) <= _LARGE_TABLE
    ):
        return None
    records = dict.values(value) if isinstance(value, dict) else value
    if not isinstance(next(iter(records)), (*CONTAINERS, tuple)):
        return None
    try:
        return zlib.crc32(marshal.dumps(list(records), 2))  # later formats count references
    except ValueError:  # it holds other objects
        return None


def slots_of(value: Any) -> dict[str, Any]:
    """The attributes that an object does not keep in its `__dict__`."""
    if isinstance(value, torch.jit.ScriptModule):
        found = script_attributes(value)
        return {name: item for name, item in found if not isinstance(item, torch.ScriptObject)}
    return {
        name: getattr(value, name) for name in _slot_names(value.__class__) if hasattr(value, name)
    }


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: Any) -> list[str]:
    members = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [n for each in members for n, x in each.items() if inspect.ismemberdescriptor(x)]


def _held_by(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds outside its `__dict__`."""
    held: Iterable[Any] = ()
    if isinstance(value, dict):
        items = list(dict.items(value))
        yield from ((f"{label}.{key}", item) for key, item in items if not isinstance(item, PLAIN))
    elif isinstance(value, (*CONTAINERS, tuple)):
        held = list(value)
    elif isinstance(value, functools.partial):
        held = value.func, value.args, value.keywords
    elif isinstance(value, np.random.Generator):
        held = [value.bit_generator]
    elif isinstance(value, torch.jit.ScriptModule):
        yield from ((f"{label}.{name}", child) for name, child in value.named_children())
    elif callable(value) and not isinstance(value, torch.nn.Module):
        held = [getattr(value, "__self__", None)]  # a method that is not written in Python
    yield from ((label, item) for item in held if not isinstance(item, PLAIN))
    yield from ((f"{label}.{name}", item) for name, item in slots_of(value).items())


def _writes(value: Any, method: str) -> bool:
    if type(value) is torch.Tensor:
        return method.endswith("_") and not method.startswith(("_", "requires_grad"))
    return isinstance(value, _WRITABLE) and method in _WRITING_METHODS


def _is_proxy(value: Any) -> bool:
    return value.__class__ is not type(value)


def _has_plain_attributes(value: Any) -> bool:
    """False for the objects whose methods work on contents that are not attributes."""
    models = (torch.jit.ScriptModule, ExportedModel)
    opaque = (*CONTAINERS, *CHANNELS, *models, tuple, torch.Tensor, np.ndarray)
    return not isinstance(value, opaque) and (
        isinstance(value, type) or _namespace(value) is not None
    )


def _namespace(value: Any) -> dict[str, Any] | None:
    with contextlib.suppress(Exception):
        namespace = vars(value)
        return namespace if isinstance(namespace, dict) else None
    return None


def _functions_in(member: Any) -> list[types.FunctionType]:
    """The functions behind a class's method or property."""
    if isinstance(member, property):
        parts = [member.fget, member.fset, member.fdel]
    elif isinstance(member, (staticmethod, classmethod)):
        parts = [member.__func__]
    else:
        parts = [member.func if isinstance(member, functools.cached_property) else member]
    return [part for part in parts if isinstance(part, types.FunctionType)]


def _bound(member: Any, owner: Any, holder: Any) -> Any:
    """A class's member, as its instance or the class itself would give it."""
    if not isinstance(holder, type) or not hasattr(type(member), "__get__"):
        return member
    if isinstance(member, (staticmethod, classmethod, types.FunctionType)):
        return member.__get__(*((None, owner) if isinstance(owner, type) else (owner, type(owner))))
    return [owner, member]  # it may do anything with its owner


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not yet set
        return ABSENT
