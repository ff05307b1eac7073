"""Saves and restores modules' state, so that examples and trials leave no trace in it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import operator
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from tensorferry.wire.memory import as_octets

# Larger tensors are assumed to be weights, too costly to copy. Only a sample of each is saved.
_MAX_PARAMETER_BYTES, _MAX_BUFFER_BYTES = 2**20, 2**26
_SAMPLE = 1024  # elements of a large tensor
_MAX_ITEMS_SEARCHED = 1024  # for modules, in one container
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
# In these libraries' modules, only tensors and numbers are saved. Other attributes keep track of
# hooks, which are not restored.
_LIBRARIES = ("torch", "transformers")
_PLAIN = (type(None), int, float, str, bytes, np.generic)
_CONTAINERS = (dict, list, set, tuple, collections.deque)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ABSENT = object()


class State:
    """A snapshot of some modules' buffers, small parameters and attributes.

    A model may also set itself up on its first call, by building or fusing layers or merging
    weights. Undoing only a part of that would break the model, so in that case `restore` takes a
    new snapshot instead.
    """

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._roots = list(modules)
        self.is_as_loaded = True
        self._save()

    def changes(self) -> list[str]:
        """The names of the tensors and attributes that differ from the snapshot."""
        return list(dict.fromkeys(name for part in self._parts for name in part.changes()))

    @torch.inference_mode()
    def restore(self) -> None:
        changed = [part for part in self._parts if part.changes()]
        if self._layers() != self._saved_layers or not all(p.can_restore() for p in changed):
            self.is_as_loaded = False
            self._save()
            return
        for part in changed:
            part.restore()

    def _layers(self) -> list[object]:
        return [
            (path, module, type(module), [*dict(module.named_parameters(recurse=False))])
            for root in self._roots
            for path, module in root.named_modules(remove_duplicate=False)
        ]

    def _save(self) -> None:
        self._saved_layers = self._layers()
        self._parts: list[_Part] = []
        self._seen: dict[int, Any] = {}  # holds each value, so that its id cannot be reused
        for number, root in enumerate(self._roots):
            for path, module in root.named_modules(prefix=f"module{number}" if number else ""):
                for name, parameter in module.named_parameters(path, recurse=False):
                    self._add(name, parameter, _MAX_PARAMETER_BYTES)
                self._add_attributes(path, module)

    def _add_attributes(self, path: str, owner: Any) -> None:
        attributes = _Attributes(path, owner)
        self._parts.append(attributes)
        shared = (vars(kind) for kind in type(owner).__mro__ if _is_user_class(kind))
        for name, value in collections.ChainMap(attributes.saved, *map(dict, shared)).items():
            if not name.startswith("__"):
                self._add(f"{path}.{name}".lstrip("."), value)

    def _add(self, name: str, value: Any, max_bytes: int = _MAX_BUFFER_BYTES) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray) and value.flags.writeable and value.dtype.kind in "biuf":
            with contextlib.suppress(ValueError, TypeError):  # torch cannot view every array
                self._parts.append(_Tensor(name, torch.from_numpy(value), max_bytes))
        elif _is_dense(value):
            self._parts.append(_Tensor(name, value, max_bytes))
        elif isinstance(value, _CONTAINERS):
            self._parts.append(_Container(name, value))
            for item in value.values() if isinstance(value, dict) else value:
                self._add(name, item)
        elif _is_data_object(value):
            self._add_attributes(name, value)


class _Part(Protocol):
    """One saved object. It is restored in place, as compiled code may hold a reference to it."""

    def changes(self) -> list[str]: ...
    def can_restore(self) -> bool: ...
    def restore(self) -> None: ...


class _Attributes:
    def __init__(self, path: str, owner: Any) -> None:
        self._path, self._owner = path, owner
        self.saved = _attributes(owner)

    def changes(self) -> list[str]:
        return [f"{self._path}.{name}".lstrip(".") for name in self._changed()]

    def can_restore(self) -> bool:
        return True

    def restore(self) -> None:
        for name in self._changed():
            if name in self.saved:
                setattr(self._owner, name, self.saved[name])
            else:
                delattr(self._owner, name)

    def _changed(self) -> list[str]:
        saved, now = self.saved, _attributes(self._owner)
        return [n for n in saved | now if not _alike(saved.get(n, _ABSENT), now.get(n, _ABSENT))]


class _Container:
    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value, self._items = name, value, _items(value)

    def changes(self) -> list[str]:
        return [] if _all_alike(self._items, _items(self._value)) else [self._name]

    def can_restore(self) -> bool:
        return True

    def restore(self) -> None:
        value, items = self._value, self._items
        value.clear()
        if isinstance(value, dict):
            value.update(dict(zip(items[::2], items[1::2])))
        else:
            (value.update if isinstance(value, set) else value.extend)(items)


class _Tensor:
    def __init__(self, name: str, tensor: torch.Tensor, max_bytes: int) -> None:
        self._name, self._tensor = name, tensor
        self._is_whole, self._device = tensor.nbytes <= max_bytes, tensor.device
        self._saved = self._whole_or_sample().to("cpu", copy=True)

    def changes(self) -> list[str]:
        return [] if same_bits(self._whole_or_sample().cpu(), self._saved) else [self._name]

    def can_restore(self) -> bool:
        is_converted = (
            self._tensor.dtype != self._saved.dtype or self._tensor.device != self._device
        )
        return self._is_whole and not is_converted

    def restore(self) -> None:
        if self._tensor.shape != self._saved.shape:
            self._tensor.resize_(self._saved.shape)
        self._tensor.copy_(self._saved)

    def _whole_or_sample(self) -> torch.Tensor:
        tensor = self._tensor.detach()
        if self._is_whole or not tensor.numel():
            return tensor
        step = tensor.numel() // _SAMPLE | 1  # odd, so that the sample covers many columns
        return tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device))


def modules_in(value: Any, depth: int) -> Iterator[torch.nn.Module]:
    """Find modules in a value, looking into containers, closures and the user's own objects."""
    if isinstance(value, torch.nn.Module):
        yield value
    elif depth and not isinstance(value, _PLAIN):
        for item in _held_by(value):
            yield from modules_in(item, depth - 1)


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, _CONTAINERS):
        return itertools.islice(
            value.values() if isinstance(value, dict) else value, _MAX_ITEMS_SEARCHED
        )
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # a variable that is not yet set
            return [cell.cell_contents for cell in value.__closure__ or ()]
    return vars(value).values() if _is_data_object(value) else ()


