"""Which kind of model a file or folder holds, found without running any of it."""

import enum
import re
import zipfile
from pathlib import Path

from tensorferry.errors import Error
from tensorferry.wire.lookalikes import identify

_LEGACY_TORCH_SAVE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"
_ONNX_START = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")  # version, next field
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")
_CHUNK = 2**22


class ModelFormat(enum.StrEnum):
    TORCHSCRIPT = "TorchScript"
    EXPORT = "torch.export"
    AOT = "AOTInductor"
    ONNX = "ONNX"
    HUGGING_FACE = "Hugging Face"
    CHECKPOINT = "torch.save"
    SAFETENSORS = "safetensors"
    SOURCE = "Python class"


_ZIP_MEMBERS = {  # in order: an AOTInductor package can hold an exported program too
    r"(^|/)data/aotinductor/": ModelFormat.AOT,
    r"(^|/)models/[^/]+\.json$|^serialized_exported_program\.json$": ModelFormat.EXPORT,
    r"^[^/]+/code/": ModelFormat.TORCHSCRIPT,
    r"^[^/]+/data\.pkl$": ModelFormat.CHECKPOINT,
}


def model_format(path: Path) -> ModelFormat:
    if path.is_dir():
        if (path / "config.json").is_file():
            return ModelFormat.HUGGING_FACE
        raise Error(f"{path} is a folder without config.json, so not a Hugging Face model")
    if path.suffix == ".py":
        return ModelFormat.SOURCE
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if head.startswith(_LEGACY_TORCH_SAVE):
        return ModelFormat.CHECKPOINT
    if head[4:9] == b"\0\0\0\0{":
        return ModelFormat.SAFETENSORS
    if _ONNX_START.match(head):
        return ModelFormat.ONNX
    if head.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the model; run git lfs pull")
    seems = (identify(memoryview(head)) or "in no known format").partition(";")[0]
    raise _not_a_model(path, f"seems to be {seems}" if head else "is empty")


def onnx_side_files(path: Path) -> set[str]:
    """The files, relative to an ONNX model, in which it keeps its weights."""
    names = set()
    with path.open("rb") as file:
        window = b""
        while chunk := file.read(_CHUNK):
            window = window[-256:] + chunk
            for match in _ONNX_LOCATION.finditer(window):
                name = window[match.end() : match.end() + match[1][0]]
                if len(name) == match[1][0]:
                    names.add(name.decode(errors="replace"))
    return names


def _zip_format(path: Path) -> ModelFormat:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile:
        raise Error(f"{path} is a damaged zip file; was it copied whole?") from None
    if "MAR-INF/MANIFEST.json" in members:
        raise Error(f"{path} is a model archive already; give it to tensorferry serve")
    for pattern, kind in _ZIP_MEMBERS.items():
        if any(re.search(pattern, member) for member in members):
            return kind
    raise _not_a_model(path, "is a zip file of something else")


def _not_a_model(path: Path, finding: str) -> Error:
    return Error(
        "expected TorchScript, a .pt2, ONNX, weights or a Hugging Face folder, "
        f"but {path} {finding}"
    )
