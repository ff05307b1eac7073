"""Memory-maps a file of weights, without running any code that it holds."""

from __future__ import annotations

import mmap
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tensorferry.errors import Error, printable
from tensorferry.files.disk import open_zip, opened, parsing
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.torch_internals import weights_only_globals
from tensorferry.wire.decoder import decode

# What weights_only=True allows only after torch 2.4. These count as allowed on every torch, so
# that the choice of weights in a checkpoint does not depend on the version.
_ALLOWED_AFTER_2_4 = {"_codecs.encode", "builtins.bytearray", "builtins.complex", "builtins.set"}


class Checkpoint(NamedTuple):
    path: Path
    tree: Any  # as the unpickler or the decoder gives it
    is_weights_only: bool  # whether torch.load(weights_only=True) would read it too


def read_checkpoint(path: Path) -> Checkpoint:
    # Imported late, as only a worker that loads a class and its weights needs these.
    from tensorferry.files.binary.state_dicts import with_tied_weights
    from tensorferry.files.binary.unpickler import Foreign, unpickle_legacy

    kind = weights_format(path)
    with opened(path) as file, parsing(f"it is a damaged {kind} file"):
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        data = memoryview(mapped)
        if kind is ModelFormat.SAFETENSORS:
            return Checkpoint(path, with_tied_weights(decode(data, copy=False)), True)
        saved = _unpickle_zip(file, data) if mapped[:2] == b"PK" else unpickle_legacy(mapped, data)
    if type(saved.tree) is Foreign and saved.tree.is_module and not saved.tree.contents:
        raise pickled_objects(path, saved.tree.path)
    is_plain = saved.named <= weights_only_globals() | _ALLOWED_AFTER_2_4
    return Checkpoint(path, saved.tree, is_plain and saved.protocol in (2, 3))


def weights_format(path: Path) -> ModelFormat:
    kind = model_format(path)
    if kind not in (ModelFormat.CHECKPOINT, ModelFormat.SAFETENSORS):
        raise Error(f"expected a state dict or safetensors in {path}, got {kind}")
    return kind


def pickled_objects(path: Path, name: str) -> Error:
    return Error(
        f"{path} is a pickle of Python objects ({printable(name)}), as "
        "torch.save(model) writes. Loading it would run code and need the classes' source, so "
        "it was not loaded. Save model.state_dict() and give it with the class's .py file, "
        "or pass the module itself to tensorferry.pack"
    )


def _unpickle_zip(file: BinaryIO, data: memoryview) -> Any:
    from tensorferry.files.binary.unpickler import unpickle_zip

    archive = open_zip(file)

    def read(name: str) -> memoryview:
        member = archive.getinfo(name)
        if member.compress_type != zipfile.ZIP_STORED or name.endswith(".pkl"):
            return memoryview(bytearray(archive.read(member)))
        # A member's header has 30 bytes, and ends with the sizes of two more fields.
        start = member.header_offset + 30
        start += sum(struct.unpack("<HH", data[start - 4 : start]))
        return data[start : start + member.file_size]

    return unpickle_zip(archive.namelist(), read)
