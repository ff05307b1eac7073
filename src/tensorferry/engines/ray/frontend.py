"""The application's ingress. It checks a caller's key, and passes the call to the right model."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import hmac
import json
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping
from typing import Any

from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette import responses
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from tensorferry.engines.ray.rpc import Answer
from tensorferry.errors import Error
from tensorferry.front import http, rpc
from tensorferry.front.keys import key_of
from tensorferry.front.transfers import Transfers
from tensorferry.protocol import calls, ids
from tensorferry.protocol.calls import Call, Failure, Limits, Response

_HEALTHY = {"status": "Healthy"}


def digest_of(key: bytes) -> bytes:
    """The frontend gets only this digest, so the key itself is stored nowhere in the cluster."""
    return hashlib.sha256(key).digest()


class Frontend:
    """`models` has Ray's handles by name and version. The version "" is the default one."""

    name = "ray"

    def __init__(
        self, models: Mapping[str, Mapping[str, Any]], key_digest: bytes | None, limits: Limits
    ) -> None:
        self._models = {
            name: {v: handle.options(method_name="run", stream=True) for v, handle in each.items()}
            for name, each in models.items()
        }
        self._key_digest = key_digest
        self.max_request = limits.request
        self.transfers = Transfers(max(limits))

    # Ray calls the method that has the RPC's name, and __call__ for HTTP.

    async def Ping(self, request: bytes, grpc_context: Any) -> Answer:
        try:
            self.check_key(rpc.authorization_in(grpc_context.invocation_metadata()))
        except Failure as failure:
            rpc.set_failure(grpc_context, failure, self.name)
        return Answer(rpc.text_response(json.dumps(_HEALTHY)))

    async def Predictions(self, request: bytes, grpc_context: Any) -> Answer:
        origin = rpc.origin_of(grpc_context)
        try:
            self.check_key(rpc.authorization_in(grpc_context.invocation_metadata()))
            return Answer(await rpc.predictions(self, request, origin))
        except Failure as failure:
            rpc.set_failure(grpc_context, failure.of_call(origin.id), self.name)
            return Answer()

    async def StreamPredictions(self, request: bytes, grpc_context: Any) -> AsyncIterator[Answer]:
        origin = rpc.origin_of(grpc_context)
        messages = rpc.stream_predictions(self, request, origin)
        try:
            self.check_key(rpc.authorization_in(grpc_context.invocation_metadata()))
            async for message in messages:
                yield Answer(message)
        except Failure as failure:
            rpc.set_failure(grpc_context, failure.of_call(origin.id), self.name)
            # Ray's proxy sends a stream's status only after an exception, and logs its text.
            raise Error(f"a stream ended with {failure.code}") from None
        finally:
            await messages.aclose()

    async def __call__(self, request: Request) -> responses.Response:
        return _HttpAnswer(self)

    def check_key(self, authorization: str) -> None:
        if self._key_digest is None:
            return
        if not hmac.compare_digest(digest_of(key_of(authorization)), self._key_digest):
            raise calls.no_key()

    def sole_model(self) -> str:
        return next(iter(self._models)) if len(self._models) == 1 else ""

    def model_names(self) -> Collection[str]:
        return self._models.keys()

    def versions_of(self, name: str) -> Collection[str]:
        if name not in self._models:
            raise calls.no_model(name)
        return [version for version in self._models[name] if version]

    def is_ready(self, name: str = "", version: str = "") -> bool:
        if name and version not in ("", *self.versions_of(name)):
            raise calls.no_version(name, version)
        return True

    async def run(self, call: Call) -> AsyncGenerator[Response, None]:
        if call.model not in self._models:
            raise calls.no_model(call.model)
        if call.version not in self._models[call.model]:
            raise calls.no_version(call.model, call.version)
        stream = self._models[call.model][call.version].remote(call)
        has_ended = False
        try:
            async for response in stream:
                if isinstance(response, Failure):
                    raise response
                has_ended = response.is_final
                yield response
        except BackPressureError:
            raise calls.no_worker(call.model, "its queue is full") from None
        except DeploymentUnavailableError:
            raise calls.no_worker(call.model, "it failed to load") from None
        except (RayActorError, ObjectLostError, OutOfMemoryError):
            if not has_ended:
                raise calls.worker_died() from None
        except (Failure, GeneratorExit, asyncio.CancelledError):
            stream.cancel()  # or an endless stream would occupy its replica forever
            raise


class _HttpAnswer(responses.Response):
    """Ray calls a response with the connection, as any ASGI application is called."""

    def __init__(self, frontend: Frontend) -> None:
        super().__init__()
        self._frontend = frontend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        origin = ids.origin_in(request.headers)
        send = functools.partial(_send_without_id, send)
        try:
            self._frontend.check_key(request.headers.get("authorization", ""))
            if scope["path"] == "/ping":
                await responses.JSONResponse(_HEALTHY)(scope, receive, send)
            else:
                await http.predict(request, send, self._frontend, origin)
        except Failure as failure:
            response = http.write_failure(failure.of_call(origin.id), self._frontend.name)
            await response(scope, receive, send)


async def _send_without_id(send: Send, message: Message) -> None:
    """Ray's proxy adds the request's id to each response, which would then have it twice."""
    if message["type"] == "http.response.start":
        headers = [pair for pair in message["headers"] if pair[0] != ids.HEADER.encode()]
        message = {**message, "headers": headers}
    await send(message)
