"""The JSON Schema of a value, from its plain spec. docs/http.md says how JSON writes each kind."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry.interop.openapi.examples import LeftOut
from tensorferry.wire.dtypes import BY_NAME
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import items_of

Schema = dict[str, Any]
Plain = Mapping[str, Any]  # a spec, as `spec_to_plain` writes it

SHARED: dict[str, Schema] = {
    "Float": {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]},
    "Integer": {
        "description": "From a magnitude of 2^53, an integer is a string of digits.",
        "anyOf": [{"type": "integer"}, {"type": "string", "pattern": "^-?[0-9]+$"}],
    },
    "Bytes": {
        "type": "object",
        "properties": {"b64": {"type": "string", "contentEncoding": "base64"}},
        "required": ["b64"],
    },
}


def shared(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_PLAIN: dict[str, Schema] = {
    "bytes": shared("Bytes"),
    "str": {"type": "string"},
    "bool": {"type": "boolean"},
    "int": shared("Integer"),
    "float": shared("Float"),
    "dict": {"type": "object"},
    "list": {"type": "array"},
    "tuple": {"type": "array"},
}


def kind_of(spec: Plain) -> str:
    """A plain type's name, "tensor", or nothing if the spec does not say."""
    dtype = spec.get("dtype")
    if dtype in BY_NAME or (dtype is None and "shape" in spec):
        return "tensor"
    return str(dtype or "").removeprefix("python.")


def item_kind(example: Any) -> str:
    """What an example's list holds, if that is only texts or only bytes. No spec says."""
    items = example if isinstance(example, list) else []
    kinds = {item.kind if isinstance(item, LeftOut) else type(item).__name__ for item in items}
    return kinds.pop() if kinds in ({"str"}, {"bytes"}) else ""


class Schemas:
    """For one signature, whose `ranges` limit its named axes."""

    def __init__(self, signature: Plain) -> None:
        self._signature = signature

    def request(self, example: Mapping[str, Any]) -> Schema:
        schema = self._object(self._signature["inputs"], example)
        return schema | {"additionalProperties": bool(self._signature["takes_other_inputs"])}

    def reply(self) -> Schema:
        outputs = self._signature["outputs"]
        if not outputs:
            return {}
        if list(outputs) == [BARE_NAME]:
            return self._value(outputs[BARE_NAME], None)
        is_tuple = list(outputs) == [str(index) for index in range(len(outputs))]
        return self._tuple(outputs, {}) if is_tuple else self._object(outputs, {})

    def _value(self, spec: Plain, example: Any) -> Schema:
        if spec.get("frozen"):
            return {"const": _as_json(spec["frozen"][0]), "description": "fixed by tracing"}
        kind = kind_of(spec)
        parts = spec.get("parts")
        if kind == "tensor":
            schema = self._tensor(spec, example)
        elif parts and kind in ("dict", "list", "tuple"):
            build = self._object if kind == "dict" else self._tuple
            schema = build(parts, items_of(example))
        elif kind == "list" and (inner := item_kind(example)):
            schema = {"type": "array", "items": _PLAIN[inner]}
        else:
            schema = _PLAIN.get(kind, {}) | _limits(spec)
        return schema | {"description": _described(spec)}

    def _object(self, specs: Mapping[str, Plain], example: Mapping[str, Any]) -> Schema:
        properties = {name: self._value(spec, example.get(name)) for name, spec in specs.items()}
        required = [name for name, spec in specs.items() if not spec.get("optional")]
        for name in specs.keys() - required:
            about = properties[name].pop("description")
            properties[name] = {"description": about, "anyOf": [properties[name], {"type": "null"}]}
        return {"type": "object", "properties": properties, "required": required}

    def _tuple(self, specs: Mapping[str, Plain], example: Mapping[str, Any]) -> Schema:
        items = [self._value(spec, example.get(name)) for name, spec in specs.items()]
        least = sum(not spec.get("optional") for spec in specs.values())
        return {"type": "array", "prefixItems": items, "minItems": least, "maxItems": len(items)}

    def _tensor(self, spec: Plain, example: Any) -> Schema:
        shape = spec.get("shape")
        schema = {} if shape is None else _element(spec.get("dtype") or "") | _limits(spec)
        for size in reversed(shape or ()):
            schema = {"type": "array", "items": schema, **self._length(size)}
        facts = {
            "x-dtype": spec.get("dtype"),
            "x-shape": shape,
            "x-columns": spec.get("columns"),
            "x-example-shape": getattr(example, "shape", None),
        }
        return schema | {key: fact for key, fact in facts.items() if fact is not None}

    def _length(self, size: int | str | None) -> Schema:
        if isinstance(size, int):
            return {"minItems": size, "maxItems": size}
        low, high = self._signature["ranges"].get(size, (None, None))
        return _given(minItems=low, maxItems=high)


def _element(dtype: str) -> Schema:
    if dtype == "bool":
        return {"type": "boolean"}
    if dtype in ("int64", "uint64"):
        return shared("Integer")
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return {"type": "integer", "minimum": limits.min, "maximum": limits.max}
    return shared("Float") if "float" in dtype else {}


def _as_json(value: Any) -> Any:
    """JSON writes as a string a number that it lacks, or that JavaScript would round."""
    is_large = isinstance(value, int) and abs(value) >= 2**53
    is_special = isinstance(value, float) and not math.isfinite(value)
    return json.dumps(value) if is_large or is_special else value


def _limits(spec: Plain) -> Schema:
    low, high = spec.get("values") or (None, None)
    return _given(minimum=low, maximum=high)


def _given(**keywords: Any) -> Schema:
    return {keyword: value for keyword, value in keywords.items() if value is not None}


def _described(spec: Plain) -> str:
    text = str(spec.get("dtype") or "any").removeprefix("python.")
    if "shape" in spec:
        text += f" [{', '.join('*' if size is None else str(size) for size in spec['shape'])}]"
    low, high = spec.get("values") or (None, None)
    if low is not None:
        text += f", at least {low}"
    if high is not None:
        text += f", at most {high}"
    if columns := spec.get("columns"):
        text += f", columns {json.dumps(columns, ensure_ascii=False)}"
    if str(spec.get("dtype")).startswith("complex"):
        text += "; JSON cannot hold it, so use application/octet-stream"
    return text
