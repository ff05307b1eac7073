"""The messages of Triton's gRPC service, as far as the front reads and writes them.

A response is written from the document that the same question gets over HTTP.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from tensorferry.errors import DecodeError
from tensorferry.interop.bounds import Budget
from tensorferry.interop.protobuf import (
    SIZED,
    Piece,
    ProtoFields,
    Schema,
    field_spans,
    sized_field,
    write_message,
)
from tensorferry.protocol.calls import MAX_FIELDS
from tensorferry.wire.header import MAX_CACHED_BYTES, remember

# Field numbers. ModelInferRequest and ModelInferResponse have the first four in common.
MODEL_NAME = 1
MODEL_VERSION = 2
ID = 3
PARAMETERS = 4
INPUTS = 5
REQUESTED_OUTPUTS = 6
RAW_INPUTS = 7
RAW_OUTPUTS = 6

WANTS_FINAL = "triton_enable_empty_final_response"

_MAX_TEXT_BYTES = 2**12  # of a name, an id, or all the parameters
_DATA_TYPES = (  # in the order of their numbers
    *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING", "BF16"),
)
_DATA_TYPE = {f"TYPE_{name}": number for number, name in enumerate(_DATA_TYPES)}
_TENSOR: Schema = {"name": 1, "datatype": 2, "shape": 3}

SERVER_METADATA: Schema = {"name": 1, "version": 2, "extensions": 3}
MODEL_METADATA: Schema = {
    "name": 1,
    "versions": 2,
    "platform": 3,
    "inputs": (4, _TENSOR),
    "outputs": (5, _TENSOR),
}
_CONFIG: Schema = {
    "name": 1,
    "platform": 2,
    "max_batch_size": 4,
    "input": (5, {"name": 1, "data_type": (2, _DATA_TYPE), "dims": 4, "optional": 8}),
    "output": (6, {"name": 1, "data_type": (2, _DATA_TYPE), "dims": 3}),
    "sequence_batching": (13, {}),
    "backend": 17,
    "model_transaction_policy": (19, {"decoupled": 1}),
}
MODEL_CONFIG: Schema = {"config": (1, _CONFIG)}
REPOSITORY_INDEX: Schema = {"models": (1, {"name": 1, "version": 2, "state": 3})}
INFER_RESPONSE: Schema = {
    "model_name": MODEL_NAME,
    "model_version": MODEL_VERSION,
    "id": ID,
    "outputs": (5, _TENSOR),
}


class Head(NamedTuple):
    """What the front needs of a ModelInferRequest."""

    model: str = ""
    version: str = ""
    id: str = ""
    parameters: Mapping[str, Any] = {}
    raw_start: int = 0  # where the first raw input's bytes are


_heads: dict[int, tuple[bytes, Head]] = {}  # by a request's size, with all but its last contents


def read_head(request: bytes) -> Head:
    """Raises `DecodeError`. The tensors are for the worker to read."""
    if (known := _heads.get(len(request))) and request.startswith(known[0]):
        return known[1]
    view = memoryview(request)
    texts = {MODEL_NAME: "", MODEL_VERSION: "", ID: ""}
    parameters = {}
    parameter_bytes = 0
    raw_start = 0
    number = start = 0
    spans = field_spans(view)
    for number, kind, start, end in itertools.islice(spans, MAX_FIELDS):
        if number == RAW_INPUTS:
            raw_start = raw_start or start
        elif number <= PARAMETERS and (kind != SIZED or end - start > _MAX_TEXT_BYTES):
            raise DecodeError(f"expected field {number} to hold at most {_MAX_TEXT_BYTES:,} bytes")
        elif number == PARAMETERS:
            if (parameter_bytes := parameter_bytes + end - start) > _MAX_TEXT_BYTES:
                raise DecodeError(f"expected at most {_MAX_TEXT_BYTES:,} bytes of parameters")
            entry = ProtoFields(view[start:end], Budget())
            parameters[entry.text(1)] = parameter_in(entry.message(2))
        elif number in texts:
            try:
                texts[number] = request[start:end].decode()
            except UnicodeDecodeError:
                raise DecodeError(f"expected UTF-8 text in field {number}") from None
    if next(spans, None):
        raise DecodeError(f"it has over {MAX_FIELDS:,} fields")
    head = Head(
        texts[MODEL_NAME], texts[MODEL_VERSION], texts[ID], MappingProxyType(parameters), raw_start
    )
    if number == RAW_INPUTS and kind == SIZED and start <= MAX_CACHED_BYTES:
        remember(_heads, len(request), (request[:start], head), start)
    return head


def parameter_in(parameter: ProtoFields) -> bool | int | str | float | None:
    """The value of an InferParameter."""
    if 1 in parameter:
        return bool(parameter.integer(1))
    if 2 in parameter:
        return parameter.integer(2)
    if 3 in parameter:
        return parameter.text(3)
    if 4 in parameter:
        return parameter.double(4)
    return parameter.integer(5) % 2**64 if 5 in parameter else None


def stream_response(response: Piece, *, is_final: bool, error: str = "") -> bytes:
    """A ModelStreamInferResponse. Fields may come in any order, so `response` gains a parameter."""
    flag = sized_field(2, bytes([1 << 3, is_final]))  # a member of a oneof is written even if false
    parameter = sized_field(PARAMETERS, *sized_field(1, b"triton_final_response"), *flag)
    message = write_message({"error": 1}, {"error": error})
    return b"".join([message, *sized_field(2, response, *parameter)])


def empty_response(head: Head) -> bytes:
    """A ModelInferResponse that only says which request it belongs to."""
    return write_message(INFER_RESPONSE, {"model_name": head.model, "id": head.id})
