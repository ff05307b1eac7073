"""TorchServe's gRPC service, for Ray's proxy. Its messages pass through Ray as raw bytes."""

import asyncio
import functools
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
    handlers: Any = grpc.method_handlers_generic_handler(service.NAME, methods)
    server.add_generic_rpc_handlers([handlers])  # Ray replaces each method with its own
    find = handlers.service

    def find_and_watch(details: grpc.HandlerCallDetails) -> Any:
        method = find(details)
        if method is None or not method.response_streaming:
            return method
        return grpc.unary_stream_rpc_method_handler(
            functools.partial(_write_stream, method.unary_stream)
        )

    handlers.service = find_and_watch


async def _write_stream(rays_method: Any, request: bytes, context: Any) -> None:
    """Ray cancels a call only if its caller leaves between messages, and not during a write."""
    messages = rays_method(request, context)
    async for message in messages:
        try:
            await context.write(message)
        except BaseException:
            task = asyncio.current_task()
            assert task
            task.cancel()  # which takes effect when Ray waits for the next message
            async for _ in messages:
                pass
            raise


class Answer(NamedTuple):
    """A response that is serialized already, in the form that Ray expects."""

    message: bytes = b""

    def SerializeToString(self) -> bytes:
        return self.message
