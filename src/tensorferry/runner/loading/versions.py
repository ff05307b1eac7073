"""Checks the version of torch, and explains errors that come from a version mismatch."""

from __future__ import annotations

import importlib.metadata
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.files import disk
from tensorferry.files.models import ModelFormat
from tensorferry.files.needs import GUARDS_SINCE, RUNTIME_FILE, release
from tensorferry.runner import causes

RUNNING = release(torch.__version__)
KEEPS_GUARDS = release(GUARDS_SINCE) <= RUNNING  # whether an exported program holds and checks them

_PROGRAM = re.compile(r"(^|/)(models/[^/]+|serialized_exported_program)\.json$")
_TORCHS_OWN_OPERATOR = re.compile(
    r"(?:builtin op: |schema for |torch\.ops\.|'_OpNamespace' ')(?:aten|prims?|quantized)\b"
)
_PORTABLE = "pack the model's class and weights, which work with any version"


def require(version: str, feature: str, alternative: str) -> None:
    if release(version) > RUNNING:
        raise Error(
            f"{feature} needs torch {version} or later, and this is torch {torch.__version__}. "
            f"Upgrade torch, or {alternative}"
        )


def saved_with(program: Path) -> str | None:
    """The version of torch that saved an exported program. Torch 2.4 does not record it."""
    with disk.opened(program) as file:
        contents = disk.open_zip(file)
        texts = disk.read_members(contents, list(filter(_PROGRAM.search, contents.namelist())))
    found = re.search(rb'"torch_version": ?"(\d[\w.+]*)', b"".join(texts.values()))
    return found[1].decode() if found else None


def _record(folder: Path) -> dict[str, Any]:
    """What `pack` recorded about its environment. Empty if `pack` did not make the archive."""
    record = folder / RUNTIME_FILE
    return dict(json.loads(record.read_bytes())) if record.is_file() else {}


def environment() -> dict[str, str]:
    """The releases of Python, and of each installed package that runs models."""
    found = {"Python": sys.version, "torch": torch.__version__}
    for name in ("transformers", "onnxruntime"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return {name: ".".join(map(str, release(version))) for name, version in found.items()}


@contextmanager
def naming_versions(folder: Path) -> Iterator[None]:
    """If starting a model fails, add to the error any versions that differ from `pack`'s."""
    try:
        yield
    except Exception as cause:
        record = _record(folder)
        here = environment()
        text = causes.summary(cause)
        packed = record.get("environment", {})
        used = ["Python", "torch", *(name.partition(">")[0] for name in record.get("packages", ()))]
        changed = [n for n in used if n in packed and n in here and packed[n] != here[n]]
        is_named = any(f"{name} {here[name]}" in text for name in changed)
        if not changed or is_named or causes.is_out_of_memory(cause):
            raise
        then, now = (" and ".join(f"{n} {side[n]}" for n in changed) for side in (packed, here))
        raise Error(
            f"the archive was packed with {then}, and this is {now}. If that is the cause, serve "
            f"it with those versions, or make the model run on these. {text}"
        ) from cause


@contextmanager
def explaining_mismatch(path: Path, kind: ModelFormat) -> Iterator[None]:
    """If loading one of torch's own formats fails over torch's version, say so in the error."""
    saved = saved_with(path) if kind is ModelFormat.EXPORT else None
    made = saved or _record(path.parent).get("packed_with_torch")
    is_newer = made is not None and release(made) > RUNNING
    if is_newer and kind is not ModelFormat.TORCHSCRIPT and not KEEPS_GUARDS:
        raise _mismatch(kind, made, "")  # even if it loaded, its guards would be ignored
    try:
        yield
    except Error:
        raise
    except Exception as cause:
        text = f"{cause}\n{cause.__cause__ or ''}"
        lacks_operator = _TORCHS_OWN_OPERATOR.search(text)
        has_other_cause = causes.advice_for(cause) or causes.is_out_of_memory(cause)
        # TorchScript stays readable by later versions. A .pt2 does not.
        is_older = kind is not ModelFormat.TORCHSCRIPT and (
            release(made) < RUNNING if made else "schema version" in text
        )
        if lacks_operator or ((is_newer or is_older) and not has_other_cause):
            raise _mismatch(kind, made, text.strip().partition("\n")[0][:300]) from cause
        raise


def _mismatch(kind: ModelFormat, made: str | None, detail: str) -> Error:
    known = made is not None and release(made) != RUNNING
    origin = f"torch {made}" if known else "another version of torch"
    return Error(
        f"this {kind} model comes from {origin}, and cannot load in torch {torch.__version__}. "
        f"Serve it with {origin if known else 'the version that saved it'}, save and pack it "
        f"again with torch {torch.__version__}, or {_PORTABLE}"
        + (f". torch said: {detail}" if detail else "")
    )
