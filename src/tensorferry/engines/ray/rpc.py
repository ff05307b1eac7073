"""TorchServe's gRPC service, for Ray's proxy. Its messages pass through Ray as raw bytes."""

from typing import Any, NamedTuple

import grpc

from tensorferry.protocol import service


def ray_servicer(servicer: Any, server: Any) -> None:
    """For Ray Serve's `grpc_servicer_functions`: makes its proxy take TorchServe's RPCs."""
    methods: dict[str, Any] = {
        "Ping": grpc.unary_unary_rpc_method_handler(servicer.Ping),
        "Predictions": grpc.unary_unary_rpc_method_handler(servicer.Predictions),
        "StreamPredictions": grpc.unary_stream_rpc_method_handler(servicer.StreamPredictions),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.NAME, methods)])


class Answer(NamedTuple):
    """A response that is serialized already, in the form that Ray expects."""

    message: bytes = b""

    def SerializeToString(self) -> bytes:
        return self.message
