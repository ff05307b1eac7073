"""The parts of a snapshot: how each kind of object is saved, compared and put back."""

from __future__ import annotations

import array
import contextvars
import io
import operator
import queue
import random
import threading
import types
from collections.abc import Callable, Collection, Iterable
from multiprocessing.sharedctypes import SynchronizedBase
from typing import IO, Any, Literal, Protocol

import numpy as np
import torch

from tensorferry.runner.equality import same_bits
from tensorferry.runner.state.reach import (
    ABSENT,
    CACHED_FUNCTION,
    CONTAINERS,
    PLAIN,
    Place,
    member_of,
    slots_of,
    table_digest,
)
from tensorferry.torch_internals import write_count
from tensorferry.wire.memory import as_octets

# Larger tensors are probably weights, and too costly to copy. Only a checksum of each is saved.
_MAX_PARAMETER_BYTES = 2**20
_MAX_BUFFER_BYTES = 2**26
_CHECKSUM_WORDS = 1021  # a prime, so that the checksum also changes when the contents shift
_QUICK_BYTES = 2**16

Depth = Literal["quick", "usual", "complete"]
_Read = Callable[[Any], Any]
_Write = Callable[[Any, Any], Any]


class Part(Protocol):
    can_restore: bool

    def changes(self) -> list[Place]: ...
    def restore(self) -> None: ...


def parts_of(
    place: Place, depth: Depth, file: IO[bytes] | None, ignored: Collection[Any]
) -> Iterable[Part]:
    """`ignored` are the names of members that are left as they are."""
    label, holder, name = place
    if name is not None or isinstance(holder, (dict, type)):
        yield Members(place, ignored)
    elif isinstance(holder, torch.Tensor):
        yield _Tensor(place, holder, depth, file)
    elif isinstance(holder, np.ndarray):
        if holder.flags.writeable and (tensor := _as_tensor(holder)) is not None:
            yield _Tensor(place, tensor, depth, file, counts_writes=False)
        elif holder.flags.writeable:
            yield _Value(label, holder, np.copy, np.copyto)
    elif accessors := next((a for kind, a in _ACCESSORS.items() if isinstance(holder, kind)), None):
        yield _Value(label, holder, *accessors)
    else:
        yield _Slots(label, holder)
    if name is None and table_digest(holder) is not None:
        yield _Value(label, holder, table_digest, None)


def is_plain(place: Place) -> bool:
    """Whether its class and its items are all that its parts save."""
    _, holder, name = place
    special = (type, torch.Tensor, np.ndarray, *(kind for kind in _ACCESSORS if kind != CONTAINERS))
    if name is not None or isinstance(holder, special) or slots_of(holder):
        return False
    return table_digest(holder) is None and not hasattr(type(holder), "__slots__")


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _rewrite(file: io.StringIO | io.BytesIO, saved: tuple[Any, int]) -> None:
    file.seek(0)
    file.truncate()
    file.write(saved[0])
    file.seek(saved[1])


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
    queue.Queue: (lambda q: list(q.queue), lambda q, items: _refill(q.queue, items)),
    queue.SimpleQueue: (queue.SimpleQueue.qsize, None),
    threading.Event: (threading.Event.is_set, lambda e, is_set: e.set() if is_set else e.clear()),
    (io.StringIO, io.BytesIO): (lambda f: f.closed or (f.getvalue(), f.tell()), _rewrite),
    (SynchronizedBase, array.array): (lambda x: bytes(getattr(x, "get_obj", lambda: x)()), None),
    CACHED_FUNCTION: (lambda f: f.cache_info().currsize, lambda f, size: size or f.cache_clear()),
}


class _Value:
    def __init__(self, label: str, holder: Any, read: _Read, write: _Write | None) -> None:
        self._label = label
        self._holder = holder
        self._read = read
        self._write = write
        self._saved = read(holder)
        self.can_restore = write is not None

    def changes(self) -> list[Place]:
        return (
            []
            if _alike(self._saved, self._read(self._holder))
            else [Place(self._label, self._holder)]
        )

    def restore(self) -> None:
        assert self._write
        self._write(self._holder, self._saved)


class Members:
    """One member, or all, of a dict, a class or a closure's cell."""

    can_restore = True

    def __init__(self, place: Place, ignored: Collection[Any]) -> None:
        self._place = place
        self._ignored = ignored
        self._saved = self._read()

    def changes(self) -> list[Place]:
        changed = _differing(self._saved, self._read())
        if self._place.name is not None:
            return [self._place] if changed else []
        label, holder, _ = self._place
        return [Place(f"{label}.{k}" if _is_name(k) else label, holder, k) for k in changed]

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
        return {} if member is ABSENT else {name: member}


class _Slots:
    """An object's class, and the attributes that it does not keep in its `__dict__`."""

    can_restore = True

    def __init__(self, label: str, holder: Any) -> None:
        self._label = label
        self._holder = holder
        self._saved = self._read()

    def changes(self) -> list[Place]:
        return [
            Place(f"{self._label}.{name}", self._holder, name)
            for name in _differing(self._saved, self._read())
        ]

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
        place: Place,
        tensor: torch.Tensor,
        depth: Depth,
        file: IO[bytes] | None,
        *,
        counts_writes: bool = True,
    ) -> None:
        self._place = place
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

    def changes(self) -> list[Place]:
        return [] if _alike(self._saved, self._summary()) else [self._place]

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
        writes = write_count(tensor) if self._counts_writes else None
        if not _is_dense(tensor):
            return [writes]
        summary = [writes, tensor.data_ptr(), tensor.dtype, tensor.shape]
        is_costly = self._is_parameter or tensor.nbytes > _QUICK_BYTES or not tensor.is_cpu
        if self._is_quick and self._counts_writes and is_costly:
            return summary
        return [*summary, _checksum(as_octets(tensor))]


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
