"""TensorFlow's TensorProto, which is what `tf.io.serialize_tensor` writes.

A string tensor is read as nested lists of bytes, or as bytes if it has no axes.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch

from tensorferry.errors import DecodeError, EncodeError, TooLarge
from tensorferry.interop import arrays
from tensorferry.interop.arrays import Shape, Strings
from tensorferry.interop.bounds import MAX_GROWTH_BYTES, TENSOR_ITEMS, Budget, checked_shape
from tensorferry.interop.protobuf import Piece, ProtoFields, integer_field, read_varint, sized_field
from tensorferry.wire.dtypes import dtype_name

# TensorProto's field numbers.
_DTYPE = 1
_SHAPE = 2
_CONTENT = 4
_FLOATS = 5
_DOUBLES = 6
_INTS = 7
_STRINGS = 8
_COMPLEX64 = 9
_INT64S = 10
_BOOLS = 11
_COMPLEX128 = 12
_HALVES = 13
_UINT32S = 16
_UINT64S = 17
_FLOAT8S = 18

_VALUE_FIELDS = (*range(_FLOATS, _HALVES + 1), _UINT32S, _UINT64S, _FLOAT8S)
_FLOAT_WIDTHS = {_FLOATS: 4, _COMPLEX64: 4, _DOUBLES: 8, _COMPLEX128: 8}
_MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own

_STRING = 7
_DTYPES = {  # by TensorFlow's number, each with the field that lists its values
    1: (torch.float32, _FLOATS),
    2: (torch.float64, _DOUBLES),
    3: (torch.int32, _INTS),
    4: (torch.uint8, _INTS),
    5: (torch.int16, _INTS),
    6: (torch.int8, _INTS),
    8: (torch.complex64, _COMPLEX64),
    9: (torch.int64, _INT64S),
    10: (torch.bool, _BOOLS),
    14: (torch.bfloat16, _HALVES),
    17: (torch.uint16, _INTS),
    18: (torch.complex128, _COMPLEX128),
    19: (torch.float16, _HALVES),
    22: (torch.uint32, _UINT32S),
    23: (torch.uint64, _UINT64S),
    24: (torch.float8_e5m2, _FLOAT8S),
    25: (torch.float8_e4m3fn, _FLOAT8S),
    26: (torch.float8_e4m3fnuz, _FLOAT8S),
    28: (torch.float8_e5m2fnuz, _FLOAT8S),
}
_NUMBERS = {dtype: number for number, (dtype, _) in _DTYPES.items()}
_OTHERS = {11: "qint8", 12: "quint8", 13: "qint32", 15: "qint16", 16: "quint16"}
_OTHERS |= {20: "resource", 21: "variant", 27: "float8_e4m3b11fnuz", 29: "int4", 30: "uint4"}


def read_tensor_proto(data: memoryview, max_bytes: int | None = None) -> Any:
    """The tensor, which borrows `data` where that is writable and aligned.

    A few bytes can declare a huge tensor; past `max_bytes` that raises `TooLarge`. The default is
    the size of `data` plus 256 MiB. Any other fault raises `DecodeError`.
    """
    budget = Budget(len(data) + MAX_GROWTH_BYTES if max_bytes is None else max_bytes)
    return tensor_in(ProtoFields(data, budget))


def write_tensor_proto(value: Any) -> bytes:
    """A tensor, or strings or numbers in nested lists. Anything else raises `EncodeError`."""
    return b"".join(tensor_pieces(value))


def tensor_in(proto: ProtoFields) -> Any:
    number = proto.integer(_DTYPE)
    layout = proto.message(_SHAPE)
    budget = proto.budget
    if number != _STRING and number not in _DTYPES:
        raise DecodeError(
            "expected a TensorProto of numbers, bools or strings, got dtype "
            f"{_OTHERS.get(number, number)}; cast it in TensorFlow first"
        )
    if layout.integer(3):
        raise DecodeError("expected a tensor with a shape, got one of unknown rank")
    shape = checked_shape([axis.integer(1) for axis in layout.messages(2)])
    dtype, field = _DTYPES.get(number, (None, _STRINGS))
    content = proto.blob(_CONTENT)
    if not content and field not in proto and any(other in proto for other in _VALUE_FIELDS):
        raise DecodeError(
            f"expected the values of a {dtype_name(dtype) if dtype else 'string'} tensor in "
            f"field {field}, got them in another; it would read as all zeros, so check the dtype"
        )
    if dtype is None:
        return arrays.nest(_strings(proto, shape, budget), shape, budget)
    if content:
        return arrays.tensor_from(content, dtype, shape, budget)
    return _filled(_listed(proto, dtype, field), dtype, shape, budget)


def tensor_pieces(value: Any) -> list[Piece]:
    array = arrays.to_array(value)
    axes = [piece for size in array.shape for piece in sized_field(2, integer_field(1, size))]
    if isinstance(array, Strings):
        number = _STRING
        values = [piece for item in array.items for piece in sized_field(_STRINGS, item)]
    elif array.dtype not in _NUMBERS:
        raise EncodeError(f"TensorFlow has no dtype {dtype_name(array.dtype)}; cast it first")
    elif array.nbytes > _MAX_MESSAGE_BYTES:
        raise TooLarge(f"a TensorProto holds {_MAX_MESSAGE_BYTES:,} bytes, got {array.nbytes:,}")
    else:
        number = _NUMBERS[array.dtype]
        values = sized_field(_CONTENT, arrays.raw_bytes(array)) if array.numel() else []
    return [integer_field(_DTYPE, number), *sized_field(_SHAPE, *axes), *values]


def _listed(proto: ProtoFields, dtype: torch.dtype, field: int) -> memoryview:
    """The dense bytes of the values that are listed one by one."""
    if field in _FLOAT_WIDTHS:
        return proto.fixed(field, _FLOAT_WIDTHS[field])
    if field == _FLOAT8S:
        return proto.blob(field)
    numbers: np.ndarray = proto.varints(field)
    if field == _BOOLS:
        return memoryview((numbers != 0).tobytes())
    if field != _UINT64S:
        numbers = numbers.view(np.int64)
    narrow = numbers.astype("uint16" if field == _HALVES else dtype_name(dtype))  # halves are bits
    if (wrong := narrow != numbers).any():
        raise DecodeError(f"expected values that fit {narrow.dtype}, got {numbers[wrong.argmax()]}")
    return narrow.view(np.uint8).data


def _filled(listed: memoryview, dtype: torch.dtype, shape: Shape, budget: Budget) -> torch.Tensor:
    """With too few values the last one repeats, and with none the tensor is zeros."""
    width = dtype.itemsize
    size = math.prod(shape) * dtype.itemsize
    if len(listed) >= size or len(listed) % width:
        return arrays.tensor_from(listed, dtype, shape, budget)
    budget.take_items(TENSOR_ITEMS)
    budget.take_bytes(size)
    # Fill with unsigned integers of the same width, which is fast and keeps a NaN's payload.
    bits = np.zeros(size // width, f"u{width}" if width <= 8 else "V16")
    if listed:
        given = np.frombuffer(listed, bits.dtype)
        bits[: len(given)] = given
        bits[len(given) :] = given[-1]
    return torch.frombuffer(bits.view(np.uint8).data, dtype=dtype).view(shape)


def _strings(proto: ProtoFields, shape: Shape, budget: Budget) -> list[bytes]:
    count = math.prod(shape)
    content = proto.blob(_CONTENT)
    budget.take_items(count)
    listed = _split_content(content, count) if content else proto.blobs(_STRINGS)
    if len(listed) > count:
        raise DecodeError(f"expected {count:,} strings for {list(shape)}, got {len(listed):,}")
    missing = count - len(listed)
    budget.take_bytes(sum(map(len, listed)) + (missing * len(listed[-1]) if listed else 0))
    strings = [item.tobytes() for item in listed]
    return strings + (strings[-1:] or [b""]) * missing


def _split_content(content: memoryview, count: int) -> list[memoryview]:
    """`tensor_content` holds all of the strings' lengths first, and then their bytes."""
    sizes = []
    start = 0
    for _ in range(count):
        size, start = read_varint(content, start)
        sizes.append(size)
    if start + sum(sizes) != len(content):
        raise DecodeError(
            f"expected {start + sum(sizes):,} bytes for {count:,} strings, got {len(content):,}"
        )
    starts = itertools.accumulate(sizes, initial=start)
    return [content[low : low + size] for low, size in zip(starts, sizes)]
