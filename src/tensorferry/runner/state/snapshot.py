"""Saves some places, finds what has changed in them, and puts them back."""

from __future__ import annotations

import contextvars
import itertools
import operator
import random
import tempfile
import types
from collections.abc import Callable, Collection, Iterable
from typing import IO, Any, Literal, Protocol

import numpy as np
import torch

from tensorferry.runner.state.reach import (
    CONTAINERS,
    PLAIN,
    Key,
    Place,
    is_absent,
    member_of,
    slots_of,
)
from tensorferry.wire.memory import as_octets

# Larger tensors are probably weights, and too costly to copy. Only a checksum of each is saved.
_MAX_PARAMETER_BYTES = 2**20
_MAX_BUFFER_BYTES = 2**26
_CHECKSUM_WORDS = 1021  # a prime, so that the checksum also changes when the contents shift
_QUICK_BYTES = 2**16

Depth = Literal["quick", "usual", "complete"]
_Read = Callable[[Any], Any]
_Write = Callable[[Any, Any], Any]


class State:
    """A snapshot. Everything is restored in place, as compiled code may hold a reference to it.

    A "complete" one also saves large tensors, in a temporary file. A "quick" one is cheap enough to
    check for each request: it trusts torch to count the writes to parameters and large tensors.
    """

    def __init__(
        self, places: Iterable[Place], depth: Depth = "usual", ignored: Collection[Key] = ()
    ) -> None:
        file = tempfile.TemporaryFile() if depth == "complete" else None  # noqa: SIM115
        self._parts = [
            part
            for place in places
            if place.key not in ignored
            for part in _parts_of(place, depth, file, ignored)
        ]

    def changes(self) -> list[str]:
        """The labels of what differs from the snapshot."""
        return list(dict.fromkeys(label for part in self._parts for label in part.changes()))

    @torch.inference_mode()
    def restore(self, *, partly: bool = False) -> bool:
        """Returns False if a change cannot be undone. The others then stay too, unless `partly`.

        A model may set itself up on its first call, as by merging weights and noting that it has.
        Undoing only a part of that would break it.
        """
        changed = [part for part in self._parts if part.changes()]
        is_possible = all(part.can_restore for part in changed)
        if changed and (is_possible or partly):
            # A member that has been replaced by a copy of its changed self looks unchanged.
            members = [part for part in self._parts if isinstance(part, _Members)]
            for part in dict.fromkeys([*changed, *members]):
                if part.can_restore:
                    part.restore()
        return is_possible


class _Part(Protocol):
    can_restore: bool

    def changes(self) -> list[str]: ...
    def restore(self) -> None: ...


def _parts_of(
    place: Place, depth: Depth, file: IO[bytes] | None, ignored: Collection[Key]
) -> Iterable[_Part]:
    label, holder, name = place
    if name is not None or isinstance(holder, (dict, type)):
        yield _Members(place, {name for holder_id, name in ignored if holder_id == id(holder)})
    elif isinstance(holder, torch.Tensor):
        yield _Tensor(label, holder, depth, file)
    elif isinstance(holder, np.ndarray):
        if holder.flags.writeable and (tensor := _as_tensor(holder)) is not None:
            yield _Tensor(label, tensor, depth, file, counts_writes=False)
        elif holder.flags.writeable:
            yield _Value(label, holder, np.copy, np.copyto)
    elif accessors := next((a for kind, a in _ACCESSORS.items() if isinstance(holder, kind)), None):
        yield _Value(label, holder, *accessors)
    else:
        yield _Slots(label, holder)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


# How to read and write the contents of objects that do not keep them in attributes.
_ACCESSORS: dict[Any, tuple[_Read, _Write | None]] = {
    CONTAINERS: (list, _refill),
    bytearray: (bytes, _refill),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.SystemRandom: (id, None),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda r: r.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: (lambda bits: bits.state, lambda b, state: setattr(b, "state", state)),
    contextvars.ContextVar: (lambda variable: variable.get(None), contextvars.ContextVar.set),
    itertools.count: (repr, None),
}


class _Value:
    def __init__(self, label: str, holder: Any, read: _Read, write: _Write | None) -> None:
        self._label = label
        self._holder = holder
        self._read = read
        self._write = write
        self._saved = read(holder)
        self.can_restore = write is not None

    def changes(self) -> list[str]:
        return [] if _alike(self._saved, self._read(self._holder)) else [self._label]

    def restore(self) -> None:
        assert self._write
        self._write(self._holder, self._saved)


class _Members:
    """One member, or all, of a dict, a class or a closure's cell."""

    can_restore = True

    def __init__(self, place: Place, ignored: Collection[Any]) -> None:
        self._place = place
        self._ignored = ignored
        self._saved = self._read()

    def changes(self) -> list[str]:
        changed = _differing(self._saved, self._read())
        if self._place.name is not None:
            return [self._place.label] if changed else []
        label = self._place.label
        return [f"{label}.{key}" if _is_name(key) else label for key in changed]

    def restore(self) -> None:
        holder = self._place.holder
        for key in _differing(self._saved, self._read(), operator.is_):
            if isinstance(holder, dict) and key in self._saved:
                holder[key] = self._saved[key]
            elif isinstance(holder, dict):
                del holder[key]
            elif key in self._saved:
                setattr(holder, key, self._saved[key])
            else:
                delattr(holder, key)
        # Order matters, as among a Sequential's layers.
        is_whole = self._place.name is None and isinstance(holder, dict) and not self._ignored
        if is_whole and [*holder] != [*self._saved]:
            holder.clear()
            for key, item in self._saved.items():
                holder[key] = item

    def _read(self) -> dict[Any, Any]:
        _, holder, name = self._place
        if name is None:
            members = dict(vars(holder) if isinstance(holder, type) else dict.items(holder))
            for key in self._ignored:
                members.pop(key, None)
            return members
        member = member_of(holder, name)
        return {} if is_absent(member) else {name: member}


