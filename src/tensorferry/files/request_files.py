"""Makes the requests of `predict` and `bench` from their files. Uses torch if it is installed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorferry.errors import Error, printable
from tensorferry.files.arguments import joined, named_spec
from tensorferry.files.disk import opened, read_whole
from tensorferry.interop.bounds import within
from tensorferry.packages import has_model_side
from tensorferry.protocol.arguments import JsonFile
from tensorferry.wire.signature import Signature


class RequestFiles:
    """Each FILE holds requests, and the `named` files, from INPUT=FILE, are added to them all.

    With no signature, as for --raw, a request is a dict of fields with the files' bytes. `note` is
    told what was skipped in a file, or could have been read another way.
    """

    def __init__(
        self,
        named: Mapping[str, Path],
        signature: Signature | None,
        dtype: str | None,
        note: Callable[[str], object],
    ) -> None:
        if dtype and not has_model_side():
            raise Error("--dtype needs the complete tensorferry; save the file in that dtype")
        self._signature = signature
        self._dtype = dtype
        self._note = note
        self._shared = {name: self._input(name, path) for name, path in named.items()}

    def read(self, path: Path | None) -> list[Any]:
        """The requests in a FILE. With none, the one request that the named files make."""
        if path is None:
            return [self._cast(self._shared)]
        if self._signature is None:
            is_body = path.suffix.lower() == ".json" and "body" not in self._shared
            field = {"body": JsonFile(_whole(path))} if is_body else {"data": _whole(path)}
            return [field | self._shared]
        others = {n: spec for n, spec in self._signature.inputs.items() if n not in self._shared}
        values, notes, _ = _reader().read_requests(path, others, self._dtype)
        for text in notes:
            self._note(f"{path}: {text}")
        with within(printable(str(path))):
            if not values:
                raise Error("expected a request, got none")
            return [self._cast(joined(value, others, self._shared)) for value in values]

    def _input(self, name: str, path: Path) -> Any:
        if self._signature is None:
            return _whole(path)
        spec = named_spec(self._signature, name)
        [value], notes, _ = _reader().read_input(path, name, spec, self._dtype)
        for text in notes:
            self._note(f"{path}: {text}")
        return value

    def _cast(self, request: Any) -> Any:
        if self._dtype is None:
            return request
        import torch

        from tensorferry.interop.casts import cast_tensors

        return cast_tensors(request, getattr(torch, self._dtype))


def _reader() -> Any:
    if has_model_side():
        from tensorferry.files import requests

        return requests
    from tensorferry.files import without_torch

    return without_torch


def _whole(path: Path) -> bytes:
    with opened(path) as file:
        return read_whole(file)
