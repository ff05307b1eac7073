"""The management API over HTTP."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from tensorferry.engines.native.management import uploads
from tensorferry.engines.native.management.api import Management
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.ports.listeners import Listeners
from tensorferry.engines.native.ports.routes import check_key
from tensorferry.engines.native.ports.web import Route
from tensorferry.errors import quoted
from tensorferry.front import http
from tensorferry.front.keys import API, MANAGEMENT, Keys
from tensorferry.interop.fields import JSON, media_type_of
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Failure

_MAX_JSON_BYTES = 2**16
_MODEL = "/models/(?P<model_name>[^/]+)"
_VERSION = "/(?P<model_version>[^/]+)"
_OWN_PATHS = re.compile("/token|/(tensorferry|models)(/(?!.*/invoke$).*)?")
_MANAGEMENT_ROUTES = {  # for each path, the method of `Management` by HTTP's
    re.compile("/models"): {"GET": "list_models", "POST": "register"},
    re.compile(f"{_MODEL}{_VERSION}/set-default"): {"PUT": "set_default"},
    re.compile(f"{_MODEL}(?:{_VERSION})?"): {
        "GET": "describe",
        "PUT": "scale",
        "DELETE": "unregister",
    },
}


class ManagementRoutes:
    def __init__(self, models: Models, keys: Keys, listeners: Listeners) -> None:
        self._models = models
        self._keys = keys
        self._listeners = listeners
        self._management = Management(models)

    async def answer(self, request: Request, send: Send) -> Response:
        path = request.scope["path"].rstrip("/")
        if path == "/token":
            check_key(request, API, self._keys, self._listeners)
            self._keys.replace(request.query_params.get("type", ""))
            return Response()
        check_key(request, MANAGEMENT, self._keys, self._listeners)
        if match := re.fullmatch("/v1/models/([^/]+)", path):  # KServe's
            return JSONResponse({"name": match[1], "ready": self._models.is_ready(match[1])})
        if path == "/tensorferry" and request.method == "GET":
            has_model_api = self._models.config.has_model_api
            return JSONResponse({"engine": self._models.name, "enable_model_api": has_model_api})
        if path == "/tensorferry/deploy" and request.method == "POST":
            return await self._deploy(request)
        for route, methods in _MANAGEMENT_ROUTES.items():
            if match := route.fullmatch(path):
                if request.method not in methods:
                    text = "Requested method is not allowed, please refer to API document."
                    raise Failure(text, 405, "MethodNotAllowedException", "UNIMPLEMENTED")
                names = {name: text for name, text in match.groupdict().items() if text}
                given = {**request.query_params, **await _parameters_in(request), **names}
                _check_bounds(given)
                status, document = await getattr(self._management, methods[request.method])(given)
                return JSONResponse(document, status)
        raise calls.not_found(f"{quoted(path)} is not served; the models are under /models")

    def beside(self, inference: Route) -> Route:
        """For one address that takes both calls and management. Each keeps its own key."""

        async def answer(request: Request, send: Send) -> Response | None:
            is_ours = _OWN_PATHS.fullmatch(request.scope["path"].rstrip("/"))
            return await (self.answer if is_ours else inference)(request, send)

        return answer

    async def _deploy(self, request: Request) -> Response:
        self._management.check_model_api()
        async with uploads.received(request) as upload:
            work = self._management.deploy(upload, request.query_params)
            status, document = await http.while_connected(
                request, work
            )  # a killed command undoes it
        return JSONResponse(document, status)


def _check_bounds(given: Mapping[str, str]) -> None:
    """Only over gRPC does TorchServe take a negative number of workers for its default."""
    for key in ("min_worker", "max_worker"):
        if given.get(key, "").startswith("-"):
            raise calls.bad_request(f"expected {key} to be 0 or more, got {quoted(given[key])}")


async def _parameters_in(request: Request) -> dict[str, str]:
    """A request to register a model may give its parameters as JSON."""
    body = b"".join(await http.read_body(request, _MAX_JSON_BYTES))
    if not body or media_type_of(request.headers.get("content-type", "")).lower() != JSON:
        return {}
    try:
        document: dict[str, Any] = json.loads(body)
        return {name: str(value) for name, value in document.items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise calls.bad_request("expected the body to be a JSON object") from None
