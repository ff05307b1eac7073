"""Reads the structure of a `torch.save` file, in the zip or the legacy format.

Nothing that the pickle names is imported or called. torch's own `weights_only=True` is as safe, but
it refuses pickle protocols 4 and 5, and refuses a whole file for one unknown object.
"""

from __future__ import annotations

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from tensorferry.errors import DecodeError
from tensorferry.interop.bounds import checked_shape
from tensorferry.torch_internals import STATE_DICT_METADATA
from tensorferry.wire.dtypes import dtype_name

QUANTIZED = "torch._utils._rebuild_qtensor"

# Protocol 0 holds a storage's id as the text of a tuple, which torch.load cannot read back.
_TEXT_ID = re.compile(r"\('(storage|module)', <class '([^']+)\.(\w+)'>, (?:'(\w+)')?")


@dataclass(eq=False)
class Storage:
    """A tensor storage. `data` is set last, as the legacy format has it after the pickle."""

    dtype: torch.dtype
    data: bytes | memoryview = b""


@dataclass(eq=False)
class View:
    """Where a tensor lies in a storage."""

    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: Any = None  # whether it is lazily conjugated or negated

    def span(self) -> int:
        """The number of storage elements from the tensor's first element to its last."""
        shape = checked_shape(self.shape)
        if len(self.strides) != len(shape) or min([self.offset, *self.strides]) < 0:
            raise DecodeError("it is damaged: a tensor's layout is malformed; save it again")
        steps = ((size - 1) * int(stride) for size, stride in zip(shape, self.strides))
        return 0 if 0 in shape else 1 + sum(steps)

    def octets(self) -> memoryview:
        width = self.dtype.itemsize
        return memoryview(self.storage.data)[self.offset * width :][: self.span() * width]

    def applied_to(self, elements: torch.Tensor) -> torch.Tensor:
        tensor = elements.as_strided(self.shape, self.strides)
        flags = self.flags or {}
        tensor = tensor.conj().resolve_conj() if flags.get("conj") else tensor
        return -tensor if flags.get("neg") else tensor


@dataclass(eq=False, repr=False)
class Foreign:
    """Stands in for any other class or function, and records what the pickle does with it."""

    path: str
    args: tuple[Any, ...] | None = None  # None if it is only named, not called
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)  # for a subclass of dict

    @property
    def is_module(self) -> bool:
        parts = [self.state, *(self.args or ())]  # an fx graph has its attributes as an argument
        return any(isinstance(part, dict) and "_parameters" in part for part in parts)

    @property
    def contents(self) -> dict[Any, Any]:
        """The parts that may hold weights: a dict's entries, attributes, or a namedtuple's items.

        A pickled module gives none, as its weights mean nothing without its class.
        """
        if self.entries or self.is_module:
            return self.entries
        if isinstance(self.state, dict):
            return self.state
        items = dict(enumerate(self.args or ()))
        is_holder = (
            isinstance(item, dict) or (type(item) is Foreign and item.is_module)
            for item in items.values()
        )
        return items if any(is_holder) else {}

    def __call__(self, *args: Any) -> Foreign:
        return Foreign(self.path, args)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    append = extend = add = __call__


class Saved(NamedTuple):
    tree: Any
    named: set[str]  # the import path of each `Foreign` in the tree
    protocol: int


_STORAGES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt8": torch.qint8,
    "QUInt8": torch.quint8,
    "QInt32": torch.qint32,
    "QUInt4x2": torch.quint4x2,
    "QUInt2x4": torch.quint2x4,
}


def _view(
    stored: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None, flags: Any = None
) -> View:
    storage, start = stored
    return View(storage, dtype or storage.dtype, start + offset, tuple(shape), strides, flags)


def _quantized(stored: Any, offset: Any, shape: Any, strides: Any, scheme: Any, *_: Any) -> Foreign:
    """Keeps the whole storage, as some quantized dtypes pack several values into a byte."""
    storage, _start = stored
    return Foreign(QUANTIZED, (storage, storage.dtype, offset, shape, strides, scheme))


def _reconstructed(kind: Any, _base: Any, entries: Any) -> Foreign:
    """Stands in for copyreg._reconstructor, with which protocols 0 and 1 make an object."""
    items = entries if isinstance(entries, tuple) else ()
    return Foreign(kind.path, items, entries=entries if isinstance(entries, dict) else {})


