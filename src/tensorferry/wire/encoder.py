"""Value to message, with one copy.

A `Message` is first only a plan: its size is known before anything is copied, so a handler can
refuse one that is too large, and each array then goes straight to its place.
"""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry.errors import EncodeError, quoted
from tensorferry.wire.dtypes import BY_NAME, DType, dtype_name, from_torch
from tensorferry.wire.header import MAX_RANK, Entry, has_strides, write_header
from tensorferry.wire.memory import (
    copy_bytes,
    prefer_huge_pages,
    tensor_bytes,
)
from tensorferry.wire.structure import Flattened
from tensorferry.wire.tensors import Array, is_plain_tensor, is_tensor, own_copy

_MAX_PIECES = 16
_HUGE_BYTES = 2**25  # from here, malloc always gives fresh pages
_FROM_NUMPY = {np.dtype(code): BY_NAME[np.dtype(code).name] for code in "?bBhHiIlLqQefdF"}
_DTYPE_HINTS = {
    "complex128": "convert it to complex64, or send its real and imaginary parts as float64",
    "object": "send a list, with .tolist()",
    "str": "send a list of str, with .tolist()",
    "bytes": "send a list of bytes, with .tolist()",
    "datetime": "send its int64 view",
    "timedelta": "send its int64 view",
    "void": "send a dict of its fields",
}


def encode(value: object) -> bytes:
    """The value as a message: a safetensors buffer that also records its structure.

    A value is a tensor, a NumPy array, bytes, str, None, a bool, int or float, or a dict, list
    or tuple of values. Anything else raises `EncodeError`.
    """
    return Message(value).to_bytes()


class Message:
    """A value, laid out and ready to be written. `call` holds a request's options."""

    def __init__(self, value: object, call: dict[str, Any] | None = None) -> None:
        flat = Flattened(value)
        typed = [(name, array, _dtype_of(name, array)) for name, array in flat.arrays.items()]
        # Holes are not allowed, so only this order keeps every tensor aligned.
        typed.sort(key=lambda item: -item[2].width)

        self._entries: dict[str, Entry] = {}
        self._filled: list[tuple[Array, Entry]] = []
        self.data_size = 0
        for name, array, dtype in typed:
            start, shape = self.data_size, tuple(array.shape)
            self.data_size += math.prod(shape) * dtype.width
            entry = self._entries[name] = Entry(dtype, shape, start, self.data_size)
            if entry.stop > start:
                self._filled.append((array, entry))
            elif not has_strides(shape, dtype):
                raise EncodeError(f"{quoted(name)} is empty, but its other sizes are too large")
        self._tree = flat.tree
        self.set_call(call)

    def set_call(self, call: dict[str, Any] | None) -> None:
        self._fields = {"value": self._tree, "call": call} if call else {"value": self._tree}
        self._header = b""

    @property
    def header(self) -> bytes:
        self._header = self._header or write_header(self._entries, self._fields)
        return self._header

    @property
    def size(self) -> int:
        return len(self.header) + self.data_size

    def detach(self) -> None:
        """Copy the arrays, so that the message outlasts changes to them."""
        self.move_arrays(own_copy)

    def pieces(self) -> list[memoryview]:
        """The message's bytes, valid while it lives: the arrays' own, if they are few and dense."""
        dense = [_dense_bytes(array) for array, _ in self._filled[: _MAX_PIECES + 1]]
        found = [piece for piece in dense if piece is not None]
        if len(found) == len(self._filled) <= _MAX_PIECES:
            return [memoryview(self.header), *found]
        return [memoryview(self.to_bytes())]

    def move_arrays(self, move: Callable[[Array], Array]) -> None:
        """Replace each array with an equal one that lives elsewhere."""
        self._filled = [(move(array), entry) for array, entry in self._filled]

    def to_bytes(self, prefix: bytes = b"") -> bytes:
        """The message, after a prefix whose length is a multiple of 8."""
        pieces = [_dense_bytes(array) for array, _ in self._filled]
        is_huge = self.data_size >= _HUGE_BYTES
        if not is_huge and all(piece is not None for piece in pieces):
            return b"".join([prefix, self.header, *pieces])  # type: ignore[list-item]
        # BytesIO lends its memory to be filled, then hands it over as bytes without a copy.
        stream = io.BytesIO(bytes(len(prefix) + self.size))
        with stream.getbuffer() as view:
            if is_huge:
                prefer_huge_pages(view)
            view[: len(prefix)] = prefix
            self.write_into(view[len(prefix) :])
        return stream.getvalue()

    def write_into(self, target: memoryview) -> None:
        """Write the message at the start of memory that is aligned to 8 bytes."""
        target[: len(self.header)] = self.header
        data = target[len(self.header) : self.size]
        for array, entry in self._filled:
            place, dense = data[entry.start : entry.stop], _dense_bytes(array)
            if dense is not None:
                copy_bytes(place, dense)
            else:
                _gather(place, array)


