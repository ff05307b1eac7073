"""TorchServe's gRPC service, for Ray's proxy. Its messages pass through Ray as raw bytes."""

from __future__ import annotations

from typing import Any, NamedTuple

import grpc

from tensorferry.errors import Error
from tensorferry.hosts.ray.calls import Call, Failure, Field, bad_request
from tensorferry.interop.bounds import Budget
from tensorferry.interop.protobuf import ProtoFields, sized_prefix
from tensorferry.protocol import service

_MAX_TEXT_BYTES = 2000  # gRPC drops a status of over 8 KiB, and escaping can triple it


def ray_servicer(servicer: Any, server: Any) -> None:
    """For Ray Serve's `grpc_servicer_functions`: makes its proxy take TorchServe's RPCs."""
    methods: dict[str, Any] = {
        "Ping": grpc.unary_unary_rpc_method_handler(servicer.Ping),
        "Predictions": grpc.unary_unary_rpc_method_handler(servicer.Predictions),
        "StreamPredictions": grpc.unary_stream_rpc_method_handler(servicer.StreamPredictions),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.NAME, methods)])


class Answer(NamedTuple):
    """A PredictionResponse. Ping's response has the same layout, so this serves for both."""

    body: bytes = b""

    def SerializeToString(self) -> bytes:
        return sized_prefix(service.PREDICTION, len(self.body)) + self.body


def read_call(request: bytes) -> Call:
    try:
        message = ProtoFields(memoryview(request), Budget())
        inputs = {
            entry.text(service.KEY): entry.blob(service.VALUE)
            for entry in message.messages(service.INPUT)
        }
        name, version = message.text(service.MODEL_NAME), message.text(service.MODEL_VERSION)
    except Error as error:
        raise bad_request(f"the request is not a PredictionsRequest: {error}") from None
    if not name:
        raise bad_request("Parameter model_name is required.")
    return Call(name, version, [Field(key, "", value.tobytes()) for key, value in inputs.items()])


def authorization_of(context: Any) -> str:
    return str(dict(context.invocation_metadata()).get("authorization", ""))


def set_failure(context: Any, failure: Failure) -> None:
    context.set_code(grpc.StatusCode[failure.code])
    text = failure.text.encode()[:_MAX_TEXT_BYTES].decode(errors="ignore")
    context.set_details(text + failure.suffix)