_STAND_INS: dict[str, Any] = {
    **{f"torch.{dtype_name(d)}": d for d in vars(torch).values() if type(d) is torch.dtype},
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": lambda stored, offset, shape, strides, _, __, flags=None: (
        _view(stored, offset, shape, strides, None, flags)
    ),
    "torch._utils._rebuild_tensor_v3": lambda stored, at, shape, strides, _, __, kind, flags=None: (
        _view(stored, at, shape, strides, kind, flags)
    ),
    QUANTIZED: _quantized,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch.nn.parameter.Parameter": lambda tensor=None, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, subclass, arguments, _: (
        rebuild(*arguments) if getattr(subclass, "path", "") == "torch.Tensor" else subclass
    ),
    "torch.Size": torch.Size,
    "collections.OrderedDict": OrderedDict,
    "builtins.dict": dict,
    "copyreg._reconstructor": _reconstructed,
    "copy_reg._reconstructor": _reconstructed,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 spells bytes
    "builtins.bytes": lambda: b"",
}


# Based on the pure-Python unpickler, as the C one allocates gigabytes for a damaged memo index.
class _Unpickler(pickle._Unpickler):
    proto: int

    def _record_state(self: Any) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if type(target) is Foreign:
            target.state = state
        elif type(target) is OrderedDict and type(state) is dict and STATE_DICT_METADATA in state:
            vars(target)[STATE_DICT_METADATA] = state[STATE_DICT_METADATA]

    def _call_without_keywords(self: Any) -> None:
        self.stack.pop()
        self.load_reduce()

    def _read_bytearray(self: Any) -> None:
        # pickle's own method allocates the declared size before it reads anything.
        size = int.from_bytes(self.read(8), "little")
        self.append(Foreign("builtins.bytearray", (self.read(size),)))

    def _read_text_id(self: Any) -> None:
        if not (found := _TEXT_ID.match(self.readline().decode())):
            raise DecodeError("it is damaged: a storage's id is malformed; save it again")
        kind, module, name, key = found.groups()
        self.append(self.persistent_load((kind, self.find_class(module, name), key, None, None)))

    def _decode_string(self, data: bytes) -> str | bytes:
        """Python 2 had one type for text and bytes."""
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data

    dispatch: ClassVar[Any] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _record_state,
        pickle.NEWOBJ[0]: pickle._Unpickler.dispatch[pickle.REDUCE[0]],
        pickle.NEWOBJ_EX[0]: _call_without_keywords,
        pickle.BYTEARRAY8[0]: _read_bytearray,
        pickle.PERSID[0]: _read_text_id,
    }

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.storages: dict[str, Storage] = {}
        self._named: set[str] = set()

    def saved(self) -> Saved:
        return Saved(self.load(), self._named, self.proto)

    def find_class(self, module: str, name: str) -> Any:
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if path in _STAND_INS:
            return _STAND_INS[path]
        self._named.add(path)
        return Foreign(path)

    def persistent_load(self, pid: Any) -> Any:
        """Returns a storage, and the offset in it at which the tensor's data starts."""
        if pid[0] == "module":  # the legacy format stores a module's class with its source
            return pid[1]
        _, dtype, key, _device, _size, *part = pid
        if not isinstance(dtype, torch.dtype):
            raise DecodeError("it holds a kind of storage that this version of torch lacks")
        start = part[0][1] if any(part) else 0  # before torch 0.4, a storage could view another
        return self.storages.setdefault(key, Storage(dtype)), start


def unpickle_zip(names: Iterable[str], read: Callable[[str], bytes | memoryview]) -> Saved:
    """`read` gives a member's bytes."""
    names = list(names)
    folder = next(name for name in names if name.endswith("/data.pkl")).removesuffix("data.pkl")
    if f"{folder}byteorder" in names and read(f"{folder}byteorder") != b"little":
        raise DecodeError("expected little-endian tensors; load and save the file on this machine")
    unpickler = _Unpickler(io.BytesIO(read(f"{folder}data.pkl")))
    saved = unpickler.saved()
    for key, storage in unpickler.storages.items():
        storage.data = read(f"{folder}data/{key}")
    return saved


def unpickle_legacy(file: Any, data: memoryview) -> Saved:
    """The legacy format has five pickles, then each storage as an element count and its bytes.

    `data` is the whole file, so that storages can be slices of it and not copies.
    """
    for _ in ("magic number", "version", "the machine's sizes"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    saved = unpickler.saved()
    keys = _Unpickler(file).load()
    rest = data[file.tell() :]
    for storage in map(unpickler.storages.__getitem__, keys):
        size = int.from_bytes(rest[:8], "little") * storage.dtype.itemsize
        if len(rest) < 8 + size:
            got = max(len(rest) - 8, 0)
            raise DecodeError(
                f"it is cut short: expected {size:,} bytes for a storage, got {got:,}"
            )
        storage.data = rest[8 : 8 + size]
        rest = rest[8 + size :]
    return saved
