"""Turns a model's state into plain data that another worker can rebuild it from.

A node is a scalar, or a tuple that starts with its kind. A client may have written it, so it can
name only the classes and constants that the model itself was seen to use.
"""

from __future__ import annotations

import collections
import enum
import inspect
import math
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tensorferry.errors import Error
from tensorferry.runner.state.reach import ABSENT
from tensorferry.wire.dtypes import BY_NAME, from_torch, to_torch
from tensorferry.wire.header import MAX_NESTING
from tensorferry.wire.memory import tensor_bytes

Node = Any

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAX_DEPTH = MAX_NESTING // 2 - 4  # each level takes two of a message's
_MAX_AXES = 64
# A few nodes that repeat each other could stand for a value that takes hours to go through.
_MAX_REPEATED_BYTES = 2**30
_BYTES_PER_NODE = 256
_NUMBER_KINDS = "biufc"
_USUAL_CLASSES = (
    collections.Counter,
    collections.OrderedDict,
    collections.defaultdict,
    types.SimpleNamespace,
    torch.Size,
)


class CannotCarry(Error):
    """Its text names the value, as in "a Lock"."""


class _Made:
    """The values that have been rebuilt so far, each with its size if no part were shared."""

    def __init__(self) -> None:
        self.values: list[tuple[Any, int]] = []
        self.size = 0
        self._repeated = 0

    def again(self, index: int) -> Any:
        value, size = self.values[index]
        self.size += size
        self._repeated += size
        if self._repeated > _MAX_REPEATED_BYTES:
            raise ValueError(f"what it repeats would take over {_MAX_REPEATED_BYTES:,} bytes")
        return value


class Codec:
    """`fixed` are objects that each worker has its own copy of, and that keep their identity."""

    is_learning = True  # it takes any class or constant that it meets, while the examples run

    def __init__(self, device: torch.device, classes: Iterable[type] = ()) -> None:
        self.device = device
        self.fixed: Sequence[Any] = ()
        self._fixed_by_id: dict[int, int] = {}
        self._known: dict[str, Any] = {"absent": ABSENT}
        self._known |= {_name_of(kind): kind for kind in (*_USUAL_CLASSES, *classes)}

    def fix(self, objects: Sequence[Any]) -> None:
        self.fixed = objects
        self._fixed_by_id = {id(each): index for index, each in enumerate(objects)}

    def freeze(self, values: Iterable[Any]) -> list[Node]:
        """Raises `CannotCarry`. An object that appears twice is rebuilt as one object."""
        seen: dict[int, tuple[int, Any]] = {}
        return [self._node(value, seen, 0) for value in values]

    def thaw(self, nodes: Iterable[Node]) -> list[Any]:
        """Raises any exception if a node is malformed."""
        made = _Made()
        return [self._value(node, made) for node in nodes]

    def _node(self, value: Any, seen: dict[int, tuple[int, Any]], depth: int) -> Node:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._fixed_by_id:
            return "fixed", self._fixed_by_id[id(value)]
        if id(value) in seen:
            return "again", seen[id(value)][0]
        if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
            node = _tensor_node(value)
        elif depth == _MAX_DEPTH:
            raise CannotCarry("a value that holds itself, or is nested too deeply")
        else:
            node = self._other_node(value, seen, depth + 1)
        seen[id(value)] = len(seen), value  # which stays alive, so that its id is not reused
        return node

    def _other_node(self, value: Any, seen: dict[int, tuple[int, Any]], depth: int) -> Node:
        def nodes(items: Iterable[Any]) -> list[Node]:
            return [self._node(item, seen, depth) for item in items]

        kind = type(value)
        if kind in _COLLECTIONS.values():
            return kind.__name__, nodes(value)
        if kind is dict:
            return "dict", nodes(value), nodes(value.values())
        if kind is collections.deque:
            return "deque", nodes(value), value.maxlen
        if kind is bytearray:
            return "bytearray", bytes(value)
        if kind is complex:
            return "complex", value.real, value.imag
        if (
            kind is np.ndarray or isinstance(value, np.generic)
        ) and value.dtype.kind in _NUMBER_KINDS:
            name = "array" if kind is np.ndarray else "number"
            return name, value.dtype.str, value.shape, value.tobytes()
        if kind is torch.device:
            return "device", value.type == "cpu"
        if value is ABSENT or _is_constant(value):
            return "known", self._name_for(value)
        if isinstance(value, tuple) and (kind is torch.Size or hasattr(value, "_make")):
            return "record", self._name_for(kind), nodes(value)
        if isinstance(value, dict) or _holds_only_attributes(value):
            items = value if isinstance(value, dict) else {}
            attributes = dict(getattr(value, "__dict__", {}))
            if isinstance(value, collections.defaultdict):
                attributes["default_factory"] = value.default_factory
            contents = nodes(items), nodes(items.values()), nodes(attributes.values())
            return "object", self._name_for(kind), list(attributes), *contents
        raise CannotCarry(f"a {kind.__name__}")

    def _name_for(self, constant: Any) -> str:
        name = "absent" if constant is ABSENT else _name_of(constant)
        if self.is_learning:
            self._known.setdefault(name, constant)
        if self._known.get(name) is not constant:
            raise CannotCarry(f"{name}, which no example puts there")
        return name

    def _value(self, node: Node, made: _Made) -> Any:
        start = made.size
        made.size += _BYTES_PER_NODE
        if type(node) in _SCALARS:
            made.size += len(node) if isinstance(node, (str, bytes)) else 0
            return node
        kind, *parts = node
        if kind == "fixed":
            return self.fixed[parts[0]]
        if kind == "again":
            return made.again(parts[0])
        value = self._tensor(*parts) if kind == "tensor" else self._other_value(kind, parts, made)
        made.size += sum(len(part) for part in parts if type(part) is bytes)
        made.values.append((value, made.size - start))
        return value

    def _tensor(self, dtype: str, shape: Sequence[int], on_host: bool, data: bytes) -> torch.Tensor:
        kind = BY_NAME[dtype]
        if len(shape) > _MAX_AXES or not all(type(size) is int for size in shape):
            raise ValueError("a tensor's sizes are not a shape")
        if math.prod(shape) * kind.width != len(data):
            raise ValueError(f"{len(data):,} bytes do not make a tensor of {dtype} {list(shape)}")
        if dtype == "bool" and data.translate(None, b"\0\1"):
            raise ValueError("a bool is neither 0 nor 1")
        tensor = torch.empty(shape, dtype=to_torch(kind), device="cpu")
        if data:
            tensor_bytes(tensor)[:] = data
        return tensor if on_host else tensor.to(self.device)

    def _other_value(self, kind: str, parts: list[Any], made: _Made) -> Any:
        def values(nodes: list[Node]) -> list[Any]:
            return [self._value(node, made) for node in nodes]

        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](values(parts[0]))
        if kind == "dict":
            return dict(zip(values(parts[0]), values(parts[1])))
        if kind == "deque":
            return collections.deque(values(parts[0]), parts[1])
        if kind == "bytearray":
            return bytearray(memoryview(parts[0]))
        if kind == "complex":
            return complex(*parts)
        if kind in ("array", "number") and np.dtype(parts[0]).kind in _NUMBER_KINDS:
            array = np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
            return array if kind == "array" else array[()]
        if kind == "device":
            return torch.device("cpu") if parts[0] else self.device
        if kind == "known":
            return self._known[parts[0]]
        if kind == "record":
            record = self._known[parts[0]]
            return (record if record is torch.Size else record._make)(values(parts[1]))
        if kind == "object":
            return _object_of(self._known[parts[0]], parts[1], *map(values, parts[2:]))
        raise ValueError("it holds an unknown kind of value")


