"""TorchServe's two protobuf messages, framed by hand.

Generated stubs would copy every tensor twice more, pin a protobuf version, and clash with a
user's own stubs. The tests hold these functions against real protobuf.
"""

import functools
from collections.abc import Mapping

from tensorferry.errors import DecodeError

SERVICE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService"

_MODEL_NAME, _MODEL_VERSION, _INPUT, _UNKNOWN = 1, 2, 3, 15  # of PredictionsRequest
_KEY, _VALUE = 1, 2  # of a map's entry
_PREDICTION = 1  # of PredictionResponse
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


@functools.lru_cache(maxsize=256)
def request_prefix(model: str, version: str, size: int) -> bytes:
    """All of a request but the `size` bytes of its `data` input, padded to keep those aligned."""
    prefix = _address(model, version) + _input_prefix("data", size)
    return _field(_UNKNOWN, bytes(-(len(prefix) + 2) % 8)) + prefix


@functools.cache
def field_prefix(name: str, size: int) -> bytes:
    """What makes `size` bytes another input, when put before any request."""
    return _input_prefix(name, size)


def request_of_fields(model: str, version: str, fields: Mapping[str, bytes]) -> bytes:
    pieces = [_address(model, version)]
    for name, data in fields.items():
        pieces += _input_prefix(name, len(data)), data
    return b"".join(pieces)


def prediction_in(response: bytes) -> memoryview:
    view = memoryview(response)
    prediction, at = view[:0], 0
    try:
        while at < len(view):
            tag, at = _read_varint(view, at)
            if tag & 7 == _VARINT:
                _, at = _read_varint(view, at)
            elif tag & 7 == _LENGTH_DELIMITED:
                size, at = _read_varint(view, at)
                if tag >> 3 == _PREDICTION:
                    prediction = view[at : at + size]
                at += size
            else:
                at += _FIXED_SIZES[tag & 7]
    except LookupError:
        at = -1
    if at != len(view):
        raise DecodeError("the server's answer is not a TorchServe PredictionResponse")
    return prediction


def _address(model: str, version: str) -> bytes:
    return _field(_MODEL_NAME, model.encode()) + _field(_MODEL_VERSION, version.encode())


def _input_prefix(name: str, size: int) -> bytes:
    entry = _field(_KEY, name.encode()) + _field_prefix(_VALUE, size)
    return _field_prefix(_INPUT, len(entry) + size) + entry


def _field(number: int, data: bytes) -> bytes:
    return _field_prefix(number, len(data)) + data


def _field_prefix(number: int, size: int) -> bytes:
    prefix = bytearray([number << 3 | _LENGTH_DELIMITED])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (view[at + count] & 0x7F) << 7 * count
        if view[at + count] < 0x80:
            return number, at + count + 1
    raise LookupError
