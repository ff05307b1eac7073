"""Raw access to the memory of tensors and buffers."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from typing import TYPE_CHECKING, Union

import numpy as np
from numpy.typing import NDArray

from tensorferry.wire.header import DATA_ALIGNMENT

if TYPE_CHECKING:
    import torch

Buffer = Union[bytes, bytearray, memoryview]
Octets = NDArray[np.uint8]

_WRITABLE = 0x200
_view_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_UNLOCKED_COPY_BYTES = 2**20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, valid only for as long as the tensor lives.

    `Tensor.numpy` would refuse half of our dtypes, and stop the tensor from ever being resized.
    """
    view: memoryview = _view_at(tensor.data_ptr(), tensor.nbytes, _WRITABLE)
    return view


def as_octets(tensor: torch.Tensor) -> torch.Tensor:
    """The elements' bytes as a flat uint8 tensor. A contiguous tensor is not copied."""
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not flatten(): with one element or none it keeps any stride, but a view as bytes needs 1.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """A plain memcpy. torch's copy would wake its thread pool, which then wastes CPU spinning.

    If the two are the same memory, both memmove and NumPy return at once.
    """
    if len(source) < _UNLOCKED_COPY_BYTES:
        target[:] = source
    else:  # NumPy releases the GIL
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


def aligned_empty(size: int) -> Octets:
    """Uninitialized memory. NumPy asks for huge pages, so it fills far faster than a bytearray."""
    memory = np.empty(size + DATA_ALIGNMENT, np.uint8)
    start = -address(memory) % DATA_ALIGNMENT
    return memory[start : start + size]


def prefer_huge_pages(fresh: memoryview) -> None:
    """Ask for huge pages, which make the first write to new memory several times faster."""
    if sys.platform == "linux":
        start = address(np.frombuffer(fresh, np.uint8))
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(page, ctypes.c_size_t(len(fresh)), mmap.MADV_HUGEPAGE)


def keep_freed_memory(*, in_one_heap: bool = False) -> None:
    """Stop glibc from returning large freed blocks to the system, which costs page faults later.

    With `in_one_heap`, threads share a heap, so that `return_freed_memory` can return all of it.
    """
    if any(name.startswith("MALLOC_") for name in os.environ) or sys.platform != "linux":
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for size in (2**25, 2**28):  # an older glibc refuses the second
            mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 2**29)
        if in_one_heap:
            mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _WritableAlias:
    """Shows NumPy read-only memory as writable, and keeps the memory's owner alive."""

    def __init__(self, view: memoryview, source: object) -> None:
        self.owner = np.frombuffer(view, np.uint8)
        self.source = source
        self.__array_interface__ = self.owner.__array_interface__ | {
            "data": (address(self.owner), False)
        }


def writable_alias(view: memoryview, source: object = None) -> memoryview:
    """The same memory marked as writable, because torch warns about read-only buffers.

    `source` is kept alive with it.
    """
    return np.asarray(_WritableAlias(view, source)).data


def address(octets: Octets) -> int:
    return int(octets.__array_interface__["data"][0])
