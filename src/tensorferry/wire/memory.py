"""Raw access to the memory of tensors and buffers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorferry.wire.dtypes import DTYPES, DType

Buffer = bytes | bytearray | memoryview
Octets = NDArray[np.uint8]

TO_TORCH: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
FROM_TORCH = {torch_dtype: dtype for dtype, torch_dtype in TO_TORCH.items()}


class _Window:
    """Shows NumPy some memory as writable bytes, and keeps the memory's owner alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__: dict[str, Any] = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def tensor_bytes(tensor: torch.Tensor) -> Octets:
    """The memory of a contiguous CPU tensor.

    `Tensor.numpy` would refuse half of our dtypes, and stop the tensor from ever being resized.
    """
    return np.asarray(_Window(tensor.data_ptr(), tensor.nbytes, tensor))


def writable_alias(octets: Octets) -> Octets:
    """The same memory without the read-only flag, which torch has no notion of and warns about."""
    return np.asarray(_Window(address(octets), octets.size, octets))


def address(octets: Octets) -> int:
    return int(octets.__array_interface__["data"][0])
