"""Value to message, with one copy.

A `Message` computes its layout and size before it copies anything. So a handler can refuse one
that is too large, and each array is copied straight to its final position.
"""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorferry.errors import EncodeError, quoted
from tensorferry.wire.dtypes import BY_NAME, DType, dtype_name, from_torch
from tensorferry.wire.header import BARE_NAME, MAX_RANK, Entry, has_strides, remember, write_header
from tensorferry.wire.memory import (
    aligned_empty,
    copy_bytes,
    prefer_huge_pages,
    tensor_bytes,
    writable_alias,
)
from tensorferry.wire.structure import Flattened
from tensorferry.wire.tensors import Array, is_plain_tensor, is_tensor, own_copy

_Form = tuple[str, DType, Sequence[int]]  # an array's name, dtype and shape

_BARE_TREE = {"tensor": BARE_NAME}
_MAX_HEADERS_FOR_A_LAYOUT = 64  # each shared memory segment needs its own header
_MAX_PIECES = 16
_HUGE_BYTES = 2**25  # from this size, malloc always maps new pages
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


class _Layout:
    """The offsets of a value's arrays. Cached, as most calls repeat the same dtypes and shapes."""

    plain_header = b""  # without call options, if that has been written

    def __init__(self, tree: Any, forms: Sequence[_Form]) -> None:
        self.tree = tree
        self._headers: dict[str, bytes] = {}
        self.entries: dict[str, Entry] = {}
        self.data_size = 0
        # The format allows no padding, so the widest dtypes go first to keep every tensor aligned.
        for name, dtype, shape in sorted(forms, key=lambda form: -form[1].width):
            if not has_strides(shape, dtype) and 0 in shape:
                raise EncodeError(f"{quoted(name)} is empty, but its other sizes are too large")
            start = self.data_size
            self.data_size += math.prod(shape) * dtype.width
            self.entries[name] = Entry(dtype, tuple(shape), start, self.data_size)
        self.filled = {name: e for name, e in self.entries.items() if e.stop > e.start}

    def header(self, call: dict[str, Any] | None) -> bytes:
        if (header := self._headers.get(key := repr(call))) is None:
            fields = {"value": self.tree, "call": call} if call else {"value": self.tree}
            header = write_header(self.entries, fields)
            remember(self._headers, key, header, len(header), _MAX_HEADERS_FOR_A_LAYOUT)
        return header


_layouts: dict[object, _Layout] = {}


def _layout_of_array(array: Array) -> _Layout:
    layout = _Layout(_BARE_TREE, [(BARE_NAME, _dtype_of(BARE_NAME, array), array.shape)])
    layout.plain_header = layout.header(None)
    remember(_layouts, (array.dtype, array.shape), layout, 0)
    return layout


def _layout_of(flat: Flattened) -> _Layout:
    text = repr(flat.tree)
    forms = [(name, _dtype_of(name, array), array.shape) for name, array in flat.arrays.items()]
    if (layout := _layouts.get(key := (text, *forms))) is None:
        layout = _Layout(flat.tree, forms)
        remember(_layouts, key, layout, len(text))
    return layout


