"""NumPy's .npy and .npz. The header is matched as text, where NumPy would evaluate it."""

import io
import math
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorferry.errors import DecodeError, EncodeError, quoted
from tensorferry.files.zips import Zip
from tensorferry.interop import arrays
from tensorferry.interop.arrays import Shape, dtype_name
from tensorferry.interop.bounds import Budget, checked_shape, within

NPY_MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 10_000  # NumPy's own limit
_DESCR = re.compile(rb"""['"]descr['"]: *(?:['"]([^'"]*)['"]|\[)""")
_ORDER = re.compile(rb"""['"]fortran_order['"]: *(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]: *\(((?: *\d{1,20}L?,)* *(?:\d{1,20}L?)?)\)""")
_KNOWN = re.compile(r"[<>|=]?(?:b1|[iu][1248]|f[248]|c8|c16|[SU]\d{1,8})")
_ADVICE = {
    "O": "objects are pickled, and pickles are never read here; save numbers or strings",
    "V": "save each field as an array of its own, and bfloat16 or float8 as safetensors",
}


def read_npy(data: bytes, budget: Budget) -> Any:
    """A tensor, or nested lists if the array holds strings."""
    start = 10 if data[6:7] == b"\x01" else 12
    end = start + int.from_bytes(data[8:start], "little")
    if not data.startswith(NPY_MAGIC) or data[6:7] not in (b"\x01", b"\x02", b"\x03"):
        raise DecodeError(f"expected .npy of version 1 to 3, got the bytes {data[:8].hex(' ')}")
    if end > (most := min(len(data), start + _MAX_HEADER_BYTES)):
        raise DecodeError(f"expected the .npy header to end by byte {most:,}, got {end:,}")
    dtype, shape, is_fortran = _header(data[start:end])
    octets, count = memoryview(data)[end:], math.prod(shape)
    if len(octets) != count * dtype.itemsize:
        raise DecodeError(
            f"expected {count * dtype.itemsize:,} bytes for {dtype.name} {list(shape)}, got "
            f"{len(octets):,}; the file is cut short, or holds more than one array"
        )
    if dtype.kind in "SU":
        return _strings(octets, dtype, shape, is_fortran, budget)
    if dtype.byteorder == ">":
        octets = np.frombuffer(octets, dtype).byteswap().view(np.uint8).data
    tensor = arrays.tensor_from(
        octets, getattr(torch, dtype.name), shape[::-1] if is_fortran else shape, budget
    )
    return tensor.permute(list(range(len(shape)))[::-1]) if is_fortran else tensor


def read_npz(data: bytes, budget: Budget) -> dict[str, Any]:
    archive, values = Zip(io.BytesIO(data)), {}
    Budget.for_inflating(len(data)).take_bytes(sum(archive.sizes.values()))
    if archive.repeats_a_name:
        raise DecodeError("expected each array of the .npz to have its own name, got one twice")
    for name, size in archive.sizes.items():
        with within(f"member {quoted(name)}"):
            if not name.endswith(".npy"):
                raise DecodeError("expected only .npy members in an .npz")
            budget.take_items(32)
            values[name.removesuffix(".npy")] = read_npy(archive.read(name, Budget(size)), budget)
    return values


def write_npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, _to_numpy(value), allow_pickle=False)
    return file.getvalue()


def write_npz(values: Mapping[str, Any]) -> bytes:
    # np.savez would take the names "file" and "allow_pickle" for its own arguments.
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in values.items():
            with within(quoted(name)):
                if not name.isprintable() or len(name) > 2**12:
                    raise EncodeError("expected a name that a file in a zip can have; rename it")
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), write_npy(value))
    return file.getvalue()


def _header(text: bytes) -> tuple[np.dtype, Shape, bool]:
    descr, order, sizes = _DESCR.search(text), _ORDER.search(text), _SHAPE.search(text)
    if not (descr and order and sizes):
        got = quoted(text.decode("latin-1").strip())
        raise DecodeError(f"expected descr, fortran_order and shape in the .npy header, got {got}")
    code = "V (fields)" if descr[1] is None else descr[1].decode("latin-1")
    if not _KNOWN.fullmatch(code):
        advice = _ADVICE.get(code.lstrip("<>|=")[:1], "convert it with .astype or .view first")
        raise DecodeError(f"expected numbers, bools or strings, got dtype {quoted(code)}; {advice}")
    shape = checked_shape([int(size) for size in re.findall(rb"\d+", sizes[1])])
    return np.dtype(code), shape, order[1] == b"True"


def _strings(
    octets: memoryview, dtype: np.dtype, shape: Shape, is_fortran: bool, budget: Budget
) -> Any:
    budget.take_items(math.prod(shape))
    budget.take_bytes(len(octets))
    if not octets:
        return arrays.nest([b"" if dtype.kind == "S" else ""] * math.prod(shape), shape, budget)
    if dtype.kind == "U" and np.frombuffer(octets, f"{dtype.byteorder}u4").max() > 0x10FFFF:
        raise DecodeError("expected Unicode text, got a number that is no character")
    array = np.frombuffer(octets, dtype).reshape(shape, order="F" if is_fortran else "C")
    return arrays.nest(array.ravel().tolist(), shape, budget)


def _to_numpy(value: Any) -> np.ndarray:
    shape, items = arrays.flatten(value)
    if set(map(type, items)) in ({str}, {bytes}):
        # Every string is padded to the longest.
        padded = len(items) * max(map(len, items)) * (4 if type(items[0]) is str else 1)
        Budget.for_input(sum(map(len, items))).take_bytes(padded)
        return np.array(items).reshape(shape)
    array = arrays.to_array(value)
    if isinstance(array, arrays.Strings):
        return np.array(array.items, "S").reshape(array.shape)
    name = dtype_name(array.dtype)
    if name.startswith(("bfloat", "float8")):
        raise EncodeError(f"NumPy has no {name}; widen it with --dtype float32")
    return np.frombuffer(arrays.raw_bytes(array), name).reshape(array.shape)
