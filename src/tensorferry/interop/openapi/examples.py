"""The structure of an archive's example. Its values may be private, and are never shown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.errors import Error
from tensorferry.wire.decoder import header_at_start
from tensorferry.wire.signature import as_arguments
from tensorferry.wire.structure import rebuild, unwrapped

_MAX_HEADER_BYTES = 2**16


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
    """Only the header is read."""
    try:
        with path.open("rb") as file:
            start = file.read(_MAX_HEADER_BYTES)
        header = header_at_start(memoryview(start))
    except (OSError, Error):
        return None
    entries = header.entries

    def left_out(kind: str, name: str) -> LeftOut:
        return LeftOut(kind, entries[name].shape)

    if "value" in header.fields:
        return Example(unwrapped(rebuild(header.fields["value"], left_out)))
    return Example(unwrapped({name: left_out("tensor", name) for name in entries}))
