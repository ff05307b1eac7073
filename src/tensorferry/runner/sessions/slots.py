"""The places in a model or a handler that hold state, and how each is read and written."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
import torch

from tensorferry.runner.state.reach import ABSENT, CONTAINERS, Place, Reach, member_of
from tensorferry.torch_internals import MODULE_TABLES, script_accessors


class Slot(Protocol):
    label: str

    @property
    def get(self) -> Callable[[], Any]:
        """Gives a value that the next `set` leaves as it is."""

    @property
    def set(self) -> Callable[[Any], object]: ...


class Member:
    """A variable or an attribute, which the code assigns to. It may be `ABSENT`."""

    def __init__(self, place: Place) -> None:
        self.label, self._holder, name = place
        self._name = str(name)
        self._is_item = isinstance(self._holder, dict)
        self._is_plain = isinstance(self._holder, (dict, type, types.CellType))

    def get(self) -> Any:
        if self._is_plain:
            return member_of(self._holder, self._name)
        return getattr(self._holder, self._name, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT and self._is_item:
            self._holder.pop(self._name, None)
        elif value is ABSENT:
            with contextlib.suppress(AttributeError):
                delattr(self._holder, self._name)
        elif self._is_item:
            self._holder[self._name] = value
        else:
            setattr(self._holder, self._name, value)


class ScriptMember:
    """An attribute of a TorchScript module."""

    def __init__(self, place: Place) -> None:
        self.label = place.label
        read, write = script_accessors(place.holder)
        self.get = functools.partial(read, place.name)
        self.set = functools.partial(write, place.name)


class Contents:
    """A tensor, an array or a container, which the code changes in place. Others may share it."""

    def __init__(self, place: Place) -> None:
        self.label = place.label
        self.holder = place.holder
        # Views share this memory, so a session that gives the tensor another must not last.
        self._memory: Any = self.holder.data if isinstance(self.holder, torch.Tensor) else None

    def get(self) -> Any:
        if isinstance(self.holder, torch.Tensor):
            return self.holder.detach().clone()
        return copy.copy(self.holder)

    def set(self, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, torch.Tensor):
            memory = self._memory
            fits = value.shape == memory.shape and value.dtype == memory.dtype
            holder.data = memory.copy_(value) if fits else value.clone()
        elif isinstance(holder, np.ndarray):
            np.copyto(holder, value)
        elif isinstance(holder, dict):
            holder.clear()
            for key, item in value.items():
                holder[key] = item
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value)


def slots_for(places: Iterable[Place], reach: Reach) -> tuple[list[Slot], list[Place]]:
    """A slot for each place that can have one, and the places that cannot."""
    namespaces = _namespaces(reach)
    slots: dict[object, Slot] = {}
    others = []
    for place in places:
        label, holder, name = place
        if isinstance(holder, dict) and id(holder) not in namespaces:  # its keys are data too
            whole = reach.places.get((id(holder), None), Place(label, holder))
            slots.setdefault(whole.key, Contents(whole))
        elif isinstance(holder, torch.jit.ScriptModule) and name != "__class__":
            slots.setdefault(place.key, ScriptMember(place))
        elif isinstance(name, str) and name != "__class__":
            slots.setdefault(place.key, Member(place))
        elif name is None and isinstance(
            holder, (torch.Tensor, np.ndarray, bytearray, *CONTAINERS)
        ):
            slots.setdefault(place.key, Contents(place))
        else:
            others.append(place)
    return list(slots.values()), others


def _namespaces(reach: Reach) -> set[int]:
    """The dicts that hold an object's attributes or a module's globals."""
    found = {id(place.holder) for place in reach.places.values() if place.name is not None}
    for value in reach.objects():
        with contextlib.suppress(Exception):  # a proxy may raise when it is looked at
            found.add(id(vars(value)))
    for layer in reach.layers():
        found.update(id(vars(layer).get(table)) for table in MODULE_TABLES)
    return found
