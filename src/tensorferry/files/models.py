"""Which kind of model a file or folder holds, found without running any of it."""

import enum
import mmap
import re
from pathlib import Path

from tensorferry.errors import Error
from tensorferry.files.disk import open_zip, opened
from tensorferry.wire.lookalikes import FileKind, identify, kind_by_magic, kind_by_members

_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


class ModelFormat(str, enum.Enum):
    TORCHSCRIPT = "TorchScript"
    EXPORT = "torch.export"
    AOT = "AOTInductor"
    ONNX = "ONNX"
    HUGGING_FACE = "Hugging Face"
    CHECKPOINT = "torch.save"
    SAFETENSORS = "safetensors"
    SOURCE = "Python class"

    __str__ = str.__str__


_BY_KIND = {
    FileKind.TORCHSCRIPT: ModelFormat.TORCHSCRIPT,
    FileKind.EXPORT: ModelFormat.EXPORT,
    FileKind.AOT: ModelFormat.AOT,
    FileKind.TORCH_SAVE: ModelFormat.CHECKPOINT,
    FileKind.SAFETENSORS: ModelFormat.SAFETENSORS,
}


def model_format(path: Path) -> ModelFormat:
    if path.is_dir():
        # A sentence-transformers model may have its configs in subfolders only.
        if (path / "config.json").is_file() or (path / "modules.json").is_file():
            return ModelFormat.HUGGING_FACE
        raise Error(f"{path} is a folder without config.json, so not a Hugging Face model")
    if path.suffix == ".py":
        return ModelFormat.SOURCE
    with opened(path) as file:
        kind = kind_by_magic(head := file.read(512))
        if kind is FileKind.ZIP:
            kind = kind_by_members(open_zip(file).namelist())
    if kind in _BY_KIND:
        return _BY_KIND[kind]
    if FileKind.ONNX.magic.match(head):  # a TensorProto can start alike, but is no model
        return ModelFormat.ONNX
    if kind is FileKind.LFS_POINTER:
        raise Error(f"{path} is a Git LFS pointer, not the model; run git lfs pull")
    if kind is FileKind.ARCHIVE:
        raise Error(f"{path} is a model archive already; give it to tensorferry serve")
    seems = kind.noun if kind else identify(memoryview(head)) or "in no known format"
    finding = f"seems to be {seems.partition(';')[0]}" if head else "is empty"
    raise Error(
        "expected TorchScript, a .pt2, ONNX, weights or a Hugging Face folder, "
        f"but {path} {finding}"
    )


def onnx_side_files(path: Path) -> set[str]:
    """The files, relative to an ONNX model, in which it keeps its weights."""
    with opened(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        spans = [(match.end(), match[1][0]) for match in _ONNX_LOCATION.finditer(data)]
        return {data[start : start + size].decode(errors="replace") for start, size in spans}
