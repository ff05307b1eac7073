"""What the HTTP ports for inference and for metrics answer."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import re
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import Send

from tensorferry import __version__
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.ports.health import Health
from tensorferry.engines.native.ports.listeners import Listeners
from tensorferry.engines.native.ports.scrape import Scrape
from tensorferry.engines.native.ports.signatures import Signatures
from tensorferry.engines.native.reporting import reports
from tensorferry.front import http
from tensorferry.front.keys import INFERENCE, Keys, key_of
from tensorferry.interop.openapi.document import document
from tensorferry.protocol import calls, ids
from tensorferry.protocol.calls import Failure

_PAGE = Path(__file__).with_name("docs.html")
# The failures that come before a version is found, and so are in no version's tally.
_STRAYS = (
    "InvalidKeyException",
    "ModelNotFoundException",
    "ModelVersionNotFoundException",
    "ResourceNotFoundException",
)


class Routes:
    def __init__(self, models: Models, keys: Keys, health: Health, listeners: Listeners) -> None:
        self._models = models
        self._keys = keys
        self._health = health
        self._listeners = listeners
        self._signatures = Signatures(models)
        self._page = _PAGE.read_text("utf-8")

    async def inference(self, request: Request, send: Send) -> Response | None:
        path = request.scope["path"].rstrip("/")
        if answer := self._health.answer(path):
            return JSONResponse(answer[1], answer[0])
        if path == "/docs":  # it names no model, and a browser cannot send the key for it
            return HTMLResponse(self._page, headers=_page_headers(self._page))
        origin = ids.origin_in(http.headers_of(request))
        try:
            return await self._with_key(request, send, path, origin)
        except Failure as failure:
            self._models.metrics.strays += failure.kind in _STRAYS
            if failure.request_id or http.route_of(request) is None:  # reported, or not a call
                raise
            raise reports.refused(origin, "http", failure) from None

    async def _with_key(
        self, request: Request, send: Send, path: str, origin: ids.Origin
    ) -> Response | None:
        check_key(request, INFERENCE, self._keys, self._listeners)
        if path == "/openapi.json":
            return await self._openapi()
        if path == "/ping":
            is_ready = self._health.is_ready()
            status = "Healthy" if is_ready else "Unhealthy"
            return JSONResponse({"status": status}, 200 if is_ready else 500)
        await http.predict(request, send, self._models, origin)
        return None

    async def metrics(self, request: Request, send: Send) -> Response:
        if answer := self._health.answer(request.scope["path"]):
            return JSONResponse(answer[1], answer[0])
        if request.scope["path"] != "/metrics":
            raise calls.not_found("the metrics are under /metrics")
        style = request.query_params.get("style")
        if style not in (None, "standard"):
            raise calls.bad_request("expected style=standard, or no style")
        scrape = Scrape(self._models, is_standard=style is not None)
        text = await asyncio.to_thread(scrape.text, request.query_params.getlist("name[]"))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _openapi(self) -> Response:
        entries = await self._signatures.entries()
        needs_key = not self._keys.allows(INFERENCE, b"")
        text = await asyncio.to_thread(document, entries, __version__, needs_key=needs_key)
        return Response(text, media_type="application/json")


def check_key(request: Request, kind: str, keys: Keys, listeners: Listeners) -> None:
    keys.check(kind, key_of(http.headers_of(request).get("authorization", "")))
    listeners.trust(tuple(request.scope["client"] or ()))


def _page_headers(page: str) -> dict[str, str]:
    """The page may run only its own script and style, and call only this server."""
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:"]
    for tag, content in re.findall(r"(?s)<(script|style)>(.*?)</\1>", page):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    policy += ["base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"]
    policy.append("require-trusted-types-for 'script'")
    return {"content-security-policy": "; ".join(policy), "x-content-type-options": "nosniff"}
