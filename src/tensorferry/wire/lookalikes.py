"""Recognizes file formats by content, so that an error can say what came instead of a message."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection

from tensorferry.errors import quoted

# Rules out a message's length field, then matches a dtype followed by a shape or a scalar's value.
_TENSOR_PROTO = (
    rb"(?!.{3}\0{5})\x08[\x01-\x28](?:\x12(?:[\x02-\x7f]|[\x80-\xff][\x01-\x7f])[\x12\x18]"
    rb"|\x12\x00(?:[\x18\x20-\x92]|\Z)|[\x22\x2a\x32\x3a\x42\x4a\x52\x5a\x62\x6a\x82\x8a])"
)
_NOT_TEXT = rb"(?=.{0,500}[\0-\x08])"  # plain text can also start with ID3 or RIFF
# The number that torch's legacy format starts with. Pickle protocols 0 and 1 spell it in digits.
_LEGACY_TORCH = rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46|L119547037146038801333356L"
_MP3_FRAME = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xeb]"  # sync bits, layer III, a bit rate


class FileKind(enum.Enum):
    """What an error calls each kind, and the bytes that it starts with. The first match wins."""

    SAFETENSORS = "safetensors", rb".{4}\0{4} {0,63}\{"  # first: its length can match any magic
    ZIP = "a zip file", rb"PK\x03\x04|PK\x05\x06"
    TORCH_SAVE = "torch.save output", _LEGACY_TORCH
    PICKLE = "a pickle", rb"\x80(?:[\x04\x05]\x95|[\x02\x03][]}(c][^\x00])"
    NPY = "a NumPy .npy file", rb"\x93NUMPY"
    GZIP = "gzip data", rb"\x1f\x8b\x08"
    LFS_POINTER = "a Git LFS pointer", rb"version https://git-lfs"
    JPEG = "a JPEG image", rb"\xff\xd8\xff"
    PNG = "a PNG image", rb"\x89PNG"
    GIF = "a GIF image", rb"GIF8" + _NOT_TEXT
    TIFF = "a TIFF image", rb"II\*\0|MM\0\*"
    BMP = "a BMP image", rb"BM.{4}\0{4}"
    RIFF = "a WAV or WebP file", rb"RIFF" + _NOT_TEXT
    FLAC = "a FLAC sound", rb"fLaC" + _NOT_TEXT
    OGG = "an Ogg sound", rb"OggS" + _NOT_TEXT
    MP3 = "an MP3 sound", rb"(?:ID3|" + _MP3_FRAME + rb")" + _NOT_TEXT
    TENSOR_PROTO = "a TensorFlow TensorProto", _TENSOR_PROTO
    ONNX = "an ONNX model", rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"  # a version, a field
    # These are zip files, told apart by the names of their members.
    NPZ = "a NumPy .npz file"
    SPREADSHEET = "a spreadsheet"
    ARCHIVE = "a model archive"
    TORCHSCRIPT = "a TorchScript model"
    EXPORT = "a torch.export program"
    AOT = "an AOTInductor package"

    def __init__(self, noun: str, magic: bytes = rb"(?!)") -> None:
        self.noun = noun
        self.magic = re.compile(magic, re.DOTALL)


_IMAGES = {FileKind.JPEG, FileKind.PNG, FileKind.GIF, FileKind.TIFF, FileKind.BMP}
MEDIA = {*_IMAGES, FileKind.RIFF, FileKind.FLAC, FileKind.OGG, FileKind.MP3}

_ZIP_MEMBERS = {  # the first match wins: an AOTInductor package can hold an exported program too
    FileKind.ARCHIVE: r"^MAR-INF/MANIFEST\.json$",
    FileKind.SPREADSHEET: r"^(xl/workbook|content)\.xml$",
    FileKind.AOT: r"(^|/)data/aotinductor/",
    FileKind.EXPORT: r"(^|/)models/[^/]+\.json$|^serialized_exported_program\.json$",
    FileKind.TORCHSCRIPT: r"^[^/]+/code/",
    FileKind.TORCH_SAVE: r"/data\.pkl$",
}

_SEND_FILE = "to send a file as it is, wrap its bytes with tensorferry.encode(file_bytes)"
_ADVICE = {
    FileKind.TORCH_SAVE: "pickles are never read here, so have the sender use "
    "tensorferry.encode(value) in place of torch.save",
    FileKind.PICKLE: "pickles are never read here, so use tensorferry.encode(value)",
    FileKind.NPY: "read it with numpy.load, and encode the array",
    FileKind.NPZ: "read it with numpy.load, and encode that",
    FileKind.GZIP: "decompress it first",
    FileKind.TENSOR_PROTO: "tensorferry convert makes a message of it",
}


def kind_by_magic(data: bytes | memoryview) -> FileKind | None:
    """The kind that the first bytes match. For a zip file, `kind_by_members` is more exact."""
    return next((kind for kind in FileKind if kind.magic.match(data)), None)


def kind_by_members(names: Collection[str]) -> FileKind:
    if all(name.endswith(".npy") for name in names):
        return FileKind.NPZ
    for kind, pattern in _ZIP_MEMBERS.items():
        if any(re.search(pattern, name) for name in names):
            return kind
    return FileKind.ZIP


def media_hint(value: object) -> str:
    """What to do if the value is an image or sound file and a tensor is needed. Else empty."""
    if not isinstance(value, bytes) or (kind := kind_by_magic(value)) not in MEDIA:
        return ""
    is_image = kind in _IMAGES or value[8:12] == b"WEBP"
    things, handler = ("images", "jpeg") if is_image else ("sounds", "speech")
    return (
        f"{things} are not decoded; save the values as .npy, prepared as in training, or use a "
        f"handler that takes bytes, such as tensorferry's handlers/{handler}_handler.py"
    )


def looks_like_message(data: bytes | memoryview) -> bool:
    """Whether the bytes start as a message does, whole or not."""
    return FileKind.SAFETENSORS.magic.match(data) is not None


def looks_like_tensor_proto(data: memoryview) -> bool:
    """Whether the bytes start as a TensorProto does. Never true of a message or of JSON."""
    return FileKind.TENSOR_PROTO.magic.match(data) is not None


def identify(data: memoryview) -> str | None:
    """What the bytes seem to be and, after a semicolon, what to do about it."""
    head = bytes(data[:512])
    kind = kind_by_magic(head)
    if kind is FileKind.ZIP:  # the directory is at the end, so go by the first member's name
        name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        kind = kind_by_members([name.decode(errors="replace")])
    if kind not in (None, FileKind.SAFETENSORS):
        return f"{kind.noun}; {_ADVICE.get(kind, _SEND_FILE)}"

    text = head.decode("utf-8-sig", errors="replace").strip()
    # The cut at 512 bytes can split one character, but no more.
    if not text or "\ufffd" in text.rstrip("\ufffd") or not "".join(text.split()).isprintable():
        return None
    sample = quoted(" ".join(text.split()), 120)
    if re.match(r'\{\s*"error"\s*:', text):
        return f"an error reply: {sample}"
    if re.match(r'\{\s*["}]|[\[(]\s*[-\d\[\](){"\'tfnNTF]|tensor\(|array\(', text):
        return (
            f"JSON or list text ({sample}); have the sender use tensorferry.encode(value) "
            "in place of tolist()"
        )
    return f"text ({sample})" if len(data) >= 8 else None
