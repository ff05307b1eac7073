"""Triton's flat, named tensors as the value that the model's signature describes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensorferry.errors import InvalidInput, quoted
from tensorferry.interop.arrays import flatten
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import Signature, Spec, flat_specs
from tensorferry.wire.trees import child_path


def value_of(
    tensors: Mapping[str, Any], signature: Signature, takes_text: Callable[[str], bool]
) -> Any:
    """Whatever does not fit is passed on as it is, for the signature's check to explain."""
    specs = dict(flat_specs(signature.inputs))
    if list(tensors) == [BARE_NAME] and BARE_NAME not in specs:
        name, spec = next(iter(specs.items()), (BARE_NAME, Spec()))
        return _plain(name, tensors[BARE_NAME], spec, takes_text)
    rest = {n: _plain(n, t, specs.get(n, Spec()), takes_text) for n, t in tensors.items()}
    return _nested(signature.inputs, rest, None) | rest


def _nested(specs: Mapping[str, Spec], rest: dict[str, Any], path: str | None) -> dict[str, Any]:
    """Takes "state.0" and "state.1" out of `rest`, and makes them a tuple named "state"."""
    found: dict[str, Any] = {}
    for name, spec in specs.items():
        child = child_path(path, name)
        if child in rest:
            found[name] = rest.pop(child)
        elif spec.parts and (parts := _nested(spec.parts, rest, child)):
            if spec.dtype not in (tuple, list):
                found[name] = parts
            elif missing := [child_path(child, key) for key in spec.parts if key not in parts]:
                raise InvalidInput(f"inputs: missing {', '.join(map(quoted, missing))}")
            else:
                found[name] = (tuple if spec.dtype is tuple else list)(parts.values())
    return found


def _plain(name: str, value: Any, spec: Spec, takes_text: Callable[[str], bool]) -> Any:
    """Triton has only tensors, so a tensor of one element stands for a str or a number."""
    if isinstance(value, torch.Tensor):
        if spec.dtype in (bool, int, float) and value.numel() == 1:
            return value.item()
        return value.tolist() if spec.dtype is list else value
    if spec.dtype in (bytes, str) and len(items := flatten(value)[1]) == 1:
        [value] = items
    if spec.dtype is str or (spec.dtype is not bytes and takes_text(name)):
        try:
            return _as_text(value)
        except UnicodeDecodeError as error:
            raise InvalidInput(f"input {quoted(name)}: expected UTF-8 text: {error}") from None
    return value


def _as_text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else [_as_text(item) for item in value]
