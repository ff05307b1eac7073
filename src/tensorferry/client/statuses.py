"""What TorchServe's gRPC statuses really mean.

Most are INTERNAL, a handler's exception looks like a dead server, and a request that is too
large looks like a cancelled one. So the text and the circumstances decide, not the code alone.
"""

from typing import NamedTuple

import grpc

from tensorferry import errors
from tensorferry.errors import quoted

_FROM_WORKER = "\norg.pytorch.serve.http.InternalServerException"
_WORKER_DIED = "Worker died."


class Attempt(NamedTuple):
    """The circumstances of a failed call."""

    address: str
    model: str
    version: str
    request_size: int
    timeout: float | None
    out_of_time: bool
    auth_advice: str


def _came_from_handler(status: grpc.RpcError) -> bool:
    """True if a live handler raised, which only one that is not a TensorHandler does."""
    details = status.details() or ""
    return details.endswith(_FROM_WORKER) and not details.startswith(_WORKER_DIED)


def explain(status: grpc.RpcError, attempt: Attempt) -> errors.Error:
    code, details = status.code(), status.details() or ""
    model, server = f"model {quoted(attempt.model)}", f"TorchServe at {attempt.address}"

    if _came_from_handler(status):
        said = quoted(details.removesuffix(_FROM_WORKER), 1000)
        if code is grpc.StatusCode.INVALID_ARGUMENT:
            return errors.InvalidInput(f"the handler of {model} refused the request: {said}")
        return errors.InferenceError(
            f"the handler of {model} failed with {said}; the cause is in the server's log"
        )
    if details.startswith(_WORKER_DIED):
        return errors.Unavailable(
            f"the worker for {model} died during the call, and TorchServe will restart it. It "
            "was killed (for lack of memory, say), ran past responseTimeout, or its handler "
            "sent a reply over max_response_size; the server's log tells which"
        )
    if code is grpc.StatusCode.PERMISSION_DENIED:
        return errors.Unauthorized(f"{server} refused the call: {attempt.auth_advice}")
    if details.startswith("Model not found"):
        return errors.ModelNotFound(
            f"{server} has no {model}; use the --model-name of an archive that it loaded"
        )
    if details.startswith("Parameter model_name"):
        return errors.ModelNotFound("the model's name is empty")
    if details.startswith("Model version"):
        return errors.ModelNotFound(
            f"{server} has {model}, but not in version {quoted(attempt.version)}"
        )
    if "has no worker to serve" in details:
        return errors.Unavailable(
            f"{model} has no workers, or its queue is full; "
            "try again, add workers, or raise job_queue_size in config.properties"
        )
    cancelled = code is grpc.StatusCode.CANCELLED
    if code is grpc.StatusCode.DEADLINE_EXCEEDED or (cancelled and attempt.out_of_time):
        return errors.Timeout(
            f"{model} gave no answer within {attempt.timeout or 0:g} s; raise timeout=, "
            "or look in the server's log for a model that fails to load"
        )
    if cancelled and "RST_STREAM" in details:
        return errors.TooLarge(
            f"{server} cut off a request of {attempt.request_size:,} bytes, as it does with one "
            "over max_request_size (6,553,500 by default); raise that in config.properties"
        )
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return errors.TooLarge(
            f"a message is over this client's max_reply_bytes or options: {details}"
        )
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return errors.Unavailable(
            f"{attempt.address} speaks gRPC but is not TorchServe's inference service; "
            "use its grpc_inference_port (7070 by default)"
        )
    if code is not grpc.StatusCode.UNAVAILABLE:
        return errors.Unavailable(
            f"{server} ended the call with {code.name}: {quoted(details, 300)}"
        )
    return errors.Unavailable(
        f"cannot reach {server}; check that it runs, and that this is its grpc_inference_port "
        f"(7070 by default). gRPC says {quoted(details, 300)}"
    )
