"""What the HTTP ports for inference and for metrics answer."""

from __future__ import annotations

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from tensorferry.engines.native.health import Health
from tensorferry.engines.native.listeners import Listeners
from tensorferry.engines.native.models import Models
from tensorferry.front import http
from tensorferry.front.keys import INFERENCE, Keys, key_of
from tensorferry.protocol import calls


class Routes:
    def __init__(self, models: Models, keys: Keys, health: Health, listeners: Listeners) -> None:
        self._models = models
        self._keys = keys
        self._health = health
        self._listeners = listeners

    async def inference(self, request: Request, send: Send) -> Response | None:
        path = request.scope["path"].rstrip("/")
        if answer := self._health.answer(path):
            return JSONResponse(answer[1], answer[0])
        check_key(request, INFERENCE, self._keys, self._listeners)
        if path == "/ping":
            is_ready = self._health.is_ready()
            status = "Healthy" if is_ready else "Unhealthy"
            return JSONResponse({"status": status}, 200 if is_ready else 500)
        await http.predict(request, send, self._models)
        return None

    async def metrics(self, request: Request, send: Send) -> Response:
        if answer := self._health.answer(request.scope["path"]):
            return JSONResponse(answer[1], answer[0])
        if request.scope["path"] != "/metrics":
            raise calls.not_found("the metrics are under /metrics")
        text = self._models.metrics.text(request.query_params.getlist("name[]"))
        return Response(text, media_type=CONTENT_TYPE_LATEST)


def check_key(request: Request, kind: str, keys: Keys, listeners: Listeners) -> None:
    keys.check(kind, key_of(request.headers.get("authorization", "")))
    listeners.trust(tuple(request.scope["client"] or ()))
