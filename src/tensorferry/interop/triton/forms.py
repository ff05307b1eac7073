"""Most callers repeat one request with other numbers in it. Such a request is checked only once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensorferry.interop.arrays import Shape, tensor_over


@dataclass(frozen=True, eq=False)  # hashed by identity, to key caches cheaply
class Form:
    """The inputs of a valid request, if each is a tensor whose bytes came as they are."""

    inputs: tuple[tuple[str, torch.dtype, Shape], ...]
    spans: tuple[slice, ...]  # of each input's bytes, if they lie end to end

    def tensors(self, parts: Iterable[memoryview]) -> dict[str, Any]:
        tensors = {}
        for (name, dtype, shape), octets in zip(self.inputs, parts):
            tensors[name] = tensor_over(octets, dtype, shape)
        return tensors


def form_of(tensors: Mapping[str, Any], raw_bytes: int) -> Form | None:
    """`raw_bytes` is how many of the request's bytes were raw contents."""
    inputs = []
    spans = []
    end = 0
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            return None
        inputs.append((name, tensor.dtype, tuple(tensor.shape)))
        spans.append(slice(end, end := end + tensor.nbytes))
    return Form(tuple(inputs), tuple(spans)) if end == raw_bytes else None
