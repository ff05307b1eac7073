"""NumPy's files as HTTP bodies and replies. SageMaker's SDK sends and expects them by default."""

from __future__ import annotations

import io
from typing import Any

import torch

from tensorferry.errors import EncodeError, InvalidInput
from tensorferry.files.binary.numpy_files import read_npz, write_npy, write_npz
from tensorferry.files.disk import open_zip
from tensorferry.interop.arrays import flatten
from tensorferry.interop.bounds import TENSOR_ITEMS, Budget
from tensorferry.interop.json_text import json_keys
from tensorferry.interop.plain.replies import ASK_FOR_BINARY, NPY, NPZ
from tensorferry.interop.plain.values import Caster, Inputs
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.tensors import map_tensors
from tensorferry.worker.bodies.translation import Translation

_ZIP_ENTRY = b"PK\x01\x02"


def read_named_arrays(body: bytes, inputs: Inputs) -> dict[str, Any]:
    """A .npz, with one array for each input."""
    sizes = Budget()
    sizes.take_items(body.count(_ZIP_ENTRY) * TENSOR_ITEMS)  # before zipfile lists them all
    sizes.take_bytes(sum(member.file_size for member in open_zip(io.BytesIO(body)).infolist()))
    caster = Caster(inputs)
    arrays = read_npz(body, Budget())
    return {name: caster.array(array, inputs.slot(name)) for name, array in arrays.items()}


def write_arrays(output: Any) -> Translation:
    """A .npy, or for several outputs a .npz. The SDK reads either, by its content type."""
    output = map_tensors(output, _widened)
    if isinstance(output, tuple):
        output = dict(enumerate(output))
    try:
        if not isinstance(output, dict):
            return write_npy(_bounded(output)), {"content-type": NPY}
        if (names := json_keys(output)) is None:
            raise EncodeError("two of its keys are the same as text")
        arrays = list(map(_bounded, output.values()))
        return write_npz(dict(zip(names, arrays))), {"content-type": NPZ}
    except EncodeError as error:
        raise InvalidInput(
            f"NumPy's files cannot hold the reply ({error}); ask for JSON, or {ASK_FOR_BINARY}"
        ) from None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy lacks these dtypes, and float32 holds each of their values."""
    return tensor.float() if dtype_name(tensor.dtype).startswith(("bfloat", "float8")) else tensor


def _bounded(value: Any) -> Any:
    """NumPy pads every string to the longest, with four bytes for each character."""
    lengths = [len(item) for item in flatten(value)[1] if isinstance(item, (str, bytes))]
    Budget().take_bytes(4 * len(lengths) * max(lengths, default=0))
    return value
