"""The whole of /openapi.json."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorferry.interop.fields import JSON
from tensorferry.interop.openapi.operations import Operation
from tensorferry.interop.openapi.schemas import SHARED, shared
from tensorferry.protocol.failures import HTTP_STATUS

_TEXT = {"type": "string"}
_ERRORS = {
    "HandlerError": {
        "type": "object",
        "properties": {
            "error": _TEXT,
            "code": {"enum": [kind.__name__ for kind in HTTP_STATUS]},
            "request_id": _TEXT,
        },
        "required": ["error", "code"],
    },
    "ServerError": {
        "type": "object",
        "properties": {"code": {"type": "integer"}, "type": _TEXT, "message": _TEXT},
        "required": ["code", "type", "message"],
    },
    "Error": {"anyOf": [shared("HandlerError"), shared("ServerError")]},
}
_FAILURES = {  # by status
    "400": ("BadRequest", "The request does not fit the model, or its key is wrong."),
    "404": ("NotFound", "The model or the version is no longer served."),
    "413": ("TooLarge", "The request or the reply is over a size limit."),
    "500": ("Failed", "The model failed."),
    "503": ("Unavailable", "The queue is full, or the model has no worker. Try again."),
    "default": ("OtherError", "A status that the handler chose."),
}
_KEY = {"type": "http", "scheme": "bearer", "description": "The server's inference key."}
_ANSWER = "The model's answer. A model that streams its values answers with a list of them."


class Entry(NamedTuple):
    model: str
    version: str
    is_default: bool
    operation: Operation


def document(entries: Sequence[Entry], release: str, *, needs_key: bool) -> bytes:
    paths = {}
    for entry in sorted(entries, key=lambda entry: (entry.model, not entry.is_default)):
        if entry.is_default:
            paths.update(_path(entry, f"{entry.model}, now at version {entry.version}"))
        paths.update(_path(entry, f"{entry.model}, version {entry.version}", entry.version))
    failure = {JSON: {"schema": shared("Error")}}
    responses = {name: {"description": why, "content": failure} for name, why in _FAILURES.values()}
    components: dict[str, Any] = {"schemas": SHARED | _ERRORS, "responses": responses}
    whole: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "tensorferry", "version": release},
        "paths": paths,
        "components": components,
    }
    if needs_key:
        components["securitySchemes"] = {"key": _KEY}
        whole["security"] = [{"key": []}]
    # Unlike json.dumps, this lets the server's other threads run meanwhile.
    return "".join(json.JSONEncoder(separators=(",", ":")).iterencode(whole)).encode()


def _path(entry: Entry, summary: str, *version: str) -> dict[str, Any]:
    names = [
        urllib.parse.quote(name, safe="", errors="replace") for name in (entry.model, *version)
    ]
    failures = {
        status: {"$ref": f"#/components/responses/{name}"}
        for status, (name, _) in _FAILURES.items()
    }
    answer = {"description": _ANSWER, "content": entry.operation.reply}
    post = {
        "operationId": f"predict_{'@'.join(names)}",
        "tags": [entry.model],
        "summary": summary,
        "description": entry.operation.description,
        "requestBody": {"required": True, "content": entry.operation.request},
        "responses": {"200": answer, **failures},
    }
    return {f"/predictions/{'/'.join(names)}": {"post": post}}
