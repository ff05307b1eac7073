"""What one model's route takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorferry.interop.fields import BINARY, CSV, JSON, MULTIPART
from tensorferry.interop.openapi.examples import Example
from tensorferry.interop.openapi.schemas import Plain, Schema, Schemas, item_kind, kind_of

_FILE = {"type": "string", "format": "binary"}
_TEXT = {"type": "string"}


class Operation(NamedTuple):
    """`request` and `reply` hold a media type object for each Content-Type."""

    description: str
    request: Mapping[str, Any]
    reply: Mapping[str, Any]


OWN_FORMATS = Operation(
    "This model's handler has formats of its own, and no signature.",
    {JSON: {"schema": {}}, BINARY: {"schema": _FILE}},
    {"*/*": {"schema": {}}},
)
UNKNOWN_YET = OWN_FORMATS._replace(
    description="This model's archive has no signature, and no worker is free to tell one. "
    "Ask again after a call."
)


def operation(signature: Plain, example: Example | None) -> Operation:
    schemas = Schemas(signature)
    inputs = signature["inputs"]
    values = example.by_name(signature) if example else {}
    as_object = {"schema": schemas.request(values)}
    request = {JSON: as_object, BINARY: {"schema": _FILE}, **_other_bodies(inputs, values)}
    reply = {JSON: {"schema": schemas.reply()}, BINARY: {"schema": _FILE}}
    about = "Send each input by its name. A tensor is nested lists, with its batch axis."
    if signature["sizes_are_guessed"]:
        about += " The sizes are guessed from examples, so others may work too."
    return Operation(about, request, reply)


def _other_bodies(inputs: Mapping[str, Plain], example: Mapping[str, Any]) -> dict[str, Any]:
    """A text or a table can stand for the first input, and a form can carry files."""
    bodies: dict[str, Schema] = {}
    kinds = {
        name: item_kind(example.get(name)) if kind_of(spec) == "list" else kind_of(spec)
        for name, spec in inputs.items()
    }
    required = [name for name, spec in inputs.items() if not spec.get("optional")]
    first = next(iter(inputs), None)
    if first is not None and required in ([], [first]):
        if kinds[first] == "str":
            bodies["text/plain"] = _TEXT
        elif kinds[first] == "tensor" and len(inputs[first].get("shape", ())) in (1, 2):
            bodies[CSV] = _TEXT
    if "bytes" in kinds.values():
        fields = {name: _FILE if kind == "bytes" else _TEXT for name, kind in kinds.items()}
        bodies[MULTIPART] = {"type": "object", "properties": fields, "required": required}
    return {media_type: {"schema": schema} for media_type, schema in bodies.items()}
