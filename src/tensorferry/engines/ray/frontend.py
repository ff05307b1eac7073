"""The application's ingress. It runs a `Supervisor`, and takes the calls from Ray's own proxies."""

from __future__ import annotations

import functools
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from starlette import responses
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from tensorferry.engines.native.ports.health import Health
from tensorferry.engines.native.ports.listeners import Listeners
from tensorferry.engines.native.ports.routes import Routes
from tensorferry.engines.ray import ray_internals
from tensorferry.engines.ray.models import RayModels
from tensorferry.engines.ray.rpc import Answer
from tensorferry.engines.ray.supervisor import Supervisor
from tensorferry.engines.ray.table import Table
from tensorferry.errors import Error
from tensorferry.front import http, rpc
from tensorferry.front.keys import INFERENCE, key_of
from tensorferry.protocol import ids
from tensorferry.protocol.calls import Failure


class Frontend:
    """`handles` has Ray's handle for each model's deployment, by its name."""

    async def __init__(self, table: Table, handles: Mapping[str, Any]) -> None:  # type: ignore[misc]
        if table.is_local:
            ray_internals.keep_replica_on_loopback()
        self._models = models = RayModels(table)
        models.has_started = True
        models.takes_sequences = False  # the proxy spreads a caller's calls over our replicas
        self._routes = Routes(models, models.keys, Health(models), Listeners())
        self._supervisor = Supervisor(table, handles, models)
        await self._supervisor.start()

    def __del__(self) -> None:
        self._supervisor.stop()

    def check_health(self) -> None:
        self._models.check()

    # Ray calls the method that has the RPC's name, and __call__ for HTTP.

    async def Ping(self, request: bytes, grpc_context: Any) -> Answer:
        try:
            self._check_key(grpc_context)
        except Failure as failure:
            rpc.set_failure(grpc_context, failure, self._models.name)
        status = "Healthy" if self._models.is_ready() else "Unhealthy"
        return Answer(rpc.text_response(json.dumps({"status": status})))

    async def Predictions(self, request: bytes, grpc_context: Any) -> Answer:
        origin = rpc.origin_of(grpc_context)
        try:
            self._check_key(grpc_context)
            return Answer(await rpc.predictions(self._models, request, origin))
        except Failure as failure:
            rpc.set_failure(grpc_context, failure.of_call(origin.id), self._models.name)
            return Answer()

    async def StreamPredictions(self, request: bytes, grpc_context: Any) -> AsyncIterator[Answer]:
        origin = rpc.origin_of(grpc_context)
        messages = rpc.stream_predictions(self._models, request, origin)
        try:
            self._check_key(grpc_context)
            async for message in messages:
                yield Answer(message)
        except Failure as failure:
            rpc.set_failure(grpc_context, failure.of_call(origin.id), self._models.name)
            # Ray's proxy sends a stream's status only after an exception, and logs its text.
            raise Error(f"a stream ended with {failure.code}") from None
        finally:
            await messages.aclose()

    async def __call__(self, request: Request) -> responses.Response:
        return _HttpAnswer(self._routes)

    def _check_key(self, context: Any) -> None:
        authorization = rpc.authorization_in(context.invocation_metadata())
        self._models.keys.check(INFERENCE, key_of(authorization))


class _HttpAnswer(responses.Response):
    """Ray calls a response with the connection, as any ASGI application is called."""

    def __init__(self, routes: Routes) -> None:
        super().__init__()
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        send = functools.partial(_send_without_id, send)
        try:
            response = await self._routes.inference(Request(scope, receive), send)
        except Failure as failure:
            response = http.write_failure(failure, RayModels.name)
        if response:
            await response(scope, receive, send)


async def _send_without_id(send: Send, message: Message) -> None:
    """Ray's proxy adds the request's id to each response, which would then have it twice."""
    if message["type"] == "http.response.start":
        headers = [pair for pair in message["headers"] if pair[0] != ids.HEADER.encode()]
        message = {**message, "headers": headers}
    await send(message)
