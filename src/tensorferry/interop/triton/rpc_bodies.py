"""Triton's ModelInferRequest and ModelInferResponse, with their tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tensorferry.errors import DecodeError, quoted
from tensorferry.interop import arrays
from tensorferry.interop.bounds import MAX_GROWTH_BYTES, Budget, checked_shape, within
from tensorferry.interop.protobuf import (
    SIZED,
    Piece,
    ProtoFields,
    field_spans,
    sized_prefix,
    write_message,
)
from tensorferry.interop.triton import bodies, messages
from tensorferry.interop.triton.forms import form_of
from tensorferry.interop.triton.tensors import BYTES, DATATYPES, checked_datatype, read_tensor
from tensorferry.wire.header import MAX_CACHED_BYTES, remember

# The fields of InferTensorContents, in the order of their numbers, and the datatypes of each.
_CONTENTS = {
    "bool_contents": ("BOOL",),
    "int_contents": ("INT8", "INT16", "INT32"),
    "int64_contents": ("INT64",),
    "uint_contents": ("UINT8", "UINT16", "UINT32"),
    "uint64_contents": ("UINT64",),
    "fp32_contents": ("FP32",),
    "fp64_contents": ("FP64",),
    "bytes_contents": (BYTES,),
}
_FIELD_FOR = {
    datatype: (number, field)
    for number, (field, datatypes) in enumerate(_CONTENTS.items(), 1)
    for datatype in datatypes
}
_TYPED = 5  # of an input
_FIELD_BYTES = 16  # what a field counts for in a key, beside its contents

_known: dict[object, bodies.Request] = {}  # without their inputs and ids


def read_request(body: memoryview, *, in_session: bool = False) -> bodies.Request:
    """As `bodies.read_request`. Every output is binary."""
    if (parts := _taken_apart(body)) is None:
        return _read_anew(body, in_session)
    outline, request_id, raw = parts
    key = in_session, *outline
    if (known := _known.get(key)) and (form := known.form):
        return bodies.Request(form.tensors(raw), known.outputs, True, request_id, form)
    request = _read_anew(body, in_session)
    if raw:  # and then no input has typed contents
        request = request._replace(form=form_of(request.inputs, sum(map(len, raw))))
        remember(_known, key, request._replace(inputs={}, id=None), 0)
    return request


def _taken_apart(body: memoryview) -> tuple[list[object], str, list[memoryview]] | None:
    """All that its checks depend on, its id, and its raw contents. None if it is unusual."""
    outline: list[object] = []
    request_id = b""
    raw = []
    room = MAX_CACHED_BYTES
    for number, kind, start, end in field_spans(body):
        room -= _FIELD_BYTES if number == messages.RAW_INPUTS else _FIELD_BYTES + end - start
        if kind != SIZED or room < 0:
            return None
        if number == messages.RAW_INPUTS:
            raw.append(body[start:end])
            outline.append(end - start)
        elif number == messages.ID:
            if not (request_id := body[start:end].tobytes()).isascii():
                return None
        elif messages.PARAMETERS <= number <= messages.REQUESTED_OUTPUTS:
            outline.append((number, body[start:end].tobytes()))
    return outline, request_id.decode(), raw


def _read_anew(body: memoryview, in_session: bool) -> bodies.Request:
    budget = Budget(len(body) + MAX_GROWTH_BYTES)
    message = ProtoFields(body, budget)
    inputs = message.messages(messages.INPUTS)
    outputs = message.messages(messages.REQUESTED_OUTPUTS)
    document = {
        "id": message.text(messages.ID),
        "parameters": _parameters(message, messages.PARAMETERS),
        "inputs": [{"name": each.text(1), "parameters": _parameters(each, 4)} for each in inputs],
        "outputs": [{"name": each.text(1), "parameters": _parameters(each, 2)} for each in outputs],
    }
    request = bodies.without_tensors(document, in_session=in_session)
    raw = message.blobs(messages.RAW_INPUTS)
    if raw and len(raw) != len(inputs):
        raise DecodeError(
            f"expected raw_input_contents for each of the {len(inputs):,} inputs, got {len(raw):,}"
        )
    tensors = {}
    for index, tensor in enumerate(inputs):
        with within(f"input {quoted(name := tensor.text(1))}"):
            tensors[name] = _read_tensor(tensor, raw[index] if raw else None)
    wanted = tuple(output._replace(binary=True) for output in request.outputs)
    return bodies.Request(tensors, wanted, True, request.id)


def response_head(model_name: str, model_version: str, entries: list[dict[str, Any]]) -> bytes:
    about = {"model_name": model_name, "model_version": model_version, "outputs": entries}
    return write_message(messages.INFER_RESPONSE, about)


def response_pieces(head: bytes, request_id: str | None, raw: list[Piece]) -> list[Piece]:
    """Only raw contents, as Triton's client reads no others."""
    pieces: list[Piece] = [head]
    if request_id:
        text = request_id.encode()
        pieces += sized_prefix(messages.ID, len(text)), text
    for data in raw:
        pieces += sized_prefix(messages.RAW_OUTPUTS, len(data)), data
    return pieces


def _parameters(message: ProtoFields, number: int) -> dict[str, Any]:
    return {name: messages.parameter_in(each) for name, each in message.mapping(number).items()}


def _read_tensor(tensor: ProtoFields, raw: memoryview | None) -> Any:
    datatype = checked_datatype(tensor.text(2))
    shape = checked_shape(tensor.integers(3))
    if len(tensor.blob(_TYPED)):
        if raw is not None:
            raise DecodeError("expected contents or raw_input_contents, got both")
        return _from_contents(tensor.message(_TYPED), datatype, shape)
    raw = raw or memoryview(b"")
    entry = {"datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(raw)}}
    return read_tensor(entry, raw, tensor.budget)[0]


def _from_contents(contents: ProtoFields, datatype: str, shape: arrays.Shape) -> Any:
    if datatype not in _FIELD_FOR:
        raise DecodeError(f"expected raw_input_contents, as contents has no field for {datatype}")
    number, field = _FIELD_FOR[datatype]
    for other_number, other in enumerate(_CONTENTS, 1):
        if other_number in contents and other != field:
            raise DecodeError(f"expected the values of {datatype} in {field}, got {other}")

    def check_count(count: float) -> None:
        if count != math.prod(shape):
            raise DecodeError(
                f"expected {math.prod(shape):,} values in {field} for shape {list(shape)}, "
                f"got {count:,.10g}"
            )

    if datatype == BYTES:
        strings = [blob.tobytes() for blob in contents.blobs(number)]
        check_count(len(strings))
        return arrays.nest(strings, shape, contents.budget)
    dtype = DATATYPES[datatype]
    if dtype.is_floating_point:
        octets = contents.fixed(number, dtype.itemsize)
    else:
        octets = _narrowed(contents.varints(number), datatype).view(np.uint8).data
    check_count(len(octets) / dtype.itemsize)
    return arrays.tensor_from(octets, dtype, shape, contents.budget)


def _narrowed(varints: np.ndarray, datatype: str) -> np.ndarray:
    if DATATYPES[datatype] is torch.bool:
        return varints.astype(bool)
    wide = varints.view(np.int64) if datatype.startswith("INT") else varints
    narrow = wide.astype(datatype.lower())
    for index in np.flatnonzero(narrow != wide)[:1]:
        raise DecodeError(f"value {index:,}: {wide[index]} does not fit {datatype}")
    return narrow
