"""torch's tensors, without importing torch: a caller that holds one has imported it already."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Union

import numpy as np

from tensorferry.wire.trees import map_leaves

if TYPE_CHECKING:
    import torch
    from typing_extensions import TypeGuard, TypeIs

Array = Union["torch.Tensor", "np.ndarray[Any, Any]"]


def is_tensor(value: object) -> TypeIs[torch.Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """A subclass may keep its data anywhere."""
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