class Message:
    """A value, laid out and ready to be written. `call` holds a request's options."""

    def __init__(self, value: object, call: dict[str, Any] | None = None) -> None:
        # The usual case, which needs no walk. Most calls repeat the same dtype and shape.
        if type(value) is np.ndarray or (is_plain_tensor(value) and not _tensor_obstacle(value)):
            layout = _layouts.get((value.dtype, value.shape)) or _layout_of_array(value)
            self._arrays: list[Array] = [value] if layout.data_size else []
        else:
            flat = Flattened(value)
            layout = _layout_of(flat)
            self._arrays = list(map(flat.arrays.__getitem__, layout.filled))
        self._layout = layout
        self.data_size = layout.data_size
        self._call = call
        self._header = b"" if call else layout.plain_header

    def set_call(self, call: dict[str, Any] | None) -> None:
        self._call = call
        self._header = b""

    @property
    def header(self) -> bytes:
        self._header = self._header or self._layout.header(self._call)
        return self._header

    @property
    def size(self) -> int:
        return len(self._header or self.header) + self.data_size

    def detach(self) -> None:
        """Copy the arrays, so that later writes to them do not change the message."""
        self.move_arrays(own_copy)

    def pieces(self) -> list[memoryview]:
        """Views of the bytes, valid while the message lives. A few dense arrays are not copied."""
        if len(self._arrays) <= _MAX_PIECES:
            header = memoryview(self._header or self.header)
            pieces: list[Any] = [header, *map(_dense_bytes, self._arrays)]
            if all(pieces):
                return pieces
        return [memoryview(self.to_bytes())]

    def parts(self) -> tuple[Any, dict[str, tuple[Entry, memoryview]]]:
        """The value's structure, and each array's bytes. A dense array is not copied."""
        parts = {name: (entry, memoryview(b"")) for name, entry in self._layout.entries.items()}
        for array, (name, entry) in zip(self._arrays, self._layout.filled.items()):
            if (octets := _dense_bytes(array)) is None:
                octets = aligned_empty(entry.stop - entry.start).data
                _gather(octets, array)
            parts[name] = entry, writable_alias(octets, array)
        return self._layout.tree, parts

    def move_arrays(self, move: Callable[[Array], Array]) -> None:
        """Replace each array with an equal one that lives elsewhere."""
        self._arrays = list(map(move, self._arrays))

    def places_in(self, target: memoryview) -> Iterator[memoryview]:
        """Where `write_into` puts each array, in the order of `move_arrays`."""
        data = target[len(self.header) :]
        return (data[entry.start : entry.stop] for entry in self._layout.filled.values())

    def to_bytes(self, prefix: bytes = b"") -> bytes:
        """The message, after a prefix whose length is a multiple of 8."""
        pieces = list(map(_dense_bytes, self._arrays))
        is_huge = self.data_size >= _HUGE_BYTES
        if not is_huge and all(pieces):
            return b"".join([prefix, self._header or self.header, *pieces])  # type: ignore[list-item]
        # A BytesIO can be filled in place, and then returns its memory as bytes without a copy.
        stream = io.BytesIO(bytes(len(prefix) + self.size))
        with stream.getbuffer() as view:
            if is_huge:
                prefer_huge_pages(view)
            view[: len(prefix)] = prefix
            self.write_into(view[len(prefix) :])
        return stream.getvalue()

    def write_into(self, target: memoryview) -> None:
        """Write the message at the start of memory that is aligned to 8 bytes.

        An array that has been moved to its place there is not copied again.
        """
        header = self._header or self.header
        target[: len(header)] = header
        data = target[len(header) :]
        for array, entry in zip(self._arrays, self._layout.filled.values()):
            place = data[entry.start : entry.stop]
            dense = _dense_bytes(array)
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
    """The array's memory, if it can be sent as it is. Otherwise None."""
    if type(array) is np.ndarray and array.flags.c_contiguous:
        if array.dtype in _FROM_NUMPY:
            return array.data.cast("B")
        if array.dtype.isnative:  # from ml_dtypes, whose dtypes memoryview does not support
            return array.reshape(-1).view(np.uint8).data
    elif is_plain_tensor(array) and array.is_cpu and array.is_contiguous():
        return None if array.is_conj() or array.is_neg() else tensor_bytes(array)
    return None


def _dtype_of(name: str, array: Array) -> DType:
    """The array's wire dtype. Refuses an array that cannot be sent."""
    if is_tensor(array):
        problem = _tensor_obstacle(array)
        dtype = from_torch(array.dtype)
    else:
        is_masked = type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)
        problem = "is a masked array; send its .filled() and its .mask" if is_masked else None
        dtype = _FROM_NUMPY.get(array.dtype) or BY_NAME.get(array.dtype.name)
    if problem is None and array.ndim > MAX_RANK:
        problem = f"has rank {array.ndim}, over the limit of {MAX_RANK}; merge some axes"
    if problem:
        raise EncodeError(f"{quoted(name)} {problem}")
    if dtype is None:
        kind = dtype_name(array.dtype) if is_tensor(array) else array.dtype.name
        hints = (hint for start, hint in _DTYPE_HINTS.items() if kind.startswith(start))
        hint = next(hints, f"convert it to one of {', '.join(BY_NAME)}")
        raise EncodeError(f"{quoted(name)} has dtype {kind}, which cannot be sent; {hint}")
    return dtype


def _tensor_obstacle(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            return "is a lazy parameter that has no data yet"
        if isinstance(tensor, torch.masked.MaskedTensor):
            return "is a masked tensor; send its .get_data() and its .get_mask()"
    if tensor.is_nested:
        return "is a nested tensor; send the list that .unbind() gives"
    if tensor.layout is not torch.strided:
        return f"has layout {tensor.layout}; send its .to_dense(), or its indices and values"
    if tensor.is_quantized:
        return "is quantized; send its .dequantize(), or its .int_repr() and scale"
    if not (tensor.is_cpu or tensor.is_cuda):
        return "is on the meta device, so it has no data" if tensor.is_meta else None
    try:
        if tensor.untyped_storage().data_ptr() or not tensor.numel():
            return None
    except (RuntimeError, NotImplementedError):
        if not tensor.numel():
            return None
    return "has no memory of its own: it wraps other tensors, or was freed; send a plain tensor"
