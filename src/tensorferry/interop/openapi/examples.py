"""An archive's example, and how a JSON request writes it."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorferry.errors import Error
from tensorferry.wire.decoder import decode, header_at_start
from tensorferry.wire.signature import as_arguments
from tensorferry.wire.structure import rebuild, unwrapped

_MAX_EXAMPLE_BYTES = 2**13
_MAX_HEADER_BYTES = 2**16
_EXACT_BELOW = 2**53  # JavaScript rounds larger integers


@dataclass(frozen=True)
class LeftOut:
    """Stands for a tensor, bytes or a long text that was not read."""

    kind: str
    shape: tuple[int, ...]


class Example(NamedTuple):
    value: Any

    def by_name(self, signature: Mapping[str, Any]) -> dict[str, Any]:
        names = list(signature["inputs"])
        args, kwargs = as_arguments(self.value)
        named = {str(name): item for name, item in kwargs.items()}
        fits = named.keys() <= set(names) and len(args) <= len(names)
        if names and not fits and not signature["takes_other_inputs"]:
            return {names[0]: self.value}  # the whole dict or tuple, as for forward(batch)
        return dict(zip(names, args)) | named


def read_example(path: Path) -> Example | None:
    """Of a large example, only the header is read, which has its structure and shapes."""
    try:
        with path.open("rb") as file:
            start = file.read(_MAX_HEADER_BYTES)
        header = header_at_start(memoryview(start))
    except (OSError, Error):
        return None
    entries = header.entries
    has_numpy_dtypes = not any(
        e.dtype.name.startswith(("bfloat", "float8")) for e in entries.values()
    )
    if header.message_size <= _MAX_EXAMPLE_BYTES and has_numpy_dtypes:
        return Example(unwrapped(decode(start, arrays="numpy")))

    def left_out(kind: str, name: str) -> LeftOut:
        return LeftOut(kind, entries[name].shape)

    if "value" in header.fields:
        return Example(unwrapped(rebuild(header.fields["value"], left_out)))
    return Example(unwrapped({name: left_out("tensor", name) for name in entries}))


def as_json(value: Any) -> Any:
    """Raises ValueError for what was left out, and for what JSON cannot hold."""
    if isinstance(value, (LeftOut, complex)):
        raise ValueError("no JSON for this value")
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":  # by the shortest digits: 0.1, and not 0.10000000149011612
            value = value.astype(str).astype(np.float64)
        return as_json(value.tolist())
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return str(value) if isinstance(value, int) and abs(value) >= _EXACT_BELOW else value
