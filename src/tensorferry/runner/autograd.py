"""Supports the setting `gradients`, for a `forward` that needs autograd."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import torch

from tensorferry.runner import outputs
from tensorferry.wire.tensors import is_tensor


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def detached(output: Any) -> Any:
    if isinstance(output, Generator):
        return _detached_values(output)
    return outputs.mapped(output, lambda leaf: leaf.detach() if is_tensor(leaf) else leaf)


def _detached_values(values: Generator[Any, None, None]) -> Iterator[Any]:
    with contextlib.closing(values):
        yield from map(detached, values)
