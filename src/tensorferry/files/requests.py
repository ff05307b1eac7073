"""Reads files as requests to a model. Only text files are cast to the signature's dtypes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from tensorferry.errors import DecodeError, Error, InvalidInput, printable
from tensorferry.files.arguments import FileValues, by_position, packed_columns
from tensorferry.files.detect import Format, format_of, is_table
from tensorferry.files.disk import open_zip, opened, read_whole
from tensorferry.files.mar import is_archive
from tensorferry.files.readers import read_contents, read_file, unpacked
from tensorferry.files.text.columns import Names
from tensorferry.files.text.fitting import fit_lists, fit_table, matched
from tensorferry.files.text.list_text import is_one_object, parse_list_text
from tensorferry.files.text.prose import (
    as_one_item,
    is_text,
    media_name,
    opens_as_list,
    read_text,
    text_at_start,
)
from tensorferry.files.text.tables import parse_table
from tensorferry.interop.casts import DEFAULT_FLOAT, has_fractions
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.lookalikes import FileKind, kind_by_magic, media_hint
from tensorferry.wire.signature import Spec
from tensorferry.wire.structure import unwrapped

_TEXT_ENDINGS = (".txt", ".md")
_BY_POSITION = "the model has no names for its columns, so they are taken in the file's order"


def read_requests(path: Path, inputs: Mapping[str, Spec], dtype: str | None = None) -> FileValues:
    """Each value is a dict of inputs, a tuple of inputs, or the first input alone.

    `dtype` is the one that the caller will cast the values to, if any.
    """
    first = next(iter(inputs.values()), Spec())
    return _with_order_noted(_requests(path, inputs, first, dtype), first)


def read_examples(path: Path, inputs: Mapping[str, Spec], columns: Names | None) -> FileValues:
    """As `read_requests`. `columns` are the first input's names so far, if it has any."""
    first = next(iter(inputs.values()), Spec())
    return _requests(path, inputs, replace(first, columns=columns), None)


def read_input(path: Path, name: str, spec: Spec, dtype: str | None = None) -> FileValues:
    """Read the one value of the input `name`. A file's only tensor may have any name."""
    values, notes, _ = _with_order_noted(_read(path, spec, None, dtype), spec)
    if len(values) != 1:
        raise InvalidInput(
            f"{printable(str(path))}: expected one value for {printable(name)}, got "
            f"{len(values):,}; tensorferry convert --record takes one out"
        )
    [value] = values
    if isinstance(value, dict) and len(value) == 1 and _is_tensor(spec):
        [value] = value.values()
    return FileValues([value], notes)


def _requests(path: Path, inputs: Mapping[str, Spec], first: Spec, dtype: str | None) -> FileValues:
    found = _read(path, first, Spec(dict, parts={BARE_NAME: first, **inputs}), dtype)
    return found._replace(values=[by_position(value, list(inputs)) for value in found.values])


def _with_order_noted(found: FileValues, spec: Spec) -> FileValues:
    if spec.columns or len(found.columns or ()) < 2:
        return found
    return found._replace(notes=[*found.notes, _BY_POSITION])


def _read(path: Path, spec: Spec, by_name: Spec | None, dtype: str | None) -> FileValues:
    """`by_name` is the spec for a file that holds a dict of inputs; None for a single input."""
    is_model = is_archive(path)
    with opened(path) as file:
        if not is_model:
            data = read_whole(file)
            if spec.dtype is None and not _is_tensor(spec) and path.suffix.lower() in _TEXT_ENDINGS:
                return _values_or_text(data, spec, by_name, dtype)
            return _parsed(data, spec, by_name, dtype)
        columns = packed_columns(open_zip(file), spec.columns)
    if examples := [unwrapped(record.value) for record in read_file(path).records]:
        return FileValues(examples, [], columns)
    raise Error(f"expected an example in {path}, got none")


def _values_or_text(data: bytes, spec: Spec, by_name: Spec | None, dtype: str | None) -> FileValues:
    """For an input of no known type. np.savetxt writes .txt too, so numbers come first."""
    try:
        return _parsed(data, spec, by_name, dtype)
    except DecodeError as error:
        if not data or not is_text(data) or opens_as_list(data) or _holds_values(data):
            raise
        notes = [f"it is sent as text, as it is no table ({error})"] if is_table(data) else []
        return FileValues([read_text(data)], notes)


def _parsed(data: bytes, spec: Spec, by_name: Spec | None, dtype: str | None) -> FileValues:
    if spec.dtype in (bytes, str) and not (by_name and _holds_values(data)):
        return FileValues([data if spec.dtype is bytes else read_text(data)], [])
    if spec.dtype is list and not spec.parts and not _holds_a_list(data):
        return FileValues([as_one_item(data)], [])
    kind, inner = unpacked(data)
    if kind is Format.TABLE:
        table = matched(parse_table(inner), spec)
        value = fit_table(table, spec, _decimals(dtype, is_lone=True))
        return FileValues([value], table.notes, table.heading.names)
    if kind is Format.LIST_TEXT:
        node = parse_list_text(inner)
        if isinstance(node, dict) and by_name:
            spec = by_name
        elif isinstance(node, dict) and _is_tensor(spec):
            spec = Spec(dict, parts=dict.fromkeys(node, spec))
        decimals = _decimals(dtype, is_lone=not isinstance(node, dict) or len(node) == 1)
        return FileValues([unwrapped(fit_lists(node, spec, decimals))], [])
    if kind is Format.MEDIA and _is_tensor(spec):
        raise InvalidInput(f"expected {spec}, got {media_name(inner)}; {media_hint(inner)}")
    records = read_contents(inner, kind).records
    notes = [note for record in records for note in record.facts.get("notes", [])]
    return FileValues([unwrapped(record.value) for record in records], notes)


def _decimals(dtype: str | None, *, is_lone: bool) -> torch.dtype | None:
    """The dtype to read untyped decimals in, so that they are not rounded before their cast."""
    if dtype is None:
        return DEFAULT_FLOAT
    final: torch.dtype = getattr(torch, dtype)
    if has_fractions(final):
        return final.to_real()
    return None if is_lone else DEFAULT_FLOAT  # among other tensors, floats stay floats


def _is_tensor(spec: Spec) -> bool:
    return not isinstance(spec.dtype, type) and (spec.dtype, spec.shape) != (None, None)


def _holds_a_list(data: bytes) -> bool:
    """Whether the file should be parsed for a list, rather than sent as its one item."""
    if _holds_values(data) or opens_as_list(data) or kind_by_magic(data) is FileKind.GZIP:
        return True
    with contextlib.suppress(DecodeError):
        return isinstance(parse_list_text(data), list)
    return False


def _holds_values(data: bytes) -> bool:
    """Whether the file should be parsed for values, rather than sent as text or bytes."""
    with contextlib.suppress(DecodeError):
        kind = format_of(data)
        if kind is Format.LIST_TEXT:
            return is_one_object(text_at_start(data, len(data)))
        return kind not in (Format.TABLE, Format.MEDIA, Format.GZIP)
    return False
