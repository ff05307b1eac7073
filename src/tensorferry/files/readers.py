"""One reader for each format. Each takes any bytes, and raises nothing but `tensorferry.Error`."""

import functools
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from tensorferry.errors import DecodeError, TooLarge, quoted
from tensorferry.files import mar
from tensorferry.files.detect import Format, format_of
from tensorferry.files.fitting import table_tensor
from tensorferry.files.list_text import parse_list_text, with_tensors
from tensorferry.files.numpy_files import read_npy, read_npz
from tensorferry.files.saved_tensors import read_saved
from tensorferry.files.tables import parse_table
from tensorferry.files.text import narrowed
from tensorferry.interop.bounds import (
    MAX_FILE_BYTES,
    MAX_GROWTH_BYTES,
    MAX_INFLATION_BYTES,
    Budget,
    within,
)
from tensorferry.interop.compression import inflate
from tensorferry.interop.json_text import object_end
from tensorferry.interop.protobuf import Fields
from tensorferry.interop.tensorflow.tensor_proto import value_of
from tensorferry.interop.tensorflow.warmup import read_warmup
from tensorferry.interop.triton import bodies as triton
from tensorferry.wire.decoder import read_header, read_value
from tensorferry.wire.header import METADATA, header_bytes


class Record(NamedTuple):
    value: Any
    facts: dict[str, Any]  # what the file says around the value, as plain JSON


class Contents(NamedTuple):
    """Most formats hold one record; a warmup file has its requests, and an archive its examples."""

    format: Format
    records: list[Record]
    size: int
    gzipped: bool = False


Reader = Callable[[bytes, Budget], list[Record]]


def read_contents(
    data: bytes, kind: Format | None = None, decimals: torch.dtype | None = None
) -> Contents:
    """Whatever the bytes hold, in the format that they are found to be in, if none is given.

    Text that has fractions is rounded to `decimals`, or else kept exact.
    """
    size, outer = len(data), kind or format_of(data)
    if size > MAX_FILE_BYTES:
        raise too_large(f"{size:,}")
    budget = Budget.for_input(size)  # from before inflating, so that the two cannot add up
    kind, data = unpacked(data, outer)
    if kind is Format.LIST_TEXT:
        records = [Record(with_tensors(parse_list_text(data, budget), budget, decimals), {})]
    elif kind is Format.TABLE:
        table = parse_table(data)
        records = [Record(table_tensor(table, decimals), _given(notes=table.notes))]
    else:
        records = _READERS[kind](data, budget)
    if _path_bytes([record.value for record in records], 0) > MAX_GROWTH_BYTES:
        raise TooLarge(
            f"expected the names of all values to take at most {MAX_GROWTH_BYTES:,} bytes, "
            "got more; use shorter keys"
        )
    return Contents(kind, records, size, outer is Format.GZIP)


def unpacked(data: bytes, kind: Format | None = None) -> tuple[Format, bytes]:
    """The format and the bytes, from inside the gzip if there is one."""
    kind = kind or format_of(data)
    if kind is Format.GZIP:
        data = inflate(data, len(data) + MAX_INFLATION_BYTES)
        with within("inside its gzip"):
            kind = format_of(data)
        if kind in (Format.GZIP, Format.ARCHIVE):
            raise DecodeError(f"expected tensors inside the gzip, got {kind}; run gunzip on it")
    return kind, data


def packed_examples(file: BinaryIO) -> list[Record]:
    budget = Budget.for_inflating(file.seek(0, io.SEEK_END))
    archive, records = mar.open_archive(file), []
    for name in mar.archive_facts(archive, Path()).examples:
        with within(quoted(name)):
            budget.take_items(64)
            records += _message(archive.read(name, budget), budget)
    return records


def too_large(got: str) -> TooLarge:
    return TooLarge(f"expected a file of at most {MAX_FILE_BYTES:,} bytes, got {got}; split it")


def _message(data: bytes, _: Budget) -> list[Record]:
    view = memoryview(data)
    header = read_header(view)
    metadata = json.loads(header_bytes(view).decode()).get(METADATA) or {}
    metadata.pop("tensorferry", None)
    facts = _given(
        tensorferry_version=header.fields.get("version"),
        call=header.fields.get("call"),
        metadata=metadata,
    )
    return [Record(read_value(view, header, copy=True), facts)]


def _warmup(data: bytes, budget: Budget) -> list[Record]:
    requests = [request._asdict() for request in read_warmup(data, budget)]
    return [Record(fields.pop("inputs"), _given(**fields)) for fields in requests]


def _triton_request(data: bytes, _: Budget) -> list[Record]:
    size = object_end(data := narrowed(data))
    request = triton.read_request(memoryview(data), size)
    outputs = [output._asdict() for output in request.outputs]
    return [Record(request.inputs, _given(json_size=size, id=request.id, outputs=outputs))]


def _triton_response(data: bytes, _: Budget) -> list[Record]:
    size = object_end(data := narrowed(data))
    outputs, model, version, request_id = triton.read_response(memoryview(data), size)
    return [Record(outputs, _given(json_size=size, id=request_id, model=model, version=version))]


def _given(**facts: Any) -> dict[str, Any]:
    return {name: fact for name, fact in facts.items() if fact or fact == 0}


def _path_bytes(value: Any, prefix: int) -> int:
    """Each item's name repeats the keys above it, so one long key can cost far more than itself."""
    if not isinstance(value, dict | list | tuple):
        return 0
    total = prefix * len(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list | tuple):
            total += _path_bytes(item, prefix + (len(key) if isinstance(key, str) else 1))
    return total


def _single(read: Callable[[bytes, Budget], Any]) -> Reader:
    return lambda data, budget: [Record(read(data, budget), {})]


_READERS: dict[Format, Reader] = {
    Format.SAFETENSORS: _message,
    Format.NPY: _single(read_npy),
    Format.NPZ: _single(read_npz),
    Format.TORCH: _single(read_saved),
    Format.TENSOR_PROTO: _single(
        lambda data, budget: value_of(Fields(memoryview(data), budget), budget)
    ),
    Format.WARMUP: _warmup,
    Format.TRITON_REQUEST: _triton_request,
    Format.TRITON_RESPONSE: _triton_response,
    Format.ARCHIVE: lambda data, _: packed_examples(io.BytesIO(data)),
    Format.MEDIA: _single(lambda data, _: data),
}

PARSERS: dict[str, Callable[[bytes], Contents]] = {
    "any": read_contents,
    **{kind.value: functools.partial(read_contents, kind=kind) for kind in Format},
}
"""For a fuzzer: each format's reader by name, and under `any`, the one that finds the format."""
