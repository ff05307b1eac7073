"""A value that `torch.save` wrote, in the zip or the legacy format, if it holds only tensors.

A model's weights are trusted as its code is, and go through `checkpoints`. These need not be.
"""

import io
import math
from collections.abc import Callable
from typing import Any

import torch

from tensorferry.errors import DecodeError, quoted
from tensorferry.files.pickles import DICT, Call, Name, Stored, describe_pickle
from tensorferry.files.zips import Zip
from tensorferry.interop.arrays import tensor_from
from tensorferry.interop.bounds import Budget, checked_shape
from tensorferry.wire.header import MAX_NESTING
from tensorferry.wire.dtypes import DTYPES, to_torch

_DTYPES = {str(dtype): dtype for dtype in (*map(to_torch, DTYPES), torch.complex128)}
_STORAGES = {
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
}
_SCALARS = (type(None), bool, int, float, str, bytes)
_REBUILD = "torch._utils._rebuild_"

Fetch = Callable[[str], bytes]  # a storage by its key


def read_saved(data: bytes, budget: Budget) -> Any:
    file = io.BytesIO(data)
    tree, fetch = _open_zip(file, budget) if data.startswith(b"PK") else _open_legacy(file, budget)
    return _Builder(fetch, budget).value(tree, 0)


def write_saved(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _open_zip(file: io.BytesIO, budget: Budget) -> tuple[Any, Fetch]:
    unpacked = Budget.for_inflating(file.seek(0, io.SEEK_END))
    archive = Zip(file)
    folder = next((name for name in archive.sizes if name.endswith("/data.pkl")), "/data.pkl")[:-8]
    order = folder + "byteorder"
    if order in archive.sizes and archive.read(order, unpacked) != b"little":
        raise DecodeError("expected little-endian tensors; load and save the file on this machine")
    tree = describe_pickle(io.BytesIO(archive.read(folder + "data.pkl", unpacked)), budget)
    return tree, lambda key: archive.read(f"{folder}data/{key}", unpacked)


def _open_legacy(file: io.BytesIO, budget: Budget) -> tuple[Any, Fetch]:
    """Five pickles, and then each storage as a count of elements and their bytes."""
    for _ in ("magic number", "version", "the machine's sizes"):
        describe_pickle(file, budget)
    references: list[Stored] = []
    tree, keys = describe_pickle(file, budget, references), describe_pickle(file, budget)
    dtypes = dict(map(_storage_of, references))
    if type(keys) is not list or not all(type(key) is str and key in dtypes for key in keys):
        raise _damaged("its list of storages")
    storages = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        storages[key] = file.read(min(size, 2**62))
        if len(storages[key]) < size:
            raise DecodeError(
                f"the file is cut short: expected {size:,} bytes for a storage, "
                f"got {len(storages[key]):,}"
            )
    return tree, lambda key: storages.get(key, b"")


def _storage_of(node: Any) -> tuple[str, torch.dtype]:
    match node:
        case Stored(
            ("storage", Name(kind), str(key), _, _) | ("storage", Name(kind), str(key), _, _, None)
        ):
            if kind not in _STORAGES:
                raise _not_plain(kind)
            return key, _STORAGES[kind]
    raise _damaged("a tensor's storage")


class _Builder:
    def __init__(self, fetch: Fetch, budget: Budget) -> None:
        self._fetch = fetch
        self._budget = budget
        self._storages: dict[str, bytes] = {}

    def value(self, node: Any, depth: int) -> Any:
        # A pickle can repeat a part, or hold itself, so each visit is paid for.
        self._budget.take_items()
        if depth > MAX_NESTING:
            raise DecodeError(f"the value is nested past {MAX_NESTING} levels, or holds itself")
        if type(node) in _SCALARS:
            size = node.bit_length() // 8 if type(node) is int else 0
            self._budget.take_bytes(len(node) if isinstance(node, str | bytes) else size)
            return node
        if type(node) in (list, tuple):
            return type(node)([self.value(item, depth + 1) for item in node])
        match node:
            case Call(function=Name(path), arguments=arguments) if _are_few(arguments):
                if path in (DICT.path, "collections.OrderedDict") and not arguments:
                    return self._dict(node.items, depth + 1)
                return self._call(path, arguments, depth + 1)
            case Name(path) | Call(function=Name(path) | Call(function=Name(path))):
                raise _not_plain(path)
        raise _damaged("a part of the value")

    def _dict(self, items: list[Any], depth: int) -> dict[Any, Any]:
        keys = [self.value(key, depth) for key in items[::2]]
        # Past 2**60, numbers can be chosen so that their hashes all collide.
        is_plain = all(
            type(k) in _SCALARS and not (type(k) is int and abs(k) > 2**60) for k in keys
        )
        if len(items) % 2 or not is_plain or len(set(keys)) < len(keys):
            raise DecodeError("expected a dict's keys to be distinct strings or small numbers")
        return {key: self.value(item, depth) for key, item in zip(keys, items[1::2], strict=True)}

    def _call(self, path: str, arguments: tuple[Any, ...], depth: int) -> Any:
        match path.removeprefix(_REBUILD), arguments:
            case "tensor_v2", (stored, offset, shape, strides, _, _, *flags):
                return self._tensor(stored, None, offset, shape, strides, flags)
            case "tensor_v3", (stored, offset, shape, strides, _, _, Name(dtype), *flags):
                if dtype not in _DTYPES:
                    raise _not_plain(dtype)
                return self._tensor(stored, _DTYPES[dtype], offset, shape, strides, flags)
            case "parameter" | "parameter_with_state" | "torch.Size", (inner, *_):
                return self.value(inner, depth)
            case "torch._tensor._rebuild_from_type_v2", (function, Name("torch.Tensor"), inner, _):
                return self.value(Call(function, inner), depth)
            case "_codecs.encode", (str(text), "latin1"):  # how protocol 2 spells bytes
                self._budget.take_bytes(len(text))
                try:
                    return text.encode("latin-1")
                except UnicodeEncodeError:
                    raise _damaged("a string of bytes") from None
            case "__builtin__.bytes", ():
                return b""
        raise _not_plain(path)

    def _tensor(
        self,
        stored: Any,
        dtype: torch.dtype | None,
        offset: Any,
        shape: Any,
        strides: Any,
        flags: list[Any],
    ) -> torch.Tensor:
        key, stored_dtype = _storage_of(stored)
        dtype = dtype or stored_dtype
        if key not in self._storages:
            self._storages[key] = self._fetch(key)
        if not all(map(_are_sizes, ((offset,), shape, strides))) or len(shape) != len(strides):
            raise _damaged("a tensor's layout")
        shape = checked_shape(shape)
        count, width = math.prod(shape), dtype.itemsize
        if not count:
            return tensor_from(memoryview(b""), dtype, shape, self._budget)

        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        octets = memoryview(self._storages[key])[offset * width : (offset + span) * width]
        if len(octets) < span * width:
            raise DecodeError(
                f"expected a storage of {(offset + span) * width:,} bytes for a tensor, "
                f"got {len(self._storages[key]):,}"
            )
        self._budget.take_bytes(max(count - span, 0) * width)  # a stride of 0 repeats elements
        steps = [stride if size > 1 else 1 for size, stride in zip(shape, strides, strict=True)]
        tensor = tensor_from(octets, dtype, (span,), self._budget).as_strided(shape, steps)
        lazy = self.value(flags[0], MAX_NESTING - 1) if flags else None
        if isinstance(lazy, dict) and lazy.get("conj") is True:
            tensor = tensor.conj().resolve_conj()
        if isinstance(lazy, dict) and lazy.get("neg") is True:
            if width == 1 or not dtype.is_signed:
                raise _damaged("a negated view")
            tensor = -tensor
        return tensor.contiguous()


def _are_few(arguments: Any) -> bool:
    return type(arguments) is tuple and len(arguments) <= 8


def _are_sizes(node: Any) -> bool:
    return type(node) is tuple and all(type(n) is int and 0 <= n < 2**63 for n in node)


def _not_plain(path: str) -> DecodeError:
    return DecodeError(
        f"expected dense tensors in dicts, lists and tuples, got a pickle of {quoted(path)}, which "
        "is never run here; save plain tensors, or a model's state_dict()"
    )


def _damaged(part: str) -> DecodeError:
    return DecodeError(f"the torch.save file is damaged: {part} is malformed; save it again")
