"""One tensor of an Open Inference Protocol body: its JSON entry, and its bytes if it has any."""

from __future__ import annotations

import math
import struct
from typing import Any

import torch

from tensorferry.errors import DecodeError, EncodeError, InvalidInput, quoted, suggestion
from tensorferry.interop import arrays
from tensorferry.interop.arrays import Shape, Strings
from tensorferry.interop.bounds import TENSOR_ITEMS, Budget, checked_shape, shown
from tensorferry.interop.casts import cast_numbers, locator, shown_json
from tensorferry.wire.dtypes import dtype_name

BYTES = "BYTES"
DATATYPES = {
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "UINT16": torch.uint16,
    "UINT32": torch.uint32,
    "UINT64": torch.uint64,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "FP32": torch.float32,
    "FP64": torch.float64,
}
_BY_DTYPE = {dtype: datatype for datatype, dtype in DATATYPES.items()}
_JSON_TYPES: dict[str, tuple[str, set[type]]] = {
    BYTES: ("a string", {str}),
    "BOOL": ("true or false", {bool}),
}
_LENGTH = struct.Struct("<I")


def datatype_of(dtype: torch.dtype) -> str | None:
    """Triton's name for a dtype. float8 is widened to FP32, and complex dtypes give None."""
    is_float8 = dtype_name(dtype).startswith("float8")
    return "FP32" if is_float8 else _BY_DTYPE.get(dtype)


def checked_datatype(datatype: object) -> str:
    if not isinstance(datatype, str) or (datatype not in DATATYPES and datatype != BYTES):
        known = [*DATATYPES, BYTES]
        raise DecodeError(
            f"expected one of the datatypes {', '.join(known)}, got {shown(datatype)}"
            + (suggestion(datatype, known) if isinstance(datatype, str) else "")
        )
    return datatype


def parameters_of(entry: dict[str, Any]) -> dict[str, Any]:
    parameters = entry.get("parameters")
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise DecodeError(f"expected parameters to be an object, got {shown(parameters)}")
    for name in parameters:
        if name.startswith("shared_memory_"):
            raise InvalidInput(
                f"Triton's shared memory ({quoted(name)}) is not supported; "
                "put the data in the body, or use tensorferry.Client, which has its own"
            )
    return parameters


def read_tensor(entry: dict[str, Any], rest: memoryview, budget: Budget) -> tuple[Any, int]:
    """The entry's value, and how many bytes it took from the start of `rest`."""
    size = parameters_of(entry).get("binary_data_size")
    shape = checked_shape(entry.get("shape"))
    datatype = checked_datatype(entry.get("datatype"))
    if entry.get("data") is not None:
        if size is not None:
            raise DecodeError('expected "data" or "binary_data_size", got both')
        return _from_json(entry["data"], datatype, shape, budget), 0

    size = 0 if size is None else size
    if type(size) is not int or not 0 <= size < 2**63:
        raise DecodeError(f"expected a binary_data_size from 0 up, got {shown(size)}")
    if datatype != BYTES:
        arrays.check_byte_count(size, DATATYPES[datatype], shape)
    if size > len(rest):
        hint = "it is cut short" if rest else "no bytes at all were sent for it"
        raise DecodeError(f"expected {size:,} bytes more in the body, got {len(rest):,}; {hint}")
    if datatype == BYTES:
        strings = _read_strings(rest[:size], math.prod(shape), budget)
        return arrays.nest(strings, shape, budget), size
    return arrays.tensor_from(rest[:size], DATATYPES[datatype], shape, budget), size


def write_tensor(
    name: str, array: torch.Tensor | Strings, *, binary: bool
) -> tuple[dict[str, Any], bytes | memoryview]:
    datatype = BYTES
    if isinstance(array, torch.Tensor):
        if (found := datatype_of(array.dtype)) is None:
            raise EncodeError(
                f"Triton has no datatype for {dtype_name(array.dtype)}; use tensorferry's own "
                "format, or for complex numbers, torch.view_as_real"
            )
        datatype = found
        array = array.to(DATATYPES[found])
    entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": list(array.shape)}
    if not binary:
        return entry | {"data": _to_json(array)}, b""
    data: bytes | memoryview
    if isinstance(array, Strings):
        data = b"".join(part for item in array.items for part in (_LENGTH.pack(len(item)), item))
    else:
        data = arrays.raw_bytes(array)
    return entry | {"parameters": {"binary_data_size": len(data)}}, data


def _read_strings(data: memoryview, count: int, budget: Budget) -> list[bytes]:
    budget.take_items(count)
    strings = []
    end = 0
    for index in range(count):
        start = end + _LENGTH.size
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            hint = (
                "each starts with its length, in 4 bytes" if data else "no bytes at all were sent"
            )
            raise DecodeError(
                f"expected {count:,} BYTES elements, got {index:,} in {len(data):,} bytes; {hint}"
            )
        strings.append(data[start:end].tobytes())
    if end != len(data):
        raise DecodeError(
            f"expected {end:,} bytes for {count:,} BYTES elements, got {len(data):,}; "
            "the shape counts strings, not their bytes"
        )
    return strings


def _from_json(data: object, datatype: str, shape: Shape, budget: Budget) -> Any:
    nesting, items = arrays.flatten(data)
    kinds = set(map(type, items))
    if list in kinds:
        raise DecodeError("expected the data's lists to be of equal length, got ragged ones")
    # Lists nested another way would be read in an order that the sender did not mean.
    is_transposed = len(nesting) > 1 and items and _squeezed(nesting) != _squeezed(shape)
    if len(items) != math.prod(shape) or is_transposed:
        raise DecodeError(
            f"expected {math.prod(shape):,} values for shape {list(shape)}, flat or nested that "
            f"way, got {len(items):,}" + (f" nested as {list(nesting)}" if nesting[1:] else "")
        )

    place = locator(None, nesting)
    expected, allowed = _JSON_TYPES.get(datatype, ("a number", {int, float}))
    if not kinds <= allowed:
        index = next(i for i, item in enumerate(items) if type(item) not in allowed)
        raise DecodeError(
            f"{place(index)}: expected {expected} for {datatype}, got {shown_json(items[index])}"
        )
    if datatype == BYTES:
        budget.take_items(len(items))
        try:
            return arrays.nest([item.encode() for item in items], shape, budget)
        except UnicodeEncodeError:
            raise DecodeError("expected Unicode text, got a lone surrogate; use binary") from None
    budget.take_items(4 * TENSOR_ITEMS)  # checking JSON values costs more than making a tensor
    return cast_numbers(items, DATATYPES[datatype], place).view(shape)


def _to_json(array: torch.Tensor | Strings) -> list[Any]:
    if isinstance(array, torch.Tensor):
        return array.resolve_neg().reshape(-1).tolist()
    try:
        return [item.decode() for item in array.items]
    except UnicodeDecodeError:
        raise EncodeError(
            "JSON cannot hold bytes that are not UTF-8; ask for binary_data"
        ) from None


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
