"""The HTTP routes for inference: TorchServe's, and those of Triton and KServe."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Send

from tensorferry.errors import quoted
from tensorferry.front.engine import Engine
from tensorferry.front.events import as_events
from tensorferry.front.transfers import Transfer
from tensorferry.front.triton import rest, sequences
from tensorferry.front.triton.health import version_meant
from tensorferry.interop.fields import fields_in
from tensorferry.protocol import calls, ids
from tensorferry.protocol.calls import Call, Failure, Response
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.segments import SHARE_FROM_BYTES
from tensorferry.protocol.triton import KSERVE_HEADER, PADDING_HEADER, SIZE_HEADER
from tensorferry.wire.header import DATA_ALIGNMENT

_T = TypeVar("_T")
_PART_BYTES = 2**19
_MAX_NAMING_FORM_BYTES = 2**23  # of a form that the front reads, to find the model's name
_MAX_NAME_BYTES = 2**12
_SIZE_HEADER = SIZE_HEADER.lower()
_WITHOUT_BODY = (204, 304)
_NAME = "(?P<name>[^/]+)"
_VERSION = "(?P<version>[^/]*)"
_ROUTES = [
    re.compile(rf"/(?P<verb>predictions|explanations)/{_NAME}(/{_VERSION}(/(?P<rest>.*))?)?"),
    re.compile(rf"/(?P<protocol>v1)/models/{_NAME}:(?P<verb>predict|explain)"),
    re.compile(rf"/(?P<protocol>v2)/models/{_NAME}(/versions/{_VERSION})?/(?P<verb>infer|explain)"),
    # With no verb, the query's parameters are fields of the request.
    re.compile("/invocations"),
    re.compile(rf"/models/{_NAME}/invoke"),
    re.compile(rf"(?!/v[12]/models/)/{_NAME}(/{_VERSION})?/predict"),
]
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_UNSENDABLE = re.compile(r"[^\t -~\xa0-\xff]")
_FRAMING = ("content-length", "transfer-encoding", "connection")


async def predict(request: Request, send: Send, engine: Engine, origin: Origin) -> None:
    """Answer a request whose key has been checked. Raises `Failure` only before it sends."""
    with contextlib.suppress(ClientDisconnect):
        if (route := route_of(request)) is None:
            await _answer_question(request, send, engine, origin)
            return
        call = await _read_call(request, route, engine, origin)
        responses = engine.run(call)
        if calls.EVENTS in call.headers.get("accept", "").lower():
            responses = as_events(responses, lambda f: bytes(write_failure(f, engine.name).body))
        try:
            await while_connected(request, _write(responses, send))
        except Failure as failure:
            raise sequences.explained(failure, call) from None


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
    document["error"] = failure.text  # where Triton's and KServe's clients look
    document["engine"] = engine
    headers = {}
    if failure.request_id:
        document["request_id"] = headers[ids.HEADER] = failure.request_id
    return JSONResponse(document, _valid_status(failure.status), headers)


def headers_of(request: Request) -> Mapping[str, str]:
    """Of a repeated header, the last one wins. Starlette's own are searched at each look-up."""
    scope = request.scope
    if "headers_by_name" not in scope:
        pairs = scope["headers"]
        scope["headers_by_name"] = {n.decode("latin-1"): v.decode("latin-1") for n, v in pairs}
    headers: Mapping[str, str] = scope["headers_by_name"]
    return headers


async def read_body(request: Request, limit: int, upload: Transfer | None = None) -> list[bytes]:
    if int(headers_of(request).get("content-length", 0)) > limit:
        raise calls.too_large("request", limit)
    parts = []
    size = 0
    while (message := await request.receive())["type"] == "http.request":
        part = message["body"]
        if (size := size + len(part)) > limit:
            raise calls.too_large("request", limit)
        parts.append(part)
        if not message["more_body"]:
            return parts
        if upload:
            upload.held = size
            upload.moved_at = time.monotonic()
    raise ClientDisconnect


