"""TorchServe's two protobuf messages, framed by hand.

Generated stubs would copy every tensor twice more, pin a protobuf version, and clash with a
user's own stubs. The tests compare these functions with real protobuf.
"""

import functools
from collections.abc import Mapping

from tensorferry.errors import DecodeError
from tensorferry.interop.protobuf import SIZED, field_spans, read_varint, sized_prefix
from tensorferry.protocol import service

SERVICE = f"/{service.NAME}"

_UNKNOWN = 15  # a field that PredictionsRequest does not have
_PREDICTION_TAG = bytes([service.PREDICTION << 3 | SIZED])


@functools.lru_cache(maxsize=256)
def request_prefix(model: str, version: str, size: int) -> bytes:
    """All of a request but the `size` bytes of its `data` input, padded to keep those aligned."""
    prefix = _model_fields(model, version) + _input_prefix("data", size)
    return _field(_UNKNOWN, bytes(-(len(prefix) + 2) % 8)) + prefix


@functools.cache
def field_prefix(name: str, size: int) -> bytes:
    """The framing of an extra input of `size` bytes, which can be prepended to any request."""
    return _input_prefix(name, size)


def request_of_fields(model: str, version: str, fields: Mapping[str, bytes]) -> bytes:
    pieces = [_model_fields(model, version)]
    for name, data in fields.items():
        pieces += _input_prefix(name, len(data)), data
    return b"".join(pieces)


def prediction_in(response: bytes) -> memoryview:
    view = memoryview(response)
    prediction = view[:0]
    try:
        if response[:1] == _PREDICTION_TAG:  # TorchServe sends this field alone
            size, start = read_varint(view, 1)
            if start + size == len(view):
                return view[start:]
        for number, kind, start, end in field_spans(view):
            if number == service.PREDICTION and kind == SIZED:
                prediction = view[start:end]
    except DecodeError:
        raise DecodeError("the server's answer is not a valid PredictionResponse") from None
    return prediction


def _model_fields(model: str, version: str) -> bytes:
    return _field(service.MODEL_NAME, model.encode()) + _field(
        service.MODEL_VERSION, version.encode()
    )


def _input_prefix(name: str, size: int) -> bytes:
    entry = _field(service.KEY, name.encode()) + sized_prefix(service.VALUE, size)
    return sized_prefix(service.INPUT, len(entry) + size) + entry


def _field(number: int, data: bytes) -> bytes:
    return sized_prefix(number, len(data)) + data
