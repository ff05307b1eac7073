"""The Python and the torch that an archive needs on its server."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.files.models import ModelFormat

RUNTIME_FILE = "tensorferry-runtime.json"
OLDEST_PYTHON, OLDEST_TORCH = "3.9", "2.4"
GUARDS_SINCE = "2.9"  # the first torch whose exported programs keep their guards
PICKLED_PRETRAINED_SINCE = "2.6"  # transformers needs this torch to read a pytorch_model.bin

_VERSION_BOUND = (ModelFormat.EXPORT, ModelFormat.AOT)  # load only in the torch that saved them
# Settings saved by transformers 5 that version 4 ignores or misreads, which gives wrong outputs.
_MISREAD_BY_4 = re.compile(r'"rope_parameters"(?=: {)|"scale_decoder_outputs": false')
# The kinds of model that give the same answers in transformers 4 when version 5 saved them.
_SAME_IN_4 = {"bart", "bert", "deberta-v2", "dinov2", "distilbert", "gpt2", "mpnet", "resnet"}
_SAME_IN_4 |= {"roberta", "t5", "vit"}


class Needs(NamedTuple):
    """Stored in an archive as RUNTIME_FILE. The versions are minimums."""

    python: str
    torch: str
    packages: list[str]
    format: str | None = None
    packed_with_torch: str | None = None  # release 0.1 did not record it

    @property
    def is_version_bound(self) -> bool:
        return self.format in _VERSION_BOUND

    @property
    def is_above_minimum(self) -> bool:
        """Whether a server needs a particular version of torch or of a package."""
        has_bound = any(">" in package for package in self.packages)
        return self.is_version_bound or self.torch != OLDEST_TORCH or has_bound

    def __str__(self) -> str:
        torch = f"torch {self.torch} or later"
        if self.is_version_bound:
            torch = f"torch {self.torch}, as a .pt2 is tied to its version"
        elif self.format == ModelFormat.TORCHSCRIPT:
            torch += " that has the model's operators"
        return "; ".join([f"Python {self.python} or later", torch, *self.packages])

    def python_problem(self) -> str | None:
        """Why this Python cannot run the archive, or None if it can."""
        if release(self.python) <= sys.version_info[:2]:
            return None
        packer = "the tensorferry that packed it" if self.packed_with_torch else "tensorferry 0.1"
        return (
            f"it carries the code of {packer}, which needs Python {self.python} or later, and this "
            f"is Python {sys.version_info[0]}.{sys.version_info[1]}. Pack the model again with "
            "this tensorferry, or serve it on a newer Python"
        )


def release(version: str) -> tuple[int, ...]:
    """2.4.1+cpu gives (2, 4)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def needs_of_model(kind: ModelFormat | None, made_with: str, packed_with: str) -> Needs:
    torch = ".".join(map(str, release(made_with))) if kind in _VERSION_BOUND else OLDEST_TORCH
    packages = ["onnxruntime"] if kind is ModelFormat.ONNX else []
    return Needs(OLDEST_PYTHON, torch, packages, kind and kind.value, packed_with)


def needs_of_pretrained(folder: Path, packed_with: str) -> Needs:
    torch = PICKLED_PRETRAINED_SINCE if has_pickled_weights(folder) else OLDEST_TORCH
    package = "transformers"
    with suppress(ValueError, AttributeError, TypeError):  # loading the model reports a bad config
        if misread_by_transformers_4(json.loads((folder / "config.json").read_bytes())):
            package += ">=5"
    return Needs(OLDEST_PYTHON, torch, [package], ModelFormat.HUGGING_FACE.value, packed_with)


def has_pickled_weights(folder: Path) -> bool:
    return any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors"))


def misread_by_transformers_4(config: Mapping[str, Any]) -> str | None:
    """The setting that transformers 4 may misread, at any depth of a Hugging Face config."""
    if release(str(config.get("transformers_version"))) < (5,):
        return None
    if found := _MISREAD_BY_4.search(json.dumps(config)):
        return found[0]
    kind = config.get("model_type")
    return None if kind in _SAME_IN_4 else f'"model_type": {json.dumps(kind)}'


def needs_of_archive(record: Mapping[str, Any] | None, files: Container[str]) -> Needs | None:
    """None for an archive that `pack` did not make."""
    if record is None:
        return Needs("3.11", "2.13", []) if "tensorferry/handler/__init__.py" in files else None
    python, torch, packed = (str(record[key]) for key in ("python", "torch", "packed_with_torch"))
    return Needs(python, torch, list(map(str, record["packages"])), record["format"], packed)