class _Slots:
    """An object's class, and the attributes that it does not keep in its `__dict__`."""

    can_restore = True

    def __init__(self, label: str, holder: Any) -> None:
        self._label = label
        self._holder = holder
        self._saved = self._read()

    def changes(self) -> list[str]:
        return [f"{self._label}.{name}" for name in _differing(self._saved, self._read())]

    def restore(self) -> None:
        for name in _differing(self._saved, self._read()):
            if name in self._saved:
                setattr(self._holder, name, self._saved[name])
            else:
                delattr(self._holder, name)

    def _read(self) -> dict[str, Any]:
        return {"__class__": type(self._holder), **slots_of(self._holder)}


class _Tensor:
    def __init__(
        self,
        label: str,
        tensor: torch.Tensor,
        depth: Depth,
        file: IO[bytes] | None,
        *,
        counts_writes: bool = True,
    ) -> None:
        self._label = label
        self._tensor = tensor
        self._is_quick = depth == "quick"
        self._counts_writes = counts_writes and not tensor.is_inference()
        self._is_parameter = isinstance(tensor, torch.nn.Parameter)
        self._saved = self._summary()
        self.can_restore = False
        if not _is_dense(tensor):
            return
        self._memory = tensor.data  # the tensor itself may be given other memory
        self._copy: torch.Tensor | None = None
        self._file = file
        limit = _MAX_PARAMETER_BYTES if self._is_parameter else _MAX_BUFFER_BYTES
        if tensor.nbytes <= limit and not (self._is_quick and self._is_parameter):
            self._copy = tensor.detach().to("cpu", copy=True)
        elif file:
            self._offset = file.tell()
            file.write(as_octets(tensor).cpu().numpy().data)
        self.can_restore = self._copy is not None or file is not None

    def changes(self) -> list[str]:
        return [] if _alike(self._saved, self._summary()) else [self._label]

    def restore(self) -> None:
        saved = self._copy
        if saved is None:
            assert self._file
            saved = torch.empty(self._memory.shape, dtype=self._memory.dtype, device="cpu")
            self._file.seek(self._offset)
            self._file.readinto(as_octets(saved).numpy().data)  # type: ignore[attr-defined]
        if not same_bits(self._memory.cpu(), saved):
            self._memory.copy_(saved)
        self._tensor.data = self._memory
        self._saved = self._summary()

    def _summary(self) -> list[Any]:
        tensor = self._tensor
        writes = tensor._version if self._counts_writes else None
        if not _is_dense(tensor):
            return [writes]
        summary = [writes, tensor.data_ptr(), tensor.dtype, tensor.shape]
        if not self._is_quick:
            return [*summary, _checksum(as_octets(tensor))]
        if self._counts_writes and (self._is_parameter or tensor.nbytes > _QUICK_BYTES):
            return summary
        octets = as_octets(tensor)
        return [*summary, octets[:: len(octets) // _QUICK_BYTES | 1].clone()]


def _checksum(octets: torch.Tensor) -> list[torch.Tensor]:
    """Takes about as long as one read of the tensor, on its own device."""
    start = -octets.storage_offset() % 8
    rows = max(len(octets) - start, 0) // (8 * _CHECKSUM_WORDS)
    if not rows:
        return [octets.clone()]
    end = start + rows * 8 * _CHECKSUM_WORDS
    sums = octets[start:end].view(torch.int64).view(rows, -1).sum(0)
    return [octets[:start].clone(), sums, octets[end:].clone()]


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor | None:
    try:
        return torch.from_numpy(array)
    except (ValueError, TypeError):  # torch cannot view every array
        return None


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and not (value.is_meta or value.is_quantized or value.is_nested)


def _is_name(key: object) -> bool:
    """A key of any other kind may be a caller's data, which must stay out of messages."""
    return isinstance(key, str) and key.isidentifier()


def _differing(
    saved: dict[Any, Any], now: dict[Any, Any], same: Callable[[Any, Any], bool] | None = None
) -> list[Any]:
    same = same or _alike
    if len(saved) == len(now) and _are_same(saved, now) and _are_same(saved.values(), now.values()):
        return []
    return [k for k in saved | now if k not in saved or k not in now or not same(saved[k], now[k])]


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(map(operator.is_, first, second))


def _alike(first: Any, second: Any) -> bool:
    """Compare by value, so that recomputing an attribute to the same result is not a change."""
    if first is second:
        return True
    if _is_dense(first) and _is_dense(second):
        return first.device == second.device and same_bits(first, second)
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return not _differing(first, second)
    if isinstance(first, (*CONTAINERS, tuple)):
        same_length = len(first) == len(second)
        return same_length and (_are_same(first, second) or all(map(_alike, first, second)))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return isinstance(first, (*PLAIN, types.MethodType)) and bool(first == second)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare two tensors bit for bit, so that NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(_as_bytes(first), _as_bytes(second))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return as_octets(tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense())
