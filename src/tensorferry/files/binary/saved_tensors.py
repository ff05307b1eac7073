"""A value that `torch.save` wrote, in the zip or the legacy format, if it holds only tensors.

Nothing that the pickle names is imported or called. torch's own `weights_only=True` would do as
much, but it refuses pickle protocols 4 and 5.
"""

import io
import math
import pickle
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from tensorferry.errors import DecodeError, EncodeError, quoted
from tensorferry.files.disk import FileBudget, check_expanded_size, open_zip, parsing, read_members
from tensorferry.interop.arrays import tensor_from
from tensorferry.interop.bounds import checked_shape
from tensorferry.wire.dtypes import DTYPES, to_torch
from tensorferry.wire.trees import map_leaves, walk

_SCALARS = (type(None), bool, int, float, str, bytes)


@dataclass
class _View:
    """Where a tensor lies in a storage. The legacy format has the storages after the pickle."""

    key: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: Any = None  # whether it is lazily conjugated or negated


class _Foreign:
    """Stands in for any other class or function, which is harmless in an attribute that we drop."""

    path = ""

    def __init__(self, *_: Any) -> None:
        pass

    def __call__(self, *_: Any) -> "_Foreign":
        return self

    __setitem__ = append = extend = __call__


_STAND_INS: dict[str, Any] = {
    **{f"torch.{dtype.name}": to_torch(dtype) for dtype in DTYPES},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch._utils._rebuild_tensor_v2": lambda stored, offset, shape, strides, _, __, *flags: _View(
        stored[0], stored[1], offset, shape, strides, *flags
    ),
    "torch._utils._rebuild_tensor_v3": lambda stored, offset, shape, strides, _, __, kind, *flags: (
        _View(stored[0], kind, offset, shape, strides, *flags)
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, subclass, arguments, _: (
        rebuild(*arguments) if subclass.path == "torch.Tensor" else subclass
    ),
    "torch.Size": tuple,
    "collections.OrderedDict": dict,
    "builtins.dict": dict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 spells bytes
    "__builtin__.bytes": lambda: b"",
}


# The one written in Python: in the C one, a damaged memo index allocates gigabytes.
class _Unpickler(pickle._Unpickler):
    def _drop_attributes(self: Any) -> None:
        self.stack.pop()  # such as a state dict's _metadata, which is no part of the value

    def _refuse_bytearray(self) -> None:
        raise _not_plain(bytearray())  # pickle would allocate whatever size it claims

    dispatch: ClassVar[Any] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _drop_attributes,
        pickle.BYTEARRAY8[0]: _refuse_bytearray,
    }

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, encoding="latin-1")
        self.dtypes: dict[str, torch.dtype] = {}  # of the storages, by key

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        return _STAND_INS.get(path) or type("Foreign", (_Foreign,), {"path": path})

    def persistent_load(self, pid: Any) -> tuple[str, torch.dtype]:
        _, dtype, key, _device, _size, *view = pid
        if not isinstance(dtype, torch.dtype) or any(view):
            raise _not_plain(dtype)
        self.dtypes[key] = dtype
        return key, dtype


def read_saved(data: bytes) -> Any:
    with parsing("the torch.save file is damaged"):
        tree, storages = (_read_zip if data.startswith(b"PK") else _read_legacy)(io.BytesIO(data))
        check_expanded_size(tree)
        for path, part in walk(tree):
            if path and type(path[-1]) not in _SCALARS:
                raise DecodeError("expected a dict's keys to be strings or numbers")
            if type(part) not in (*_SCALARS, dict, list, tuple, _View):
                raise _not_plain(part)
        budget = FileBudget()
        return map_leaves(
            tree, lambda _, leaf: _tensor(leaf, storages, budget) if type(leaf) is _View else leaf
        )


def write_saved(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except KeyError as error:  # torch 2.4 cannot save uint16, uint32 or uint64
        raise EncodeError(f"this torch cannot save it ({error}); use safetensors") from None
    return file.getvalue()


def _read_zip(file: io.BytesIO) -> tuple[Any, dict[str, bytes]]:
    archive = open_zip(file)
    members = read_members(archive, archive.namelist())
    folder = next(name for name in members if name.endswith("/data.pkl")).removesuffix("data.pkl")
    if members.get(f"{folder}byteorder", b"little") != b"little":
        raise DecodeError("expected little-endian tensors; load and save the file on this machine")
    unpickler = _Unpickler(io.BytesIO(members[f"{folder}data.pkl"]))
    return unpickler.load(), {key: members[f"{folder}data/{key}"] for key in unpickler.dtypes}


def _read_legacy(file: io.BytesIO) -> tuple[Any, dict[str, bytes]]:
    """Five pickles, and then each storage as a count of elements and their bytes."""
    for _ in ("magic number", "version", "the machine's sizes"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    tree, storages = unpickler.load(), {}
    for key in _Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        storages[key] = file.read(size)
        if (got := len(storages[key])) < size:
            raise DecodeError(
                f"it is cut short: expected {size:,} bytes for a storage, got {got:,}"
            )
    return tree, storages


def _tensor(view: _View, storages: dict[str, bytes], budget: FileBudget) -> torch.Tensor:
    shape, width = checked_shape(view.shape), view.dtype.itemsize
    if len(view.strides) != len(shape) or min([view.offset, *view.strides]) < 0:
        raise DecodeError("it is damaged: a tensor's layout is malformed; save it again")
    count, flags = math.prod(shape), view.flags or {}
    span = 1 + sum((n - 1) * int(step) for n, step in zip(shape, view.strides)) if count else 0
    budget.take_bytes(max(count - span, 0) * width)  # a stride of 0 repeats elements
    octets = memoryview(storages[view.key])[view.offset * width :][: span * width]
    tensor = tensor_from(octets, view.dtype, (span,), budget).as_strided(shape, view.strides)
    tensor = tensor.conj().resolve_conj() if flags.get("conj") else tensor
    return (-tensor if flags.get("neg") else tensor).contiguous()


def _not_plain(part: Any) -> DecodeError:
    name = getattr(part, "path", type(part).__name__)
    return DecodeError(
        f"expected dense tensors in dicts, lists and tuples, got a pickle of {quoted(name)}, which "
        "is never run here; save plain tensors, or a model's state_dict()"
    )
