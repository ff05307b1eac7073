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


def finished(output: Any) -> Any:
    """Detach the output. A generator has not run yet, so each of its steps runs with autograd."""
    if isinstance(output, Iterator):
        return _values(output)
    return outputs.mapped(output, lambda leaf: leaf.detach() if is_tensor(leaf) else leaf)


def _values(values: Iterator[Any]) -> Iterator[Any]:
    end = object()
    try:
        while True:
            with allowed():
                value = next(values, end)
            if value is end:
                return
            yield finished(value)
    finally:
        if isinstance(values, Generator):
            values.close()
