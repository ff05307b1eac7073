"""The user's files as requests, by the rules of `tensorferry predict`. All are read up front."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tensorferry.bench.options import Options
from tensorferry.errors import Error, printable
from tensorferry.files.arguments import joined, named_spec
from tensorferry.files.disk import opened, read_whole
from tensorferry.interop.bounds import within
from tensorferry.packages import has_model_side
from tensorferry.wire.signature import Signature


def requests(options: Options, signature: Signature) -> tuple[list[Any], list[str]]:
    """Returns the requests, and notes on how the files were read."""
    if has_model_side():
        from tensorferry.files.requests import read_input, read_requests
    else:
        from tensorferry.bench.requests.without_torch import read_input, read_requests

    shared, values, notes = {}, [], []
    for name, path in options.named.items():
        [shared[name]], said, _ = read_input(path, name, named_spec(signature, name), options.dtype)
        notes += [f"{path}: {text}" for text in said]
    others = {name: spec for name, spec in signature.inputs.items() if name not in shared}
    for path in options.files:
        found, said, _ = read_requests(path, others, options.dtype)
        with within(printable(str(path))):
            if not found:
                raise Error("expected a request, got none")
            values += [_cast(joined(value, others, shared), options.dtype) for value in found]
        notes += [f"{path}: {text}" for text in said]
    return values or [_cast(shared, options.dtype)], notes


def raw_fields(options: Options) -> list[dict[str, bytes]]:
    shared = {name: _whole(path) for name, path in options.named.items()}
    return [{"data": _whole(path), **shared} for path in options.files] or [shared]


def _whole(path: Path) -> bytes:
    with opened(path) as file:
        return read_whole(file)


def _cast(value: Any, dtype: str | None) -> Any:
    if dtype is None:
        return value
    if not has_model_side():
        raise Error("--dtype needs the complete tensorferry; save the file in that dtype instead")
    import torch

    from tensorferry.interop.casts import cast_tensors

    return cast_tensors(value, getattr(torch, dtype))
