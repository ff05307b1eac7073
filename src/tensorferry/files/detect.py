"""Detects the format of a file of values from its content, whatever its name."""

from __future__ import annotations

import enum
import io
import json
import re

from tensorferry.errors import DecodeError, quoted
from tensorferry.files.binary.tfrecord import starts_with_record
from tensorferry.files.disk import open_zip, unicode_text
from tensorferry.files.text.prose import CONTROL_CHARACTER, text_at_start
from tensorferry.files.text.tables import looks_like_table
from tensorferry.interop.json_text import MAX_JSON_BYTES, object_end
from tensorferry.wire.lookalikes import MEDIA, FileKind, identify, kind_by_magic, kind_by_members


class Format(str, enum.Enum):
    """The values are the names that `convert --to` takes."""

    SAFETENSORS = "safetensors"
    NPY = "npy"
    NPZ = "npz"
    TORCH = "torch"
    TENSOR_PROTO = "tensorproto"
    WARMUP = "warmup"
    TRITON_REQUEST = "triton-request"
    TRITON_RESPONSE = "triton-response"
    LIST_TEXT = "json"
    TABLE = "csv"
    ARCHIVE = "mar"
    MEDIA = "media"
    GZIP = "gzip"

    __str__ = str.__str__


_BY_KIND = {
    FileKind.SAFETENSORS: Format.SAFETENSORS,
    FileKind.NPY: Format.NPY,
    FileKind.NPZ: Format.NPZ,
    FileKind.TORCH_SAVE: Format.TORCH,
    FileKind.TENSOR_PROTO: Format.TENSOR_PROTO,
    FileKind.ARCHIVE: Format.ARCHIVE,
    FileKind.GZIP: Format.GZIP,
    **dict.fromkeys(MEDIA, Format.MEDIA),
}
_PRINTED = re.compile(r"(tensor|array)\((?![^\W\d]\w*\))")  # but not a column named array(x)
_NAME_IN_BRACKETS = re.compile(r"""[\[{][^\n"'\[\]{}]*[\]}]""")
_TABLE_SAMPLE_BYTES = 2**24  # a header can name every pixel of an image
_TAR_MAGIC = (b"ustar\0", b"ustar ")
_TRITON = {
    Format.TRITON_REQUEST: re.compile(rb'"inputs"\s*:\s*\[\s*\{'),
    Format.TRITON_RESPONSE: re.compile(rb'"outputs"\s*:\s*\[\s*\{'),
}


def format_of(data: bytes) -> Format:
    """Raises `DecodeError`, saying what the bytes seem to be, if the format is not supported."""
    if starts_with_record(data):  # checked first: its length may equal any magic number
        return Format.WARMUP
    kind = kind_by_magic(data)
    if kind is FileKind.ZIP:
        return _zip_format(open_zip(io.BytesIO(data)).namelist())
    if kind in _BY_KIND:
        return _BY_KIND[kind]
    if data[257:263] in _TAR_MAGIC and b"\0" in data[:257]:
        raise _unsupported("a tar file, which holds no values that can be read; unpack it")
    text = text_at_start(data)
    if _NAME_IN_BRACKETS.match(text) and is_table(data, below_brackets=True):
        return Format.TABLE
    # Only the start has to be text, as bytes may follow the JSON of a Triton body.
    if text.startswith(("{", "[")) and not CONTROL_CHARACTER.search(text[:8]):
        return _object_format(with_utf8_json(data)) if text[0] == "{" else Format.LIST_TEXT
    if _PRINTED.match(text):
        raise _unsupported(
            "a printed tensor, whose values are rounded; save the tensor, or its tolist()"
        )
    if is_table(data):
        return Format.TABLE
    if data[5:8] == bytes(3) and data[12:13] in (b"\x12", b"\x1a", b"\x22", b"\x32"):
        return Format.WARMUP  # with a damaged first length, which its reader will report
    raise _unsupported(_guess(data))


def with_utf8_json(body: bytes) -> bytes:
    """Convert a UTF-16 or UTF-32 Triton body to UTF-8. One with binary data is UTF-8 already."""
    return body if json.detect_encoding(body).startswith("utf-8") else unicode_text(body).encode()


def is_table(data: bytes, *, below_brackets: bool = False) -> bool:
    """Whether the text has rows of numbers.

    `below_brackets` skips lines with a closing bracket. JSON ends at one, so any numbers on the
    other lines belong to a table with a header such as [mm],[kg].
    """
    if CONTROL_CHARACTER.search(text_at_start(data)):
        return False
    text = text_at_start(data, _TABLE_SAMPLE_BYTES)
    return looks_like_table(re.sub(r"(?m)^.*[\]}].*", "", text) if below_brackets else text)


def _zip_format(names: list[str]) -> Format:
    kind = kind_by_members(names)
    if kind in _BY_KIND:
        return _BY_KIND[kind]
    if kind is FileKind.ZIP:
        raise _unsupported(f"a zip file of {quoted(', '.join(names))}")
    fix = "save its sheet as CSV" if kind is FileKind.SPREADSHEET else "give it to tensorferry pack"
    raise _unsupported(f"{kind.noun}; {fix}")


def _object_format(data: bytes) -> Format:
    text = data[: object_end(data) or MAX_JSON_BYTES]
    if b'"datatype"' in text:
        for kind, pattern in _TRITON.items():
            if pattern.search(text):
                return kind
    return Format.LIST_TEXT


def _guess(data: bytes) -> str:
    if not data:
        return "an empty file"
    if seems := identify(memoryview(data)):
        return f"what seems to be {seems.partition('; ')[0]}"
    return (
        f"{len(data):,} bytes that start {data[:8].hex(' ')}; if they are a tensor's bare bytes, "
        "they have no shape or dtype, so save the tensor as .npy or safetensors"
    )


def _unsupported(got: str) -> DecodeError:
    return DecodeError(
        "expected safetensors, .npy, .npz, torch.save tensors, a TensorProto, a warmup file, "
        f"a Triton body, list text, CSV or a model archive, got {got}"
    )
