"""Which format some bytes are in. This is the one place that decides it, by content alone."""

import contextlib
import enum
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from tensorferry.errors import DecodeError, Error, printable, quoted
from tensorferry.files.mar import MANIFEST, open_archive
from tensorferry.files.tables import looks_like_table
from tensorferry.files.text import narrowed, text_at_start
from tensorferry.files.zips import Zip
from tensorferry.interop.bounds import within
from tensorferry.interop.json_text import MAX_JSON_BYTES, object_end
from tensorferry.interop.tensorflow.tfrecord import starts_with_record
from tensorferry.wire.lookalikes import identify, looks_like_tensor_proto


class Format(enum.StrEnum):
    """By the names that `convert --to` takes."""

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


_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

_MAGIC = {
    b"\x93NUMPY": Format.NPY,
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": Format.TORCH,
    b"\x1f\x8b\x08": Format.GZIP,
}
_MEDIA = {
    b"\xff\xd8\xff": "JPEG image",
    b"\x89PNG": "PNG image",
    b"GIF8": "GIF image",
    b"RIFF": "WAV or WebP file",
    b"fLaC": "FLAC sound",
    b"OggS": "Ogg sound",
    b"ID3": "MP3 sound",
}
_OPENS_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_PRINTED = ("tensor(", "array(")
_TRITON = {
    Format.TRITON_REQUEST: re.compile(rb'"inputs"\s*:\s*\[\s*\{'),
    Format.TRITON_RESPONSE: re.compile(rb'"outputs"\s*:\s*\[\s*\{'),
}


def format_of(data: bytes) -> Format:
    """Raises `DecodeError`, with what the bytes seem to be, if they are in no format of ours."""
    # These two open with a length, which can look like any other format's first bytes.
    if starts_with_record(data[:12]):
        return Format.WARMUP
    if data[4:8] == bytes(4) and data[8:72].lstrip(b" ").startswith(b"{"):
        return Format.SAFETENSORS
    if data.startswith(_ZIP_MAGIC):
        return _zip_format(Zip(io.BytesIO(data)).sizes)
    for magic, kind in _MAGIC.items():
        if data.startswith(magic):
            return kind
    if media_kind(data):
        return Format.MEDIA
    if looks_like_tensor_proto(memoryview(data)):
        return Format.TENSOR_PROTO
    text = text_at_start(data)
    # Bytes may follow the JSON of a Triton body.
    if text.lstrip().startswith("{") or (_OPENS_OBJECT.match(data[:4096]) and all(data[:8])):
        return _object_format(narrowed(data))
    if (text or text_at_start(data[:8])).lstrip().startswith("["):
        return Format.LIST_TEXT
    if not text.lstrip().startswith(_PRINTED) and looks_like_table(text):
        return Format.TABLE
    if data[5:8] == bytes(3) and data[12:13] in (b"\x12", b"\x1a", b"\x22", b"\x32"):
        return Format.WARMUP  # whose first length is damaged, as its reader will say
    raise _unknown(_guess(data))


def is_archive(path: Path) -> bool:
    """Found from the zip's directory alone, as a model's weights can be of any size."""
    if not path.is_file():  # a pipe can be read only once
        return False
    with opened(path) as file:
        return file.read(4) in _ZIP_MAGIC and MANIFEST in open_archive(file).sizes


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """The file, whose name goes in front of any error."""
    name = printable(str(path))
    try:
        with within(name), path.open("rb") as file:
            yield file
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None


def media_kind(data: bytes) -> str | None:
    return next((kind for magic, kind in _MEDIA.items() if data.startswith(magic)), None)


def _zip_format(members: Collection[str]) -> Format:
    if MANIFEST in members:
        return Format.ARCHIVE
    if "xl/workbook.xml" in members or "content.xml" in members:
        raise _unknown("a spreadsheet; save its sheet as CSV")
    if all(name.endswith(".npy") for name in members):
        return Format.NPZ
    if any(re.match(r"[^/]+/(code/|models/|data/aotinductor/)", name) for name in members):
        raise _unknown("a model, as TorchScript or .pt2; give it to tensorferry pack")
    if any(name.endswith("/data.pkl") for name in members):
        return Format.TORCH
    raise _unknown(f"a zip file of {quoted(', '.join(members))}")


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
    if text_at_start(data).lstrip().startswith(_PRINTED):
        return "a printed tensor, whose values are rounded; save the tensor, or its tolist()"
    if seems := identify(memoryview(data)):
        return f"what seems to be {seems.partition('; ')[0]}"
    return (
        f"{len(data):,} bytes that start {data[:8].hex(' ')}; if they are a tensor's bare bytes, "
        "only their writer knows the shape and dtype"
    )


def _unknown(got: str) -> DecodeError:
    return DecodeError(
        "expected safetensors, .npy, .npz, torch.save tensors, a TensorProto, a warmup file, "
        f"a Triton body, list text, CSV or a model archive, got {got}"
    )
