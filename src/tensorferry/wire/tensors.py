"""Tensor helpers that do not import torch: if a tensor exists, torch is already imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Union

import numpy as np

from tensorferry.errors import quoted
from tensorferry.packages import is_installed, missing
from tensorferry.wire.trees import map_leaves

if TYPE_CHECKING:
    import torch
    from typing_extensions import TypeGuard, TypeIs

Array = Union["torch.Tensor", "np.ndarray[Any, Any]"]
Arrays = Literal["torch", "numpy"]  # what a message's tensors are rebuilt as


def chosen_arrays(wanted: Arrays | None) -> Arrays:
    """A caller's `arrays=`, checked. The default is torch wherever that is installed."""
    if wanted is None:
        return _default_arrays()
    if wanted not in ("torch", "numpy"):
        raise ValueError(f'expected arrays to be "torch", "numpy" or None, got {quoted(wanted)}')
    if wanted == "torch" and not is_installed("torch"):
        raise missing("torch", 'arrays="torch"', 'install it, or pass arrays="numpy"')
    return wanted


@functools.cache
def _default_arrays() -> Arrays:
    return "torch" if is_installed("torch") else "numpy"


def is_tensor(value: object) -> TypeIs[torch.Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """False for a subclass, whose data may not be at its `data_ptr()`."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def is_array(value: object) -> TypeIs[Array]:
    return isinstance(value, np.ndarray) or is_tensor(value)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The same structure in new containers, with each tensor changed."""
    return map_leaves(value, lambda _, leaf: change(leaf) if is_tensor(leaf) else leaf)


def own_copy(array: Array) -> Array:
    """A dense copy on the host."""
    if not is_tensor(array):
        return array.copy()
    import torch

    return array.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
