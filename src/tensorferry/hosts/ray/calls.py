"""What passes between the frontend and a replica, whether the caller used gRPC or HTTP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_INTERNAL = "InternalServerException"

# How TorchServe turns the status of a handler's error into gRPC's.
_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    413: "RESOURCE_EXHAUSTED",
    416: "OUT_OF_RANGE",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class Field(NamedTuple):
    name: str
    content_type: str
    value: bytes


class Call(NamedTuple):
    model: str
    version: str  # empty for the default one
    fields: Sequence[Field]
    headers: Mapping[str, str] = {}  # of HTTP, with names in lower case


class Response(NamedTuple):
    body: bytes
    status: int
    headers: Mapping[str, str]
    is_final: bool


class Limits(NamedTuple):
    """In bytes."""

    request: int
    response: int
    large_response: int  # the limit for a reply to our own client, and for a whole stream


class Model(NamedTuple):
    """What a replica is to serve, and how. Times are in seconds."""

    name: str
    version: str
    checksum: str  # of its archive
    batch_size: int
    batch_delay: float
    startup_timeout: float
    response_timeout: float
    limits: Limits


class Failure(Exception):
    """An error that ends a call. The texts are TorchServe's, because clients match on them.

    `status` and `kind` are for HTTP. `code` is the gRPC status, and `suffix` is added to its text.
    """

    def __init__(self, text: str, status: int, kind: str, code: str, suffix: str = "") -> None:
        super().__init__(text, status, kind, code, suffix)
        self.text = text.encode(errors="replace").decode()
        self.status, self.kind, self.code, self.suffix = status, kind, code, suffix


def no_key() -> Failure:
    text = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"
    return Failure(text, 400, "InvalidKeyException", "PERMISSION_DENIED")


def bad_request(text: str) -> Failure:
    return Failure(text, 400, "BadRequestException", "INTERNAL")


def no_model(name: str) -> Failure:
    return Failure(f"Model not found: {name}", 404, "ModelNotFoundException", "INTERNAL")


def no_version(call: Call) -> Failure:
    text = f"Model version: {call.version} does not exist for model: {call.model}"
    return Failure(text, 404, "ModelVersionNotFoundException", "INTERNAL")


def no_worker(call: Call, why: str) -> Failure:
    """The call did not run, so a client can safely retry it."""
    text = f'Model "{call.model}" has no worker to serve inference request: {why}'
    return Failure(text, 503, "ServiceUnavailableException", "INTERNAL")


def too_large(what: str, limit: int) -> Failure:
    text = f"the {what} is larger than max_{what}_size, which is {limit:,} bytes"
    return Failure(text, 413, "TooLarge", "RESOURCE_EXHAUSTED")


def worker_died() -> Failure:
    return from_handler("Worker died.", 500)


def from_handler(text: str, status: int) -> Failure:
    code = _CODES.get(status, "FAILED_PRECONDITION" if 400 <= status < 500 else "INTERNAL")
    suffix = f"\norg.pytorch.serve.http.{_INTERNAL}"
    return Failure(text, 507 if status == 413 else status, _INTERNAL, code, suffix)
