"""A call's body: its content type, and the fields that TorchServe's frontend would make of it."""

from __future__ import annotations

import contextlib
import json
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorferry.errors import Error
from tensorferry.interop.bounds import Budget
from tensorferry.interop.protobuf import ProtoFields
from tensorferry.protocol import calls, service

BINARY = "application/octet-stream"
CSV = "text/csv"
JSON = "application/json"
MULTIPART = "multipart/form-data"
URL_ENCODED = "application/x-www-form-urlencoded"

_MAX_LISTING_BYTES = 2**16
# A message starts with its header's length, whose bytes may be "X=" and then zeros.
_FORM_START = re.compile(rb"[\w%+.*~\[\]-]+=(?!\0{6})")


class Field(NamedTuple):
    name: str
    content_type: str
    value: bytes | memoryview


def media_type_of(content_type: str) -> str:
    """A Content-Type header without its parameters, such as the charset."""
    return content_type.partition(";")[0].strip()


def fields_in(encoding: str, body: memoryview, content_type: str, query: str) -> list[Field]:
    """Raises `Failure` if the body is not what it is said to be."""
    if encoding == calls.DESCRIBE:
        return []
    if encoding == calls.PROTOBUF:
        return _inputs_in(body)
    if encoding != calls.HTTP:
        return [Field("data", "", body)]
    try:
        return (_pairs_in(query) if query else []) + _http_fields_in(body, content_type)
    except ValueError as error:
        raise calls.bad_request(
            f"the body is not the form that its Content-Type says: {error}. If it is a file, send "
            'it with -H "Content-Type: application/octet-stream"'
        ) from None


def _inputs_in(body: memoryview) -> list[Field]:
    try:
        entries = ProtoFields(body, Budget()).messages(service.INPUT)
        inputs = {entry.text(service.KEY): entry.blob(service.VALUE) for entry in entries}
    except Error as error:
        raise calls.bad_request(f"the request is not a PredictionsRequest: {error}") from None
    return typed_fields(inputs)


def typed_fields(inputs: Mapping[str, bytes | memoryview]) -> list[Field]:
    """gRPC's inputs have no content types, so one more input says which of them are JSON."""
    names = _names_in(inputs[service.JSON_FIELD]) if service.JSON_FIELD in inputs else ()
    return [
        Field(name, JSON if name in names else "", value)
        for name, value in inputs.items()
        if name != service.JSON_FIELD
    ]


def _names_in(listing: bytes | memoryview) -> set[str]:
    with contextlib.suppress(ValueError, RecursionError):
        names = json.loads(bytes(listing[:_MAX_LISTING_BYTES]))
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return set(names)
    raise calls.bad_request(f"expected the input {service.JSON_FIELD} to be a JSON list of names")


def _http_fields_in(body: memoryview, content_type: str) -> list[Field]:
    media_type = media_type_of(content_type)
    if media_type.lower() == MULTIPART:
        return _parts_in(body, content_type)
    # curl gives this type to any body for which its user names none.
    if media_type.lower() == URL_ENCODED and _FORM_START.match(body):
        return _pairs_in(str(body, "latin-1"))
    return [Field("body", media_type, body)]


def _pairs_in(text: str) -> list[Field]:
    """Latin-1 keeps each byte as it is."""
    pairs = urllib.parse.parse_qsl(
        text, keep_blank_values=True, encoding="latin-1", max_num_fields=calls.MAX_FIELDS
    )
    return [Field(_name(n.encode("latin-1")), "", value.encode("latin-1")) for n, value in pairs]


def _parts_in(body: memoryview, content_type: str) -> list[Field]:
    from python_multipart.multipart import MultipartParser, parse_options_header

    fields: list[Field] = []
    headers: dict[bytes, bytes] = {}
    header_name = bytearray()
    header_text = bytearray()
    value = bytearray()
    endings: list[bool] = []

    def end_header() -> None:
        headers[bytes(header_name).lower()] = bytes(header_text)
        header_name.clear()
        header_text.clear()

    def end_part() -> None:
        _, options = parse_options_header(headers.get(b"content-disposition"))
        if b"name" not in options or len(fields) == calls.MAX_FIELDS:
            raise ValueError(f"expected at most {calls.MAX_FIELDS:,} parts, each with a name")
        given = media_type_of(headers.get(b"content-type", b"").decode("latin-1"))
        media_type = (given or BINARY) if b"filename" in options else ""
        fields.append(Field(_name(options[b"name"]), media_type, bytes(value)))
        headers.clear()
        value.clear()

    callbacks: Any = {
        "on_header_field": lambda data, start, end: header_name.extend(data[start:end]),
        "on_header_value": lambda data, start, end: header_text.extend(data[start:end]),
        "on_part_data": lambda data, start, end: value.extend(data[start:end]),
        "on_header_end": end_header,
        "on_part_end": end_part,
        "on_end": lambda: endings.append(True),
    }
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise ValueError("that names no boundary")
    MultipartParser(boundary, callbacks).write(bytes(body))
    if not endings:
        raise ValueError("it is cut short")
    return fields


def _name(name: bytes) -> str:
    return name.decode(errors="replace")