def route_of(request: Request) -> dict[str, str] | None:
    """The parts of its path, if it asks for a prediction."""
    path = request.scope["path"].rstrip("/")
    for route in () if request.method == "OPTIONS" else _ROUTES:
        if match := route.fullmatch(path):
            return match.groupdict("")
    return None


async def _answer_question(request: Request, send: Send, engine: Engine, origin: Origin) -> None:
    path = request.scope["path"].rstrip("/")
    if request.method == "OPTIONS" or not rest.PATH.fullmatch(path):
        raise calls.not_found(
            f"{request.method} {quoted(path)} is not served; use /predictions/NAME"
        )
    rest.check_offered(request.method, path)
    body = b"".join(await read_body(request, rest.MAX_BODY_BYTES))
    status, document = await while_connected(request, rest.answer(engine, path, body, origin))
    await JSONResponse(document, status)(request.scope, request.receive, send)


async def _read_call(
    request: Request, route: Mapping[str, str], engine: Engine, origin: Origin
) -> Call:
    name = route.get("name") or request.query_params.get("model_name") or engine.sole_model()
    verb = route.get("verb", "")
    query = request.scope["query_string"].decode("latin-1")
    headers = dict(headers_of(request))
    headers |= {"url_path": route.get("rest", ""), "explain": str(verb.startswith("expla"))}
    if verb and query:
        headers["url_query"] = query  # so that a TensorHandler can refuse it
    with engine.transfers.upload(name) as upload:
        body = await read_body(request, engine.max_request, upload)
    name = name or await asyncio.to_thread(_name_in_form, body, headers.get("content-type", ""))
    version = route.get("version", "")
    is_tritons = route.get("protocol") == "v2" or headers["url_path"].startswith("v2/")
    if is_tritons:
        version = version_meant(engine, name, version)
    elif route.get("protocol") == "v1":
        headers[KSERVE_HEADER] = "v1"
    call = Call(name, version, calls.HTTP, body, headers, "" if verb else query, origin=origin)
    if is_tritons and (parameters := await sequences.parameters_in(call)):
        caller = sequences.caller_at(request.scope.get("client") or (), headers)
        call = sequences.in_sequence(engine, call, parameters, caller)
    return _aligned(call) if is_tritons else call


def _aligned(call: Call) -> Call:
    """Pad a large body so that the tensors after its JSON are aligned, and need not be copied."""
    json_size = call.headers.get(_SIZE_HEADER, "")[:18]
    if sum(map(len, call.body)) < SHARE_FROM_BYTES or not json_size.isdecimal():
        return call
    size = -int(json_size) % DATA_ALIGNMENT
    headers = {**call.headers, PADDING_HEADER: str(size)}
    return call._replace(body=[bytes(size), *call.body], headers=headers)


def _name_in_form(body: list[bytes], content_type: str) -> str:
    if sum(map(len, body)) <= _MAX_NAMING_FORM_BYTES:
        for field in fields_in(calls.HTTP, memoryview(b"".join(body)), content_type, ""):
            if field.name == "model_name":
                return str(field.value[:_MAX_NAME_BYTES], "utf-8", "replace")
    raise calls.bad_request("Parameter model_name is required. Add ?model_name=NAME to the URL")


async def _write(responses: AsyncGenerator[Response, None], send: Send) -> None:
    status = None  # until the first response
    try:
        async for response in responses:
            if status is None:
                status = response.status
                await send(_start_of(response))
            body = memoryview(b"" if status in _WITHOUT_BODY else response.body)
            while len(body) > _PART_BYTES:  # each part waits for the caller to read
                await send(_part(body[:_PART_BYTES], has_more=True))
                body = body[_PART_BYTES:]
            await send(_part(body, has_more=not response.is_final))
    except Failure:
        if status is None:  # otherwise the caller sees that the body breaks off
            raise
    finally:
        await responses.aclose()


def _part(body: memoryview, *, has_more: bool) -> dict[str, Any]:
    """A copy, or a caller that stops reading would keep the whole reply's memory."""
    return {"type": "http.response.body", "body": bytes(body), "more_body": has_more}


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
