"""What an older torch cannot do, and what to say when a model comes from another version."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
_PORTABLE = "pack the model's class and weights, which are tied to no version"


def require(version: str, feature: str, way_out: str) -> None:
    if release(version) > RUNNING:
        raise Error(
            f"{feature} needs torch {version} or later, and this is torch {torch.__version__}. "
            f"Upgrade torch, or {way_out}"
        )


def saved_with(program: Path) -> str | None:
    """The version of torch, which the programs of 2.4 do not tell."""
    with disk.opened(program) as file:
        contents = disk.open_zip(file)
        texts = disk.read_members(contents, list(filter(_PROGRAM.search, contents.namelist())))
    found = re.search(rb'"torch_version": ?"(\d[\w.+]*)', b"".join(texts.values()))
    return found[1].decode() if found else None


def _packed_with(folder: Path) -> str | None:
    record = folder / RUNTIME_FILE
    return str(json.loads(record.read_bytes())["packed_with_torch"]) if record.is_file() else None


@contextmanager
def blaming_versions(path: Path, kind: ModelFormat) -> Iterator[None]:
    """Around loading a file in one of torch's own formats."""
    made = (saved_with(path) if kind is ModelFormat.EXPORT else None) or _packed_with(path.parent)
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
