"""Turns a command's FILE and INPUT=FILE arguments into requests, without importing torch."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.errors import InvalidInput, listed, printable, quoted, suggestion
from tensorferry.files import disk
from tensorferry.files.text.columns import Names, order_of
from tensorferry.wire.signature import Signature, Spec, as_arguments, bind

_SIGNATURE_FILE = "tensorferry-signature.json"  # as in mar.py, which needs more than NumPy


class FileValues(NamedTuple):
    values: list[Any]
    notes: list[str]  # what was skipped in the file, or could have been read another way
    columns: tuple[str, ...] | None = None  # as the file names them


def split_words(words: Iterable[str]) -> tuple[list[Path], dict[str, Path]]:
    """Split arguments into FILEs, each a whole request, and INPUT=FILE pairs."""
    files = []
    named = {}
    for word in words:
        name, _, path = word.partition("=")
        # A file may be called lr=0.1.npy. Path.exists would raise on a name that is too long.
        if not name or not path or "/" in name or os.path.exists(word):  # noqa: PTH110
            files.append(Path(word))
        elif name in named:
            raise InvalidInput(
                f"expected each input once, got {printable(name)}= twice; for several requests, "
                "give their files with no name"
            )
        else:
            named[name] = Path(path).expanduser() if path.startswith("~/") else Path(path)
    return files, named


def named_spec(signature: Signature, name: str) -> Spec:
    inputs = signature.inputs
    if name not in inputs and not signature.takes_other_inputs:
        raise InvalidInput(
            f"expected one of the inputs {', '.join(map(quoted, inputs))} before =, got "
            f"{quoted(name)}{suggestion(name, inputs)}"
        )
    return inputs.get(name, Spec())


def joined(value: Any, others: Mapping[str, Spec], shared: dict[str, Any]) -> Any:
    """Add the `shared` INPUT=FILE values to a file's request, which fills the `others`."""
    if not shared:
        return value
    args, kwargs = as_arguments(value)
    if len(args) > len(others):
        raise InvalidInput("the model has no input that is left for this file; write INPUT=FILE")
    inputs = bind(Signature(others), args, kwargs)
    if twice := [name for name in inputs if name in shared]:
        raise InvalidInput(f"expected each input once, got {quoted(twice[0])} here and by name")
    return inputs | shared


def by_position(value: Any, names: list[str]) -> Any:
    """Treat arr_0, arr_1 and so on, as np.savez calls unnamed arrays, as positional inputs."""
    if not isinstance(value, dict) or "arr_0" not in value or "arr_0" in names:
        return value
    named = dict(value)
    arrays: list[Any] = []
    while f"arr_{len(arrays)}" in value:
        arrays.append(named.pop(f"arr_{len(arrays)}"))
    if not named:
        return tuple(arrays) if len(arrays) > 1 else arrays[0]
    placed = dict(zip(names, arrays)) | named
    return placed if len(placed) == len(value) else value


def packed_columns(archive: zipfile.ZipFile, expected: Names | None) -> Names | None:
    """The column names of an archive's examples. Raises if their order is not `expected`."""
    if _SIGNATURE_FILE not in archive.namelist():
        return None
    with disk.parsing("its signature is damaged"):
        [text] = disk.read_members(archive, [_SIGNATURE_FILE]).values()
        first: dict[str, Any] = next(iter(json.loads(text)["inputs"].values()), {})
        names = Spec(columns=first.get("columns")).columns
    if names and expected and order_of(names, expected) != list(range(len(expected))):
        raise InvalidInput(
            f"expected the columns {listed(expected)}, got examples that were packed with "
            f"{listed(names)}; give their table instead"
        )
    return names
