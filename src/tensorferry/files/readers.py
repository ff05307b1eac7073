"""One reader for each format. Each takes any bytes, and raises nothing but `tensorferry.Error`."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from tensorferry.errors import DecodeError, listed, quoted
from tensorferry.files import disk
from tensorferry.files.binary.numpy_files import read_npy, read_npz
from tensorferry.files.binary.saved_tensors import read_saved
from tensorferry.files.binary.warmup import read_warmup
from tensorferry.files.detect import Format, format_of, with_utf8_json
from tensorferry.files.mar import archive_facts, is_archive
from tensorferry.files.members import Zip
from tensorferry.files.text.fitting import table_tensor, with_tensors
from tensorferry.files.text.list_text import parse_list_text
from tensorferry.files.text.tables import parse_table
from tensorferry.interop.bounds import within
from tensorferry.interop.compression import inflate
from tensorferry.interop.json_text import object_end
from tensorferry.interop.protobuf import ProtoFields
from tensorferry.interop.tensor_proto import tensor_in
from tensorferry.interop.triton import bodies as triton
from tensorferry.wire.decoder import read_header, read_value
from tensorferry.wire.header import METADATA, header_bytes


class Record(NamedTuple):
    value: Any
    facts: dict[str, Any]  # the file's metadata for this value, as plain JSON


class Contents(NamedTuple):
    """Most formats hold one record; a warmup file has its requests, and an archive its examples."""

    format: Format
    records: list[Record]
    size: int
    gzipped: bool = False


def read_file(path: Path, decimals: torch.dtype | None = None) -> Contents:
    """For a model archive, the records are its packed examples."""
    is_model = is_archive(path)
    with disk.opened(path) as file:
        if is_model:
            return Contents(Format.ARCHIVE, _packed_examples(file), path.stat().st_size)
        return read_contents(disk.read_whole(file), decimals=decimals)


def read_contents(
    data: bytes, kind: Format | None = None, decimals: torch.dtype | None = None
) -> Contents:
    """Read the bytes in the format `kind`, which is detected if it is None.

    Fractions in a text file are rounded to the dtype `decimals`, or kept exact if that is None.
    """
    size = len(data)
    outer = kind or format_of(data)
    kind, data = unpacked(data, outer)
    if kind is Format.LIST_TEXT:
        records = [Record(with_tensors(parse_list_text(data), decimals), {})]
    elif kind is Format.TABLE:
        table = parse_table(data)
        facts = _non_empty(columns=list(table.heading.names or ()), notes=table.notes)
        records = [Record(table_tensor(table, decimals), facts)]
    else:
        records = _READERS[kind](data)
    for record in records:
        disk.check_expanded_size(record.value)
    return Contents(kind, records, size, outer is Format.GZIP)


def unpacked(data: bytes, kind: Format | None = None) -> tuple[Format, bytes]:
    """The format and the bytes, from inside the gzip if there is one."""
    kind = kind or format_of(data)
    if kind is Format.GZIP:
        data = inflate(data, disk.MAX_FILE_BYTES)
        with within("inside its gzip"):
            kind = format_of(data)
        if kind in (Format.GZIP, Format.ARCHIVE):
            raise DecodeError(f"expected tensors inside the gzip, got {kind}; run gunzip on it")
    return kind, data


def _packed_examples(file: BinaryIO) -> list[Record]:
    names = archive_facts(Zip(file), Path()).examples
    records = []
    for name, data in disk.read_members(disk.open_zip(file), names).items():
        with within(quoted(name)):
            records += _message(data)
    return records


def _message(data: bytes) -> list[Record]:
    view = memoryview(data)
    header = read_header(view)
    metadata = json.loads(header_bytes(view).decode()).get(METADATA) or {}
    metadata.pop("tensorferry", None)
    facts = _non_empty(
        tensorferry_version=header.fields.get("version"),
        call=header.fields.get("call"),
        metadata=metadata,
    )
    return [Record(read_value(view, header, copy=True), facts)]


def _warmup(data: bytes) -> list[Record]:
    requests = [request._asdict() for request in read_warmup(data)]
    return [Record(fields.pop("inputs"), _non_empty(**fields)) for fields in requests]


def _triton_request(data: bytes) -> list[Record]:
    size = object_end(data := with_utf8_json(data))
    request, sequence, custom = triton.read_saved_request(memoryview(data), size)
    outputs = [output._asdict() for output in request.outputs]
    notes = ["the request is part of a Triton sequence, and is taken alone"] if sequence else []
    if custom:
        notes.append(f"the request's parameters {listed(custom)} are no inputs, and are left out")
    facts = _non_empty(json_size=size, id=request.id, **sequence, parameters=custom)
    facts |= _non_empty(outputs=outputs, notes=notes)
    return [Record(request.inputs, facts)]


def _triton_response(data: bytes) -> list[Record]:
    size = object_end(data := with_utf8_json(data))
    outputs, model, version, request_id = triton.read_response(memoryview(data), size)
    return [
        Record(outputs, _non_empty(json_size=size, id=request_id, model=model, version=version))
    ]


def _non_empty(**facts: Any) -> dict[str, Any]:
    return {name: fact for name, fact in facts.items() if fact or fact == 0}


_READERS: dict[Format, Callable[[bytes], list[Record]]] = {
    Format.SAFETENSORS: _message,
    Format.NPY: lambda data: [Record(read_npy(data), {})],
    Format.NPZ: lambda data: [Record(read_npz(data), {})],
    Format.TORCH: lambda data: [Record(read_saved(data), {})],
    Format.TENSOR_PROTO: lambda data: [
        Record(tensor_in(ProtoFields(memoryview(data), disk.FileBudget())), {})
    ],
    Format.WARMUP: _warmup,
    Format.TRITON_REQUEST: _triton_request,
    Format.TRITON_RESPONSE: _triton_response,
    Format.ARCHIVE: lambda data: _packed_examples(io.BytesIO(data)),
    Format.MEDIA: lambda data: [Record(data, {})],
}
