"""NumPy's .npy and .npz. Object arrays are refused, as they are pickles."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorferry.errors import DecodeError, EncodeError, quoted
from tensorferry.files.disk import FileBudget, check_size, open_zip, parsing, read_members
from tensorferry.interop import arrays
from tensorferry.interop.bounds import Budget, checked_shape, shown, within
from tensorferry.wire.dtypes import BY_NAME, dtype_name

_STRUCTURED_ADVICE = "save each field as an array of its own, and bfloat16 or float8 as safetensors"


def read_npy(data: bytes, budget: Budget | None = None) -> Any:
    """A tensor, or nested lists if the array holds strings."""
    file = io.BytesIO(data)
    budget = budget or FileBudget()
    with parsing("expected a whole .npy of numbers, bools or strings, and NumPy says"):
        array = np.lib.format.read_array(file, allow_pickle=False)
        dtype = array.dtype
        shape = checked_shape(array.shape)
        if file.read(1):
            raise DecodeError("expected one array in the .npy, got more bytes after it")
        if dtype.kind in "SU":
            budget.take_items(array.size)
            return arrays.nest(array.ravel().tolist(), shape, budget)
    if dtype.name not in (*BY_NAME, "complex128"):
        fix = _STRUCTURED_ADVICE if dtype.kind == "V" else "convert it with .astype or .view first"
        raise DecodeError(f"expected numbers, bools or strings, got {quoted(str(dtype))}; {fix}")
    octets = array.astype(dtype.newbyteorder("="), copy=False).ravel().view(np.uint8).data
    return arrays.tensor_from(octets, getattr(torch, dtype.name), shape, budget)


def read_npz(data: bytes, budget: Budget | None = None) -> dict[str, Any]:
    archive = open_zip(io.BytesIO(data))
    budget = budget or FileBudget()
    values = {}
    for name, member in read_members(archive, archive.namelist()).items():
        with within(f"member {quoted(name)}"):
            values[name.removesuffix(".npy")] = read_npy(member, budget)
    if len(values) < len(archive.namelist()):
        raise DecodeError("expected each array of the .npz to have its own name, got one twice")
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
                    raise EncodeError(
                        "the name is too long or not printable, so .npz cannot hold it"
                    )
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), write_npy(value))
    return file.getvalue()


def _strings(items: list[Any], shape: arrays.Shape, dtype: str | None = None) -> np.ndarray:
    for item in items:
        if item[-1:] in ("\0", b"\0"):
            raise EncodeError(
                f"NumPy drops the zeros at the end of a string, as in {shown(item)}; "
                "use safetensors, which holds any value"
            )
    return np.array(items, dtype).reshape(shape)


def _to_numpy(value: Any) -> np.ndarray:
    shape, items = arrays.flatten(value)
    if set(map(type, items)) in ({str}, {bytes}):
        # Every string is padded to the longest.
        check_size(len(items) * max(map(len, items)) * (4 if type(items[0]) is str else 1))
        return _strings(items, shape)
    array = arrays.to_array(value)
    if isinstance(array, arrays.Strings):
        return _strings(array.items, array.shape, "S")
    name = dtype_name(array.dtype)
    if name.startswith(("bfloat", "float8")):
        raise EncodeError(f"NumPy has no {name}; widen it with --dtype float32")
    return np.frombuffer(arrays.raw_bytes(array), name).reshape(array.shape)
