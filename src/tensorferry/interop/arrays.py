"""What other formats hold: dense tensors, and tensors of strings, which are nested lists here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorferry.errors import DecodeError, EncodeError
from tensorferry.interop.bounds import TENSOR_ITEMS, Budget
from tensorferry.wire.decoder import decode
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.encoder import encode
from tensorferry.wire.header import MAX_RANK
from tensorferry.wire.memory import as_octets, copy_bytes, tensor_bytes

Shape = tuple[int, ...]


class Strings(NamedTuple):
    shape: Shape
    items: list[bytes]


def tensor_from(
    octets: memoryview, dtype: torch.dtype, shape: Shape, budget: Budget
) -> torch.Tensor:
    """A tensor of little-endian bytes. It borrows them if they are writable and aligned."""
    check_byte_count(len(octets), dtype, shape)
    budget.take_items(TENSOR_ITEMS)
    budget.take_bytes(len(octets))
    return tensor_over(octets, dtype, shape)


def tensor_over(octets: memoryview, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    """As `tensor_from`, for bytes that are known to fit the shape."""
    if octets and dtype is torch.bool:  # torch's kernels misbehave on any byte but 0 and 1
        octets = np.minimum(np.frombuffer(octets, np.uint8), 1).data
    if octets and not octets.readonly:
        borrowed = torch.frombuffer(octets, dtype=dtype)
        if not borrowed.data_ptr() % dtype.itemsize:
            return borrowed if len(shape) == 1 else borrowed.view(shape)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if octets:
        copy_bytes(tensor_bytes(tensor), octets)
    return tensor


def check_byte_count(size: int, dtype: torch.dtype, shape: Shape) -> None:
    """Refuse a byte count that does not match the shape, and name the likely mistake."""
    count = math.prod(shape)
    expected = count * dtype.itemsize
    if size == expected:
        return
    kind = "float" if dtype.is_floating_point else "int"
    guesses = {count: "uint8", 2 * count: f"{kind}16", 4 * count: f"{kind}32"}
    guesses[8 * count] = f"{kind}64"
    if not size:
        hint = "no bytes at all were sent, so the data was probably never set"
    elif count and size in guesses:
        ratio = f"1/{expected // size} of" if size < expected else f"{size // expected} times"
        hint = f"that is {ratio} the size, so the data is probably {guesses[size]}; cast it first"
    elif count and not size % expected:
        hint = f"that is {size // expected:,} times the size, so the shape may lack an axis"
    else:
        hint = "check the shape and the dtype against the data"
    raise DecodeError(
        f"expected {expected:,} bytes for {dtype_name(dtype)} {list(shape)}, got {size:,}; {hint}"
    )


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The elements' bytes in row-major order. A contiguous CPU tensor is not copied."""
    if not tensor.numel():
        return memoryview(b"")
    return as_octets(tensor.cpu()).numpy().data.toreadonly()


def flatten(nested: Any) -> tuple[Shape, list[Any]]:
    """The shape of nested lists, as deep as they are regular, and the items at that depth."""
    shape: list[int] = []
    level = [nested]
    while level and len(shape) < MAX_RANK and isinstance(level[0], (list, tuple)):
        if not set(map(type, level)) <= {list, tuple} or len(set(map(len, level))) > 1:
            break
        shape.append(len(level[0]))
        level = list(itertools.chain.from_iterable(level))
    return tuple(shape), level


def count_lists(shape: Shape) -> int:
    """How many nested lists a shape makes. [2**40, 0] has no elements, but very many lists."""
    return sum(math.prod(shape[:axis]) for axis in range(len(shape)))


def nest(items: Sequence[Any], shape: Shape, budget: Budget) -> Any:
    """The reverse of `flatten`."""
    budget.take_items(count_lists(shape))
    for axis in reversed(range(len(shape))):
        size = shape[axis]
        items = [list(items[i * size : (i + 1) * size]) for i in range(math.prod(shape[:axis]))]
    return items[0]


def to_array(value: Any) -> torch.Tensor | Strings:
    """A tensor, bytes, str or number, or regular nested lists of one of these, as one array."""
    shape, items = flatten(value)
    kinds = set(map(type, items))
    if all(issubclass(kind, (bytes, bytearray, str)) for kind in kinds):
        return Strings(shape, [_utf8(item) for item in items])
    if all(issubclass(kind, (torch.Tensor, np.ndarray, np.generic)) for kind in kinds):
        tensors = [_plain_tensor(item) for item in items]
        if not shape:
            return tensors[0]
        if len({(tensor.dtype, tensor.shape, tensor.device) for tensor in tensors}) == 1:
            return torch.stack(tensors).reshape(shape + tensors[0].shape)
        raise EncodeError("expected a list's tensors to share one dtype and shape; name each one")
    if (tensor := tensor_of_numbers(items, kinds)) is not None:
        return tensor.view(shape)
    got = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise EncodeError(
        "expected a tensor, or strings or 64-bit numbers in lists of equal length, "
        f"got {'lists of ' if shape else ''}{got}"
    )


def tensor_of_numbers(items: list[Any], kinds: set[type]) -> torch.Tensor | None:
    """Python's numbers as bool, int64, uint64 or float64, if one of these holds them exactly."""
    dtype: type[np.generic]
    if kinds == {bool}:
        dtype = np.bool_
    elif kinds == {int}:
        low, high = min(items), max(items)
        if low < -(2**63) or high >= (2**63 if low < 0 else 2**64):
            return None
        dtype = np.int64 if high < 2**63 else np.uint64
    elif kinds == {float} or (
        kinds == {int, float} and all(abs(n) <= 2**53 for n in items if type(n) is int)
    ):
        dtype = np.float64
    else:
        return None
    return torch.from_numpy(np.array(items, dtype))


def _plain_tensor(array: torch.Tensor | np.ndarray | np.generic) -> torch.Tensor:
    if (
        type(array) is torch.Tensor
        and array.layout is torch.strided
        and not (array.is_nested or array.is_quantized or array.is_meta)
    ):
        return array.detach()
    # The codec handles unusual layouts, and has errors for those that cannot be sent.
    tensor: torch.Tensor = decode(encode(array))
    return tensor


def _utf8(item: bytes | bytearray | str) -> bytes:
    try:
        return item.encode() if isinstance(item, str) else bytes(item)
    except UnicodeEncodeError:
        raise EncodeError("expected Unicode text, got a lone surrogate; use bytes") from None