def _attributes(owner: Any) -> dict[str, Any]:
    if isinstance(owner, torch.jit.ScriptModule):
        found = dict(torch._C._jit_debug_module_iterators(owner._c)["named_attributes"])  # type: ignore[attr-defined]
    elif isinstance(owner, torch.nn.Module):
        in_library = type(owner).__module__.partition(".")[0] in _LIBRARIES
        found = {n: v for n, v in vars(owner).items() if not in_library or _is_numeric(v)}
        found |= {**owner._parameters, **owner._buffers}
    else:
        found = vars(owner)
    return {
        name: value
        for name, value in found.items()
        if name not in _MODULE_INTERNALS
        and not (callable(value) or isinstance(value, torch.ScriptObject))
    }


def _is_data_object(value: Any) -> bool:
    """Whether this is a dataclass, a namespace or an instance of one of the user's classes.

    Other objects may hold a connection or a thread, which must not be restored.
    """
    is_data = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    is_plain = hasattr(value, "__dict__") and not isinstance(value, (type, torch.nn.Module))
    return is_plain and (is_data or _is_user_class(type(value)))


def _is_user_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None or kind.__module__.startswith("tensorferry"):
        return kind.__module__ == "__main__"
    return "-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


def _is_numeric(value: Any) -> bool:
    return torch.is_tensor(value) or type(value) in (int, float)


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and not (value.is_meta or value.is_quantized or value.is_nested)


def _items(container: Any) -> list[Any]:
    is_dict = isinstance(container, dict)
    return list(itertools.chain.from_iterable(container.items()) if is_dict else container)


def _alike(first: Any, second: Any) -> bool:
    """Compare by value, so that recomputing an attribute to the same result is not a change."""
    if first is second:
        return True
    if _is_dense(first) and _is_dense(second):
        return first.device == second.device and same_bits(first, second)
    if type(first) is not type(second):
        return False
    if isinstance(first, _CONTAINERS):
        return _all_alike(_items(first), _items(second))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return isinstance(first, (*_PLAIN, torch.device)) and bool(first == second)


def _all_alike(first: list[Any], second: list[Any]) -> bool:
    if len(first) != len(second):
        return False
    return all(map(operator.is_, first, second)) or all(map(_alike, first, second))


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare two tensors bit for bit, so that NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(_as_bytes(first), _as_bytes(second))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return as_octets(tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense())
