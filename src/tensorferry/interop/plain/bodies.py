"""Reads an HTTP body or form. Content-Type is often wrong, so the model's inputs guide us."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorferry.errors import DecodeError, InvalidInput, TooLarge, listed, quoted
from tensorferry.interop.bounds import within
from tensorferry.interop.fields import CSV, JSON
from tensorferry.interop.json_text import parse_json
from tensorferry.interop.plain.values import Caster, Inputs, Slot
from tensorferry.wire.lookalikes import MEDIA, FileKind, identify, kind_by_magic

NOT_JSON: Any = object()

_OBJECT = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*["}]')
_OBJECT_OR_LIST = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")
_LIST = re.compile(rb"\s*\[")
_LIST_OF_TEXTS = re.compile(rb'(?:\xef\xbb\xbf)?\s*\[\s*["\]]')  # and not "[CLS] a text"
_ENVELOPE_KEYS = ("inputs", "instances")


def document_in(body: bytes, media_type: str, inputs: Inputs) -> Any:
    """The body's JSON, or NOT_JSON if it is a file or a text. fetch() labels JSON as text."""
    first = inputs.first()
    if media_type == JSON:
        return parse_json(body)
    if media_type == CSV and _takes_a_tensor(first):
        return NOT_JSON
    if _takes(first, bytes):  # a file may itself be JSON
        with contextlib.suppress(DecodeError, TooLarge):
            document = parse_json(body) if _OBJECT.match(body) else {}
            if any(key in inputs or key in _ENVELOPE_KEYS for key in document):
                return document
        return NOT_JSON
    opening = _OBJECT if _takes(first, str) else _OBJECT_OR_LIST
    if first.spec.dtype is list and _LIST_OF_TEXTS.match(body):
        return parse_json(body)
    return parse_json(body) if opening.match(body) else NOT_JSON


def is_tritons(document: Any, inputs: Inputs) -> bool:
    """Whether "inputs" is Triton's list of tensors, and not a model's input of that name."""
    entries = document.get("inputs") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return False
    are_whole = entries and all(entry.keys() >= {"name", "shape", "datatype"} for entry in entries)
    return bool(are_whole) or "inputs" not in inputs


def read_file(body: bytes, media_type: str, inputs: Inputs) -> Any:
    """A body that is neither JSON nor a message, as the model's first input."""
    first = inputs.first()
    if _is_array(body, first):
        return Caster(inputs).npy(body, first)
    if body and (_takes(first, bytes) or _takes(first, str)):
        return _field([body], first, Caster(inputs))
    if kind_by_magic(body) in MEDIA:  # if a tensor is needed, the signature's check says so
        return body
    if _takes_a_tensor(first) and (table := inputs.read_table(body, first)) is not None:
        return table
    if body and media_type.startswith("text/") and first.spec.dtype is None:
        return _text(body, first)
    got = identify(memoryview(body)) or f"{len(body):,} bytes"
    raise InvalidInput(
        f"expected a tensorferry message, or JSON such as {{{quoted(first.path)}: ...}} "
        f"with -H 'Content-Type: {JSON}', got {got}"
    )


def read_form(fields: Mapping[str, Sequence[bytes]], inputs: Inputs) -> Any:
    """Each field is the input of its name. One that is given several times is a list."""
    caster = Caster(inputs)
    first = inputs.first()
    if len(fields) == 1 and _takes(first, bytes) and not any(name in inputs for name in fields):
        [files] = fields.values()  # upload widgets choose their own name
        return _field(files, first, caster)
    return {name: _field(parts, inputs.slot(name), caster) for name, parts in fields.items()}


def lost_body(names: Sequence[str]) -> InvalidInput:
    """The error for a body that is wrongly labelled as a form, as curl does by default."""
    got = f"the fields {listed(names, 3)}" if names else "no fields"
    return InvalidInput(
        f"the body is labelled as a form, which is curl's default, and as one it has {got}; "
        f"for JSON, add -H 'Content-Type: {JSON}', and for a file, "
        "-H 'Content-Type: application/octet-stream'"
    )


def _takes(slot: Slot, kind: type) -> bool:
    """Whether the slot takes that type, or a list of it."""
    return (slot.item() if slot.spec.dtype is list else slot).spec.dtype is kind


def _takes_a_tensor(slot: Slot) -> bool:
    return isinstance(slot.spec.dtype, torch.dtype)


def _is_array(data: bytes, slot: Slot) -> bool:
    """An input that takes a file gets a .npy as it is."""
    return kind_by_magic(data) is FileKind.NPY and not _takes(slot, bytes)


def _field(parts: Sequence[bytes], slot: Slot, caster: Caster) -> Any:
    if len(parts) == 1 and _is_array(parts[0], slot):
        return caster.npy(parts[0], slot)
    if slot.spec.dtype is list:
        opening = _LIST_OF_TEXTS if _takes(slot, str) else _LIST
        if len(parts) == 1 and not _takes(slot, bytes) and opening.match(parts[0]):
            return _part(parts[0], slot, caster)
        return [_part(part, slot.item(), caster) for part in parts]
    values = [_part(part, slot, caster) for part in parts]
    return values if len(values) > 1 else values[0]


def _part(data: bytes, slot: Slot, caster: Caster) -> Any:
    kind = slot.spec.dtype
    if _is_array(data, slot):
        return caster.npy(data, slot)
    if kind is str:
        return _text(data, slot)
    if kind is bytes or kind_by_magic(data) in MEDIA:
        return data
    try:
        with within(f"input {quoted(slot.path)}"):
            document = parse_json(data)
    except DecodeError:
        may_be_table = _takes_a_tensor(slot) and not _OBJECT_OR_LIST.match(data)
        if may_be_table and (table := caster.inputs.read_table(data, slot)) is not None:
            return table
        if kind is not None:
            raise
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode()
        return data
    return caster.input(document, slot)


def _text(data: bytes, slot: Slot) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InvalidInput(f"input {quoted(slot.path)}: expected UTF-8 text: {error}") from None
