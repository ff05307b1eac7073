"""The application's ingress. It checks a caller's key, and passes the call to the right model."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette import responses
from starlette.requests import Request

from tensorferry.errors import Error
from tensorferry.hosts.ray import calls, http, rpc
from tensorferry.hosts.ray.calls import Call, Failure, Limits, Response

_HEALTHY = {"status": "Healthy"}


def digest_of(key: str) -> bytes:
    """The frontend gets only this digest, so the key itself is stored nowhere in the cluster."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Frontend:
    """`models` has Ray's handles by name and version. The version "" is the default one."""

    def __init__(
        self, models: Mapping[str, Mapping[str, Any]], key_digest: bytes | None, limits: Limits
    ) -> None:
        self._models = {
            name: {v: handle.options(method_name="run", stream=True) for v, handle in each.items()}
            for name, each in models.items()
        }
        self._key_digest, self._limits = key_digest, limits

    # Ray calls the method that has the RPC's name, and __call__ for HTTP.

    async def Ping(self, request: bytes, grpc_context: Any) -> rpc.Answer:
        try:
            self._check_key(rpc.authorization_of(grpc_context))
        except Failure as failure:
            rpc.set_failure(grpc_context, failure)
        return rpc.Answer(json.dumps(_HEALTHY).encode())

    async def Predictions(self, request: bytes, grpc_context: Any) -> rpc.Answer:
        try:
            async for response in self._run(self._read_rpc(request, grpc_context)):
                if not response.is_final:
                    text = "this handler streams its reply; call StreamPredictions"
                    raise calls.from_handler(text, 400)
            return rpc.Answer(response.body)
        except Failure as failure:
            rpc.set_failure(grpc_context, failure)
            return rpc.Answer()

    async def StreamPredictions(
        self, request: bytes, grpc_context: Any
    ) -> AsyncIterator[rpc.Answer]:
        try:
            async for response in self._run(self._read_rpc(request, grpc_context)):
                yield rpc.Answer(response.body)
        except Failure as failure:
            rpc.set_failure(grpc_context, failure)
            # Ray's proxy sends a stream's status only after an exception, and logs its text.
            raise Error(f"a stream ended with {failure.code}") from None

    async def __call__(self, request: Request) -> responses.Response:
        try:
            self._check_key(request.headers.get("authorization", ""))
            if request.scope["path"] == "/ping":
                return responses.JSONResponse(_HEALTHY)
            stream = self._run(await http.read_call(request, self._limits.request))
            first = await stream.__anext__()
        except Failure as failure:
            return http.write_failure(failure)
        headers = http.sendable(first.headers)
        if first.is_final:
            return responses.Response(await _single_body(first, stream), first.status, headers)
        return responses.StreamingResponse(_bodies(first, stream), first.status, headers)

    def _check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        if self._key_digest is None:
            return
        if scheme != "Bearer" or not hmac.compare_digest(digest_of(key.strip()), self._key_digest):
            raise calls.no_key()

    def _read_rpc(self, request: bytes, context: Any) -> Call:
        self._check_key(rpc.authorization_of(context))
        if len(request) > self._limits.request:
            raise calls.too_large("request", self._limits.request)
        return rpc.read_call(request)

    async def _run(self, call: Call) -> AsyncIterator[Response]:
        if call.model not in self._models:
            raise calls.no_model(call.model)
        if call.version not in self._models[call.model]:
            raise calls.no_version(call)
        stream, has_ended = self._models[call.model][call.version].remote(call), False
        try:
            async for response in stream:
                if isinstance(response, Failure):
                    raise response
                if len(response.body) > self._limits.large_response:
                    raise calls.too_large("response", self._limits.large_response)
                has_ended = response.is_final
                yield response
        except BackPressureError:
            raise calls.no_worker(call, "its queue is full") from None
        except DeploymentUnavailableError:
            raise calls.no_worker(call, "it failed to load") from None
        except (RayActorError, ObjectLostError, OutOfMemoryError):
            if not has_ended:
                raise calls.worker_died() from None
        except (Failure, GeneratorExit, asyncio.CancelledError):
            stream.cancel()  # or an endless stream would occupy its replica forever
            raise


async def _single_body(first: Response, rest: AsyncIterator[Response]) -> bytes:
    async for _ in rest:  # Ray counts a call until its stream has been read to the end
        pass
    return first.body


async def _bodies(first: Response, rest: AsyncIterator[Response]) -> AsyncIterator[bytes]:
    yield first.body
    async for response in rest:
        yield response.body
