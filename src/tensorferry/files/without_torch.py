"""`requests.py` for tensorferry-client: the formats that NumPy alone can read."""

from __future__ import annotations

import contextlib
import fnmatch
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tensorferry.errors import Error, InvalidInput, printable
from tensorferry.files import disk
from tensorferry.files.arguments import FileValues, by_position, packed_columns
from tensorferry.files.text import prose
from tensorferry.wire.decoder import decode
from tensorferry.wire.lookalikes import FileKind, kind_by_magic, kind_by_members
from tensorferry.wire.signature import Spec
from tensorferry.wire.structure import unwrapped

EXAMPLE_FILES = "example-*.safetensors"  # as in mar.py, which needs more than NumPy

_JSON_TYPES = (str, bool, int, float, list, dict)


def examples_in(file: BinaryIO) -> list[Any]:
    archive = disk.open_zip(file)
    names = sorted(fnmatch.filter(archive.namelist(), EXAMPLE_FILES))
    return [unwrapped(decode(data)) for data in disk.read_members(archive, names).values()]


def read_requests(path: Path, inputs: Mapping[str, Spec], dtype: str | None = None) -> FileValues:
    values = _read(path, next(iter(inputs.values()), Spec()), inputs)
    return FileValues([by_position(value, list(inputs)) for value in values], [])


def read_input(path: Path, name: str, spec: Spec, dtype: str | None = None) -> FileValues:
    values = _read(path, spec, None)
    if len(values) != 1:
        raise InvalidInput(printable(f"{path}: expected one value for {name}, got {len(values):,}"))
    [value] = values
    if isinstance(value, dict) and len(value) == 1 and spec.dtype is not dict:
        [value] = value.values()
    return FileValues([value], [])


def _read(path: Path, spec: Spec, inputs: Mapping[str, Spec] | None) -> list[Any]:
    """`inputs` are those that the file may name, if it is a whole request."""
    with disk.opened(path) as file:
        is_zip = file.seekable() and FileKind.ZIP.magic.match(file.read(4))
        if is_zip and kind_by_members(disk.open_zip(file).namelist()) is FileKind.ARCHIVE:
            packed_columns(disk.open_zip(file), spec.columns)
            return examples_in(file)
        if file.seekable():
            file.seek(0)
        return [_parsed(disk.read_whole(file), spec, inputs)]


def _parsed(data: bytes, spec: Spec, inputs: Mapping[str, Spec] | None) -> Any:
    kind = kind_by_magic(data)
    if kind is FileKind.ZIP:
        kind = kind_by_members(disk.open_zip(io.BytesIO(data)).namelist())
    if inputs is not None or spec.dtype not in (bytes, str):
        if kind is FileKind.SAFETENSORS:
            return unwrapped(decode(data))
        if kind in (FileKind.NPY, FileKind.NPZ):
            with disk.parsing("expected arrays of numbers, and NumPy says"):
                arrays = np.load(io.BytesIO(data), allow_pickle=False)
                return arrays if kind is FileKind.NPY else unwrapped(dict(arrays))
        with contextlib.suppress(ValueError, RecursionError):
            if _needs_no_tensor(value := json.loads(data), spec, inputs or {}):
                return value
    if spec.dtype is bytes:
        return data
    if spec.dtype is str:
        return prose.read_text(data)
    if spec.dtype is list and not spec.parts and not _opens_as_json(data):
        return prose.as_one_item(data)
    raise Error(
        "tensorferry-client reads tensors only from .npy, .npz, .safetensors and .mar files; "
        "tensorferry convert, in the complete tensorferry, makes one"
    )


def _opens_as_json(data: bytes) -> bool:
    return prose.opens_as_list(data) or re.match(r'\{\s*"', prose.text_at_start(data)) is not None


def _needs_no_tensor(value: Any, first: Spec, inputs: Mapping[str, Spec]) -> bool:
    if isinstance(value, dict) and inputs:
        return all(inputs[name].dtype in _JSON_TYPES for name in value if name in inputs)
    if first.dtype is list:  # a text such as 1984 is JSON too
        return isinstance(value, list)
    return first.dtype in _JSON_TYPES and first.dtype is not str