def form_of(node: Node) -> object:
    """What a slot's values have in common: their kind, and for an array its dtype."""
    if type(node) in _SCALARS:
        return "number" if isinstance(node, (int, float)) else type(node).__name__
    return tuple(node[:2]) if node[0] in ("tensor", "array") else node[0]


def _tensor_node(tensor: torch.Tensor) -> Node:
    dtype = from_torch(tensor.dtype)
    if dtype is None or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise CannotCarry(f"a tensor of {tensor.dtype} and {tensor.layout}")
    on_host = tensor.is_cpu
    if not (on_host and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    data = tensor_bytes(tensor).tobytes() if tensor.numel() else b""
    return "tensor", dtype.name, tuple(tensor.shape), on_host, data


def _is_constant(value: Any) -> bool:
    is_function = inspect.isfunction(value) and not value.__closure__
    return is_function or isinstance(value, (type, enum.Enum, torch.dtype))


def _name_of(constant: Any) -> str:
    if isinstance(constant, (enum.Enum, torch.dtype)):
        return f"{type(constant).__qualname__}:{constant}"
    return str(constant.__qualname__)


def _holds_only_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and _is_plain_class(type(value))


def _is_plain_class(kind: Any) -> bool:
    """Its instances keep all that they hold in their `__dict__`, and own no resource."""
    if kind is types.SimpleNamespace:
        return True
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_special = has_slots or hasattr(kind, "__del__") or issubclass(kind, torch.nn.Module)
    return kind.__new__ is object.__new__ and not is_special


def _object_of(
    kind: Any, names: list[str], keys: list[Any], items: list[Any], attributes: list[Any]
) -> Any:
    """Neither the constructor runs, nor any other code of a plain class."""
    if not (issubclass(kind, dict) or _is_plain_class(kind)):
        raise ValueError(f"a {kind.__name__} cannot be state")
    value = kind.__new__(kind)
    for key, item in zip(keys, items):
        value[key] = item
    for name, attribute in zip(names, attributes):
        if isinstance(value, collections.defaultdict) and name == "default_factory":
            value.default_factory = attribute
        elif inspect.isroutine(getattr(kind, name, None)):
            raise ValueError(f"an attribute would hide a method of {kind.__name__}")
        else:
            vars(value)[name] = attribute
    return value
