"""TorchServe's HTTP routes for inference."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Send

from tensorferry.errors import quoted
from tensorferry.front.engine import Engine
from tensorferry.front.transfers import Transfer
from tensorferry.interop import events
from tensorferry.interop.fields import fields_in
from tensorferry.protocol import calls, ids
from tensorferry.protocol.calls import Call, Failure, Response
from tensorferry.protocol.ids import Origin

_T = TypeVar("_T")
_PART_BYTES = 2**19
_MAX_NAMING_FORM_BYTES = 2**23  # of a form that the front reads, to find the model's name
_MAX_NAME_BYTES = 2**12
_WITHOUT_BODY = (204, 304)
_NAME = "(?P<name>[^/]+)"
_VERSION = "(?P<version>[^/]*)"
_ROUTES = [
    re.compile(rf"/(?P<verb>predictions|explanations)/{_NAME}(/{_VERSION}(/(?P<rest>.*))?)?"),
    re.compile(rf"/v1/models/{_NAME}:(?P<verb>predict|explain)"),
    re.compile(rf"/v2/models/{_NAME}/(?P<verb>infer|explain)"),
    # With no verb, the query's parameters are fields of the request.
    re.compile("/invocations"),
    re.compile(rf"/models/{_NAME}/invoke"),
    re.compile(rf"/{_NAME}(/{_VERSION})?/predict"),
]
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_UNSENDABLE = re.compile(r"[^\t -~\xa0-\xff]")
_FRAMING = ("content-length", "transfer-encoding", "connection")


async def predict(request: Request, send: Send, engine: Engine, origin: Origin) -> None:
    """Answer a request whose key has been checked. Raises `Failure` only before it sends."""
    try:
        responses = engine.run(await _read_call(request, engine, origin))
        await while_connected(request, _write(responses, send, engine.name))
    except ClientDisconnect:
        pass


async def while_connected(request: Request, work: Coroutine[Any, Any, _T]) -> _T:
    """Raises `ClientDisconnect`, and cancels the work, if the caller leaves after its body."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task = asyncio.current_task()
    assert task
    is_working = True
    watching = asyncio.ensure_future(watch())
    watching.add_done_callback(lambda _: is_working and task.cancel())
    try:
        return await work
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        is_working = False
        watching.cancel()


def write_failure(failure: Failure, engine: str) -> JSONResponse:
    document = {"code": failure.status, "type": failure.kind, "message": failure.text}
    document["engine"] = engine
    headers = {}
    if failure.request_id:
        document["request_id"] = headers[ids.HEADER] = failure.request_id
    return JSONResponse(document, _valid_status(failure.status), headers)


async def read_body(request: Request, limit: int, upload: Transfer | None = None) -> list[bytes]:
    if int(request.headers.get("content-length", 0)) > limit:
        raise calls.too_large("request", limit)
    parts = []
    size = 0
    async for part in request.stream():
        if (size := size + len(part)) > limit:
            raise calls.too_large("request", limit)
        parts.append(part)
        if upload:
            upload.held = size
            upload.moved_at = time.monotonic()
    return parts


def route_of(request: Request) -> dict[str, str] | None:
    """The parts of its path, if it asks for a prediction."""
    path = request.scope["path"].rstrip("/")
    match = next(filter(None, (route.fullmatch(path) for route in _ROUTES)), None)
    return match.groupdict("") if match and request.method != "OPTIONS" else None


async def _read_call(request: Request, engine: Engine, origin: Origin) -> Call:
    if (route := route_of(request)) is None:
        path = request.scope["path"].rstrip("/")
        raise calls.not_found(
            f"{request.method} {quoted(path)} is not served; use /predictions/NAME"
        )
    name = route.get("name") or request.query_params.get("model_name") or engine.sole_model()
    verb = route.get("verb", "")
    query = request.scope["query_string"].decode("latin-1")
    headers = dict(request.headers.items())  # of a repeated header, the last one wins
    headers |= {"url_path": route.get("rest", ""), "explain": str(verb.startswith("expla"))}
    if verb and query:
        headers["url_query"] = query  # so that a TensorHandler can refuse it
    with engine.transfers.upload(name) as upload:
        body = await read_body(request, engine.max_request, upload)
    name = name or await asyncio.to_thread(_name_in_form, body, headers.get("content-type", ""))
    version = route.get("version", "")
    return Call(name, version, calls.HTTP, body, headers, "" if verb else query, origin=origin)


def _name_in_form(body: list[bytes], content_type: str) -> str:
    if sum(map(len, body)) <= _MAX_NAMING_FORM_BYTES:
        for field in fields_in(calls.HTTP, memoryview(b"".join(body)), content_type, ""):
            if field.name == "model_name":
                return str(field.value[:_MAX_NAME_BYTES], "utf-8", "replace")
    raise calls.bad_request("Parameter model_name is required. Add ?model_name=NAME to the URL")


async def _write(responses: AsyncGenerator[Response, None], send: Send, engine: str) -> None:
    status = None  # until the first response
    sends_events = False
    try:
        async for response in responses:
            if status is None:
                status = response.status
                sends_events = response.headers.get("content-type") == events.MEDIA_TYPE
                await send(_start_of(response))
            body = memoryview(b"" if status in _WITHOUT_BODY else response.body)
            for start in range(0, len(body), _PART_BYTES):  # each part waits for the caller to read
                part = bytes(body[start : start + _PART_BYTES])
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})
    except Failure as failure:
        if status is None:  # otherwise the caller sees an event, or that the body breaks off
            raise
        if sends_events:
            event = events.event(bytes(write_failure(failure, engine).body), events.ERROR)
            await send({"type": "http.response.body", "body": event})
    finally:
        await responses.aclose()


def _start_of(response: Response) -> dict[str, Any]:
    headers = _sendable(response.headers)
    if response.is_final and response.status not in _WITHOUT_BODY:
        headers.append((b"content-length", b"%d" % len(response.body)))
    status = _valid_status(response.status)
    return {"type": "http.response.start", "status": status, "headers": headers}


def _sendable(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    """HTTP's headers are one line of Latin-1, and a handler's may be any text."""
    return [
        (name.encode(), _UNSENDABLE.sub("?", text).encode("latin-1"))
        for name, text in headers.items()
        if _HEADER_NAME.fullmatch(name) and name not in _FRAMING
    ]


def _valid_status(status: int) -> int:
    return status if 200 <= status < 600 else 500
