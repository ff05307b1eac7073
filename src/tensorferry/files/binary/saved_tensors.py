"""Reads a `torch.save` file that holds only dense tensors and plain values, and writes one."""

import io
import math
from collections import OrderedDict
from typing import Any

import torch

from tensorferry.errors import DecodeError, EncodeError, quoted
from tensorferry.files.binary.unpickler import Saved, View, unpickle_legacy, unpickle_zip
from tensorferry.files.disk import FileBudget, check_expanded_size, open_zip, parsing, read_members
from tensorferry.interop.arrays import tensor_from
from tensorferry.wire.dtypes import from_torch
from tensorferry.wire.trees import map_leaves, walk

_SCALARS = (type(None), bool, int, float, str, bytes)
_CONTAINERS = (dict, OrderedDict, list, tuple, torch.Size)


def read_saved(data: bytes) -> Any:
    with parsing("the torch.save file is damaged"):
        tree = _unpickle(data).tree
        check_expanded_size(tree)
        for path, part in walk(tree):
            if path and type(path[-1]) not in _SCALARS:
                raise DecodeError("expected a dict's keys to be strings or numbers")
            if type(part) not in (*_SCALARS, *_CONTAINERS, View):
                raise _not_plain(getattr(part, "path", type(part).__name__))
        budget = FileBudget()
        return map_leaves(
            tree, lambda _, leaf: _tensor(leaf, budget) if type(leaf) is View else leaf
        )


def write_saved(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except KeyError as error:  # torch 2.4 cannot save uint16, uint32 or uint64
        raise EncodeError(f"this torch cannot save it ({error}); use safetensors") from None
    return file.getvalue()


def _unpickle(data: bytes) -> Saved:
    if not data.startswith(b"PK"):
        return unpickle_legacy(io.BytesIO(data), memoryview(data))
    archive = open_zip(io.BytesIO(data))
    members = read_members(archive, archive.namelist())
    return unpickle_zip(members, members.__getitem__)


def _tensor(view: View, budget: FileBudget) -> torch.Tensor:
    if from_torch(view.dtype) is None and view.dtype is not torch.complex128:
        raise _not_plain(str(view.dtype))
    span = view.span()
    # With a stride of 0, the contiguous copy is larger than the storage.
    budget.take_bytes(max(math.prod(view.shape) - span, 0) * view.dtype.itemsize)
    return view.applied_to(tensor_from(view.octets(), view.dtype, (span,), budget)).contiguous()


def _not_plain(name: str) -> DecodeError:
    return DecodeError(
        f"expected dense tensors in dicts, lists and tuples, got a pickle of {quoted(name)}, which "
        "is never run here; save plain tensors, or a model's state_dict()"
    )