def _gather(target: memoryview, array: Array) -> None:
    """Copy an array that is strided, big-endian or on a device."""
    if is_tensor(array):
        import torch

        torch.frombuffer(target, dtype=array.dtype).view(array.shape).copy_(array.detach())
    else:
        np.frombuffer(target, array.dtype.newbyteorder("<")).reshape(array.shape)[...] = array


def _dense_bytes(array: Array) -> memoryview | None:
    """The array's memory, if it already holds just what goes on the wire."""
    if is_plain_tensor(array):
        if array.is_cpu and array.is_contiguous() and not (array.is_conj() or array.is_neg()):
            return tensor_bytes(array)
    elif type(array) is np.ndarray and array.dtype in _FROM_NUMPY and array.flags.c_contiguous:
        return array.data.cast("B")
    return None


def _dtype_of(name: str, array: Array) -> DType:
    """The array's wire dtype. Refuses an array that cannot be sent."""
    if problem := _obstacle(array):
        raise EncodeError(f"{quoted(name)} {problem}")
    if is_tensor(array):
        dtype = from_torch(array.dtype)
    else:
        dtype = _FROM_NUMPY.get(array.dtype) or BY_NAME.get(array.dtype.name)
    if dtype is None:
        kind = dtype_name(array.dtype) if is_tensor(array) else array.dtype.name
        hints = (hint for start, hint in _DTYPE_HINTS.items() if kind.startswith(start))
        hint = next(hints, f"convert it to one of {', '.join(BY_NAME)}")
        raise EncodeError(f"{quoted(name)} has dtype {kind}, which cannot be sent; {hint}")
    return dtype


def _obstacle(array: Array) -> str | None:
    if is_tensor(array) and (problem := _tensor_obstacle(array)):
        return problem
    if isinstance(array, np.ma.MaskedArray):
        return "is a masked array; send its .filled() and its .mask"
    if array.ndim > MAX_RANK:
        return f"has rank {array.ndim}, over the limit of {MAX_RANK}; merge some axes"
    return None


def _tensor_obstacle(tensor: Any) -> str | None:
    import torch

    if type(tensor) is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
        return "is a lazy parameter that has no data yet"
    if tensor.is_nested:
        return "is a nested tensor; send the list that .unbind() gives"
    if tensor.layout is not torch.strided:
        return f"has layout {tensor.layout}; send its .to_dense(), or its indices and values"
    if tensor.is_quantized:
        return "is quantized; send its .dequantize(), or its .int_repr() and scale"
    if tensor.is_meta:
        return "is on the meta device, so it has no data"
    if isinstance(tensor, torch.masked.MaskedTensor):
        return "is a masked tensor; send its .get_data() and its .get_mask()"
    try:
        ordinary = tensor.is_cpu or tensor.is_cuda
        if not ordinary or not tensor.numel() or tensor.untyped_storage().data_ptr():
            return None
    except (RuntimeError, NotImplementedError):
        pass
    return "has no memory of its own: it wraps other tensors, or was freed; send a plain tensor"
