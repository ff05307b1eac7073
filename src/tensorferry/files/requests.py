"""Files as requests to a model whose signature is known. Only text is ever cast."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.errors import DecodeError, InvalidInput, printable
from tensorferry.files.detect import Format, format_of, is_archive, media_kind
from tensorferry.files.fitting import fit_lists, fit_table
from tensorferry.files.list_text import parse_list_text
from tensorferry.files.readers import read_contents, unpacked
from tensorferry.files.tables import parse_table
from tensorferry.files.text import decode_text, text_at_start
from tensorferry.files.values import bare, read_bytes, read_examples
from tensorferry.interop.bounds import Budget, within
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import Spec


class Found(NamedTuple):
    values: list[Any]
    notes: list[str]  # what was left out of the file, or could have been read another way


def read_requests(path: Path, inputs: Mapping[str, Spec]) -> Found:
    """Each value is a dict of inputs, a tuple of them, or the first one."""
    first = next(iter(inputs.values()), Spec())
    return _read(path, first, Spec(dict, parts={BARE_NAME: first, **inputs}))


def read_input(path: Path, name: str, spec: Spec) -> Found:
    """The one value of the input `name`. A tensor may lie under any name if it is alone."""
    values, notes = _read(path, spec, None)
    if len(values) != 1:
        raise InvalidInput(
            f"{printable(str(path))}: expected one value for {printable(name)}, got "
            f"{len(values):,}; tensorferry convert --record takes one out"
        )
    [value] = values
    if isinstance(value, dict) and len(value) == 1 and _is_tensor(spec):
        [value] = value.values()
    return Found([value], notes)


def _read(path: Path, spec: Spec, by_name: Spec | None) -> Found:
    """`by_name` describes a file that names its inputs, if it may do so."""
    if is_archive(path):
        return Found(read_examples(path), [])
    data = read_bytes(path)
    with within(printable(str(path))):
        return _parsed(data, spec, by_name)


def _parsed(data: bytes, spec: Spec, by_name: Spec | None) -> Found:
    if spec.dtype in (bytes, str) and not (by_name and _holds_values(data)):
        return Found([data if spec.dtype is bytes else _text(data)], [])
    budget = Budget.for_input(len(data))
    kind, inner = unpacked(data)
    if kind is Format.TABLE:
        table = parse_table(inner)
        return Found([fit_table(table, spec)], table.notes)
    if kind is Format.LIST_TEXT:
        node = parse_list_text(inner, budget)
        if isinstance(node, dict) and by_name:
            spec = by_name
        elif isinstance(node, dict) and _is_tensor(spec):
            spec = Spec(dict, parts=dict.fromkeys(node, spec))
        return Found([bare(fit_lists(node, spec, None, budget))], [])
    if kind is Format.MEDIA and _is_tensor(spec):
        raise InvalidInput(
            f"expected {spec}, got a {media_kind(inner)}; save its values as .npy, prepared as "
            "in training, or serve the model with a handler that takes bytes"
        )
    return Found([bare(record.value) for record in read_contents(inner, kind).records], [])


def _is_tensor(spec: Spec) -> bool:
    return not isinstance(spec.dtype, type) and (spec.dtype, spec.shape) != (None, None)


def _holds_values(data: bytes) -> bool:
    """Whether the file is a container to look into, and not itself the text or the bytes."""
    with contextlib.suppress(DecodeError):
        kind = format_of(data)
        if kind is Format.LIST_TEXT:
            return text_at_start(data).lstrip().startswith("{")
        return kind not in (Format.TABLE, Format.MEDIA, Format.GZIP)
    return False


def _text(data: bytes) -> str:
    if data and not text_at_start(data).strip("\ufffd"):
        raise InvalidInput(f"expected text, got a {media_kind(data) or 'binary file'}")
    return decode_text(data).rstrip("\n")  # which editors add unasked
