"""The reply to a failed request: JSON, so that no safetensors reader takes it for success."""

from __future__ import annotations

import json

from tensorferry import errors
from tensorferry.errors import quoted

_MAX_MESSAGE_CHARS = 4000
_MAX_REPLY_BYTES = 2**16

HTTP_STATUS: dict[type[errors.Error], int] = {
    errors.InvalidInput: 400,
    errors.Unauthorized: 403,
    errors.ModelNotFound: 404,
    errors.SessionLost: 410,
    errors.TooLarge: 413,
    errors.InferenceError: 500,
    errors.Unavailable: 503,
    errors.Timeout: 504,
}
_BY_CODE = {kind.__name__: kind for kind in HTTP_STATUS}


class DeviceFailed(errors.Unavailable):
    """The device failed, perhaps through another request. Retry with the call option `alone`."""


def reported_kind(error: errors.Error) -> type[errors.Error]:
    return next((kind for kind in HTTP_STATUS if isinstance(error, kind)), errors.InferenceError)


def code_for(status: int) -> str:
    """The name of the error that an HTTP status of 400 or more stands for."""
    other = errors.InvalidInput if status < 500 else errors.InferenceError
    return next((kind for kind, own in HTTP_STATUS.items() if own == status), other).__name__


def write_failure(error: errors.Error, size_limit: int) -> bytes:
    """The error as ASCII JSON, its text cut until it fits."""
    message = str(error)
    keep = _MAX_MESSAGE_CHARS
    while True:
        text = message if len(message) <= keep else message[:keep] + "..."
        fields = {"error": text, "code": reported_kind(error).__name__}
        if isinstance(error, DeviceFailed):
            fields["retry"] = "alone"
        reply = json.dumps({**fields, "request_id": error.request_id}).encode()
        if len(reply) <= size_limit or not keep:
            return reply[:size_limit]
        keep //= 2


def opens_as_json(body: bytes | bytearray | memoryview) -> bool:
    """A message's length field ends in zero bytes, which JSON never holds."""
    return (len(body) < 8 or body[7] != 0) and bytes(body[:64]).lstrip().startswith(b"{")


def read_failure(reply: memoryview) -> errors.Error | None:
    """The error that a reply reports, if it is one."""
    if not opens_as_json(reply) or len(reply) > _MAX_REPLY_BYTES:
        return None
    try:
        fields = json.loads(bytes(reply))
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields.get("error"), str):
        return None
    kind = _BY_CODE.get(str(fields.get("code")), errors.InferenceError)
    error = (DeviceFailed if fields.get("retry") == "alone" else kind)(fields["error"])
    if isinstance(fields.get("request_id"), str):
        error.request_id = fields["request_id"]
        errors.add_note(error, f"Search the server's log for request {quoted(error.request_id)}.")
    return error
