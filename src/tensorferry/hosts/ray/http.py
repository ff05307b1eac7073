"""TorchServe's HTTP routes for inference, read into the fields that its frontend would make."""

from __future__ import annotations

import io
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import python_multipart
from python_multipart.exceptions import FormParserError
from starlette.requests import Request
from starlette.responses import JSONResponse

from tensorferry.errors import quoted
from tensorferry.hosts.ray.calls import Call, Failure, Field, bad_request, too_large
from tensorferry.interop.media_types import BINARY, MULTIPART, URL_ENCODED, media_type_of

_MAX_FIELDS = 10_000
_ROUTES = [
    re.compile(
        r"/(?P<verb>predictions|explanations)/(?P<name>[^/]+)(/(?P<version>[^/]*)(/(?P<rest>.*))?)?"
    ),
    re.compile(r"/v2/models/(?P<name>[^/]+)/infer"),
]


async def read_call(request: Request, limit: int) -> Call:
    path = request.scope["path"].rstrip("/")
    match = next(filter(None, (route.fullmatch(path) for route in _ROUTES)), None)
    if match is None or request.method == "OPTIONS":
        text = f"on Ray, {request.method} {quoted(path)} is not served; use /predictions/NAME"
        raise Failure(text, 404, "ResourceNotFoundException", "NOT_FOUND")
    route = match.groupdict("")
    explain = str(route.get("verb") == "explanations")
    headers = dict(request.headers.items())  # of a repeated header, the last one wins
    headers |= {"url_path": route.get("rest", ""), "explain": explain}
    if query := request.scope["query_string"]:
        headers["url_query"] = query.decode("latin-1")  # so that a TensorHandler can refuse it
    fields = _fields_in(await _body_of(request, limit), headers.get("content-type", ""))
    return Call(route["name"], route.get("version", ""), fields, headers)


def sendable(headers: Mapping[str, str]) -> dict[str, str]:
    """HTTP's headers are Latin-1, and a handler's may be any text."""
    return {
        name: text.encode("latin-1", "replace").decode("latin-1") for name, text in headers.items()
    }


def write_failure(failure: Failure) -> JSONResponse:
    document = {"code": failure.status, "type": failure.kind, "message": failure.text}
    return JSONResponse(document, failure.status)


async def _body_of(request: Request, limit: int) -> bytes:
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large("request", limit)
    parts, size = [], 0
    async for part in request.stream():
        if (size := size + len(part)) > limit:
            raise too_large("request", limit)
        parts.append(part)
    return b"".join(parts)


def _fields_in(body: bytes, content_type: str) -> list[Field]:
    media_type = media_type_of(content_type)
    try:
        if media_type.lower() == MULTIPART:
            return _parts_in(body, content_type)
        if media_type.lower() == URL_ENCODED:
            # Latin-1 keeps each byte as it is.
            text = body.decode("latin-1")
            pairs = urllib.parse.parse_qsl(
                text, keep_blank_values=True, encoding="latin-1", max_num_fields=_MAX_FIELDS
            )
            return [_field(n.encode("latin-1"), "", value.encode("latin-1")) for n, value in pairs]
    except (FormParserError, ValueError) as error:
        raise bad_request(
            f"the body is not the form that its Content-Type says: {error}. If it is a file, send "
            'it with -H "Content-Type: application/octet-stream"'
        ) from None
    return [Field("body", media_type, body)]


def _parts_in(body: bytes, content_type: str) -> list[Field]:
    fields: list[Field] = []

    def add(name: bytes, content_type: str, value: bytes) -> None:
        if len(fields) == _MAX_FIELDS:
            raise ValueError(f"it has over {_MAX_FIELDS:,} fields")
        fields.append(_field(name, content_type, value))

    def on_text(part: Any) -> None:
        add(part.field_name, "", part.value or b"")

    def on_file(part: Any) -> None:
        part.file_object.seek(0)
        media_type = media_type_of(part.content_type or BINARY)
        add(part.field_name, media_type, part.file_object.read())

    headers = {"Content-Type": content_type.encode("latin-1")}
    python_multipart.parse_form(headers, io.BytesIO(body), on_text, on_file)
    return fields


def _field(name: bytes, content_type: str, value: bytes) -> Field:
    return Field(name.decode(errors="replace"), content_type, value)
