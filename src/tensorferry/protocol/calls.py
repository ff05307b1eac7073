"""What passes between a front and a worker, whichever protocol the caller used."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorferry.errors import Error
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.sessions import Turn

# A call's encoding: what its body is.
MESSAGE = "message"
STREAM = "stream"  # a message that asks for a stream of values
PROTOBUF = "protobuf"  # TorchServe's PredictionsRequest
TRITON = "triton"  # Triton's ModelInferRequest
TRITON_ABOUT = "triton about"  # nothing: a caller of Triton's asks for a model's metadata
HTTP = "http"  # whatever its Content-Type says
DESCRIBE = "describe"  # nothing: the management API asks the handler about itself

# In a response's headers, this asks the front to send it as a server-sent event. No caller sees it.
AS_EVENT = ":event"
EVENTS = "text/event-stream"

MAX_FIELDS = 10_000  # of a form or a PredictionsRequest
LEAST_RESPONSE_BYTES = 2**12  # what an unread response counts as, however small it is
STILL_LOADING = "it is still loading"
BAD_REQUEST = "BadRequestException"
WORKER_DIED = "Worker died."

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


class Call(NamedTuple):
    """The front does not parse a body. A worker does, by its `encoding`."""

    model: str
    version: str  # empty for the default one
    encoding: str
    body: Sequence[bytes] = ()  # in the parts in which it arrived
    headers: Mapping[str, str] = {}  # of HTTP, with names in lower case
    query: str = ""  # a URL's query, on a route that adds it to the fields
    deadline: float = math.inf  # by the front's time.monotonic
    origin: Origin | None = None  # none for the server's own calls
    session: Turn | None = None  # on the native server, HTTP's headers may also name one


class Response(NamedTuple):
    body: Any  # bytes, or a view of shared memory
    status: int = 200
    headers: Mapping[str, str] = {}
    is_final: bool = True
    trailer: bytes = b""  # the timing, to be sent right after the body


class Limits(NamedTuple):
    """In bytes."""

    request: int
    response: int
    large_response: int  # the limit for a reply to our own client, and for a whole stream


class Model(NamedTuple):
    """What a worker is to serve, and how. Times are in seconds."""

    name: str
    version: str
    checksum: str  # of its archive
    batch_size: int
    batch_delay: float
    startup_timeout: float
    response_timeout: float
    limits: Limits
    handler: str = ""  # in place of the manifest's
    envelope: str = ""
    limits_image_pixels: bool = True
    metrics_config: str = ""  # in place of TorchServe's metrics.yaml


class Failure(Error):
    """An error that ends a call. The texts are TorchServe's, because clients match on them.

    `status` and `kind` are for HTTP. `code` is the gRPC status, and `suffix` is added to its text.
    """

    version = ""  # of the model, if one has refused the call

    def __init__(self, text: str, status: int, kind: str, code: str, suffix: str = "") -> None:
        super().__init__(text, status, kind, code, suffix)
        self.text = text.encode(errors="replace").decode()
        self.status = status
        self.kind = kind
        self.code = code
        self.suffix = suffix

    def of_call(self, request_id: str) -> Failure:
        """A copy with that id, as one failure may end many calls."""
        copy = Failure(*self.args)
        copy.request_id = request_id
        return copy


def no_key() -> Failure:
    text = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"
    return Failure(text, 400, "InvalidKeyException", "PERMISSION_DENIED")


def bad_request(text: str) -> Failure:
    return Failure(text, 400, BAD_REQUEST, "INTERNAL")


def no_model(name: str) -> Failure:
    return Failure(f"Model not found: {name}", 404, "ModelNotFoundException", "INTERNAL")


def no_version(name: str, version: str) -> Failure:
    text = f"Model version: {version} does not exist for model: {name}"
    return Failure(text, 404, "ModelVersionNotFoundException", "INTERNAL")


def no_worker(name: str, why: str) -> Failure:
    """The call did not run, so a client can safely retry it."""
    text = f'Model "{name}" has no worker to serve inference request: {why}'
    return Failure(text, 503, "ServiceUnavailableException", "INTERNAL")


def still_loading(name: str) -> Failure:
    return no_worker(name, STILL_LOADING)


def no_room(name: str) -> Failure:
    return no_worker(name, "the server has no room for its request just now")


def too_large(what: str, limit: int) -> Failure:
    text = f"the {what} is larger than max_{what}_size, which is {limit:,} bytes"
    return Failure(text, 413, "TooLarge", "RESOURCE_EXHAUSTED")


def unread_stream(limit: int) -> Failure:
    text = (
        f"the stream's unread values are larger than max_response_size, which is {limit:,} bytes, "
        "and other calls are waiting for its worker"
    )
    return Failure(text, 413, "TooLarge", "RESOURCE_EXHAUSTED")


def not_found(text: str) -> Failure:
    return Failure(text, 404, "ResourceNotFoundException", "NOT_FOUND")


def streams_its_reply() -> Failure:
    return from_handler("this handler streams its reply; call StreamPredictions", 400)


def worker_died() -> Failure:
    return from_handler(WORKER_DIED, 500)


def from_handler(text: str, status: int) -> Failure:
    code = _CODES.get(status, "FAILED_PRECONDITION" if 400 <= status < 500 else "INTERNAL")
    suffix = f"\norg.pytorch.serve.http.{_INTERNAL}"
    return Failure(text, 507 if status == 413 else status, _INTERNAL, code, suffix)
