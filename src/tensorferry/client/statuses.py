"""Turns the statuses of every engine into errors that say what to do.

The status code is not enough, so the text is read too. In TorchServe most codes are INTERNAL, a
handler's exception looks like a dead server, and an oversized request looks like a cancelled one.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import grpc

from tensorferry import errors
from tensorferry.client.call import Call
from tensorferry.client.retries import Loading, NotSent, QueueFull, Retryable, WorkerDied, refused
from tensorferry.errors import printable, quoted
from tensorferry.protocol import sessions
from tensorferry.protocol.calls import STILL_LOADING, WORKER_DIED
from tensorferry.protocol.frames import ENGINE_HEADER

_FROM_WORKER = "\norg.pytorch.serve.http.InternalServerException"
_ENGINES = {"native": "the native server", "ray": "Ray Serve"}
_TORCHSERVE = re.compile(
    r"org\.pytorch\.serve|^Token Authori|^Model (not found|version)|no worker to"
)
_DEADLINE_SLACK_S = 0.005
_KEY_REFUSED = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED
_RESET_WITH_CANCEL = re.compile(r"RST_STREAM with error code 8\b")
_NO_CONNECTION = re.compile("failed to connect|connections to all backends|resol(ution|ving)")
_OVER_SERVERS_LIMIT = re.compile("larger than max_re|SERVER: Received message larger")
_RAY_LOST_IT = re.compile(r"The actor (died|experienced|\w+ is unavailable)|Failed to retrieve obj")
_TLS_FAULT = re.compile(r"CERTIFICATE_VERIFY|WRONG_VERSION|[Hh]ostname [Vv]erification|Peer name")


class Status(NamedTuple):
    code: grpc.StatusCode
    details: str
    engine: str = ""  # if the server has said which it is

    @classmethod
    def of(cls, error: grpc.RpcError) -> Status:
        metadata: Any = error.trailing_metadata() or ()
        trailers = dict(iter(metadata))
        return cls(error.code(), error.details() or "", str(trailers.get(ENGINE_HEADER, "")))

    def sender(self, address: str) -> str:
        unnamed = "TorchServe" if _TORCHSERVE.search(self.details) else "the server"
        return server_at(address, self.engine, unnamed)


def server_at(address: str, engine: str, unnamed: str = "the server") -> str:
    return f"{_ENGINES.get(engine, unnamed)} at {address}"


def _came_from_handler(status: Status) -> bool:
    """True if a live handler raised, which only one that is not a TensorHandler does."""
    details = status.details
    return details.endswith(_FROM_WORKER) and not details.startswith(WORKER_DIED)


def refuses_key(status: Status) -> bool:
    """TorchServe says PERMISSION_DENIED, and proxies also say UNAUTHENTICATED."""
    return status.code in _KEY_REFUSED and not _came_from_handler(status)


def may_be_too_large(status: Status) -> bool:
    """TorchServe resets an oversized request in this way. So do proxies, for other reasons."""
    is_cancelled = status.code is grpc.StatusCode.CANCELLED
    return is_cancelled and bool(_RESET_WITH_CANCEL.search(status.details))


def too_large(address: str, request_size: int) -> errors.TooLarge:
    error = errors.TooLarge(
        f"TorchServe at {address} cut off a request of {request_size:,} bytes, as it does with one "
        "over max_request_size (6,553,500 by default); raise that in config.properties"
    )
    return refused(error)


def out_of_descriptors(address: str) -> errors.Unavailable:
    return errors.Unavailable(
        f"cannot call the server at {address}, as this process has too many open files; "
        "close files and clients that it no longer needs, or raise ulimit -n"
    )


def unreachable(address: str, cause: str) -> NotSent:
    return NotSent(
        f"cannot reach the server at {address}; check that it is running, "
        "that this is its grpc_inference_port (7070 by default), and whether it needs "
        f"credentials= for TLS, or a certificate=. {cause}"
    )


def tls_failed(address: str, cause: str) -> str:
    return (
        f"TLS with the server at {address} failed; check that it uses TLS (enable_grpc_ssl=true), "
        "that credentials= trusts its certificate, that the certificate names this host, and "
        f"whether it needs a certificate= of yours. {cause}"
    )


def _rest(details: str, start: str) -> str:
    return printable(details.removeprefix(start)[:500])


def explain(
    status: Status, call: Call, address: str, request_size: int, auth_advice: str
) -> errors.Error:
    code, details, _ = status
    model = f"model {quoted(call.model)}"
    server = status.sender(address)

    if _came_from_handler(status):
        said = quoted(details.removesuffix(_FROM_WORKER), 1000)
        if code is grpc.StatusCode.INVALID_ARGUMENT:
            return errors.InvalidInput(f"the handler of {model} refused the request: {said}")
        return errors.InferenceError(
            f"the handler of {model} failed with {said}; the cause is in the server's log"
        )
    if details.startswith(sessions.LOST):
        return errors.SessionLost(f"{server} has lost the session: {_rest(details, sessions.LOST)}")
    if details.startswith(sessions.FULL):
        return errors.Unavailable(
            f"{server} has no room for sessions: {_rest(details, sessions.FULL)}"
        )
    if details.startswith(WORKER_DIED):
        return WorkerDied.during(call, server)
    if _RAY_LOST_IT.match(details):
        return Retryable(f"Ray at {address} lost the process that held the call, or its node")
    if refuses_key(status):
        return errors.Unauthorized(f"{server} refused the call: {auth_advice}")
    if details.startswith("Model not found"):
        return errors.ModelNotFound(
            f"{server} has no {model}; tensorferry status lists those it has"
        )
    if details.startswith("Parameter model_name"):
        return errors.ModelNotFound("the model's name is empty")
    if details.startswith("Model version"):
        return errors.ModelNotFound(
            f"{server} has {model}, but not in version {quoted(call.version)}"
            + (
                f'; versions are text, such as "{call.version}.0"'
                if call.version.isdecimal()
                else ""
            )
        )
    if "has no worker to serve" in details:
        why = details.partition("inference request: ")[2]
        return (
            Loading(f"{server} is loading {model}")
            if why == STILL_LOADING
            else QueueFull.of(call, server, why)
        )
    cancelled = code is grpc.StatusCode.CANCELLED
    if code is grpc.StatusCode.DEADLINE_EXCEEDED or (cancelled and call.left() < _DEADLINE_SLACK_S):
        return call.timed_out()
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and _OVER_SERVERS_LIMIT.search(details):
        limit = "max_response_size" if "max_response_size" in details else "max_request_size"
        return errors.TooLarge(f"the call is over the {limit} of {server}: {quoted(details, 200)}")
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        error = errors.TooLarge(
            f"a message is over this client's max_reply_bytes or options: {details}"
        )
        return refused(error) if "Sent message" in details else error
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return errors.Unavailable(
            f"{address} speaks gRPC but has no inference service for this client; "
            "use the server's grpc_inference_port (7070 by default)"
        )
    said = quoted(details, 300)
    if code is grpc.StatusCode.UNKNOWN and not details:
        return errors.Unavailable(
            f"{server} failed on a request of {request_size:,} bytes, as TorchServe does when its "
            "JVM is out of memory; see its log, and send less or raise -Xmx in vmargs"
        )
    if code is not grpc.StatusCode.UNAVAILABLE:
        kind = Retryable if cancelled or "RST_STREAM" in details else errors.Unavailable
        return kind(f"{server} ended the call with {code.name}: {said}")
    if _TLS_FAULT.search(details):
        return errors.Unavailable(tls_failed(address, f"gRPC says {said}"))
    if "connect an http1.x server" in details:
        return NotSent(
            f"{address} answers in HTTP/1, as a server's HTTP ports (8080 to 8082) do; "
            "use its grpc_inference_port (7070 by default), or a proxy that passes HTTP/2"
        )
    if _NO_CONNECTION.search(details):
        return unreachable(address, f"gRPC says {said}")
    return Retryable(f"the connection to {server} was lost during the call: {said}")
