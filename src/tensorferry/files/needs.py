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
OLDEST_PYTHON = "3.9"
OLDEST_TORCH = "2.4"
GUARDS_SINCE = "2.9"  # the first torch whose exported programs keep their guards
PICKLED_PRETRAINED_SINCE = "2.6"  # transformers needs this torch to read a pytorch_model.bin

_PYTHON_OF_0_1 = "3.11"
_TORCH_OF_0_1 = "2.13"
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
    has_bytecode: bool = False  # a pickled handler, which runs only on that very Python

    @property
    def is_version_bound(self) -> bool:
        return self.format in _VERSION_BOUND

    @property
    def is_above_minimum(self) -> bool:
        """Whether a server needs a particular version of Python, torch or a package."""
        has_bound = any(">" in package for package in self.packages)
        is_tied = self.has_bytecode or self.is_version_bound
        return is_tied or self.torch != OLDEST_TORCH or has_bound

    def __str__(self) -> str:
        python = f"Python {self.python} or later"
        if self.has_bytecode:
            python = f"Python {self.python}, as the handler is bytecode"
        torch = f"torch {self.torch} or later"
        if self.is_version_bound:
            torch = f"torch {self.torch}, as a .pt2 is tied to its version"
        elif self.format == ModelFormat.TORCHSCRIPT:
            torch += " that has the model's operators"
        parts = [python, torch, *self.packages]
        if not self.packed_with_torch:
            parts.append(
                f"on TorchServe, Python {_PYTHON_OF_0_1} and torch {_TORCH_OF_0_1} or later, for "
                "the copy of tensorferry 0.1 inside"
            )
        return "; ".join(parts)

    def python_problem(self) -> str | None:
        """Why TorchServe cannot run the archive on this Python, or None if it can."""
        running = f"{sys.version_info.major}.{sys.version_info.minor}"
        if self.has_bytecode and running != self.python:
            return (
                f"its handler was packed as bytecode for Python {self.python}, and this is Python "
                f"{running}. Serve it with Python {self.python}, or put the handler in a .py file "
                "and pack that"
            )
        oldest = self.python if self.packed_with_torch else _PYTHON_OF_0_1
        if release(oldest) <= release(running):
            return None
        packer = "the tensorferry that packed it" if self.packed_with_torch else "tensorferry 0.1"
        return (
            f"on TorchServe it runs the code of {packer}, which needs Python {oldest} or later, "
            f"and this is Python {running}. Pack the model again with this tensorferry, or serve "
            "it on the native engine or a newer Python"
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
        return _needs_of_0_1(files) if "tensorferry/handler/__init__.py" in files else None
    python, torch, packed = (str(record[key]) for key in ("python", "torch", "packed_with_torch"))
    packages = list(map(str, record["packages"]))
    has_bytecode = bool(record.get("has_bytecode"))
    return Needs(python, torch, packages, record["format"], packed, has_bytecode)


def _needs_of_0_1(files: Container[str]) -> Needs:
    if "model.pt2" in files:
        return Needs(OLDEST_PYTHON, _TORCH_OF_0_1, [], ModelFormat.EXPORT.value)
    return Needs(OLDEST_PYTHON, OLDEST_TORCH, [])
