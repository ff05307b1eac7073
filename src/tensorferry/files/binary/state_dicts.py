"""Converts a state dict to a form that safetensors can hold, and back.

Beside dense tensors, a state dict may hold quantized and sparse ones, dtypes, and a module's extra
state. Each of these is stored as a recipe: the name of one of `_MAKERS`, and plain arguments.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorferry.errors import DecodeError, quoted
from tensorferry.files.binary.unpickler import QUANTIZED, Foreign, Storage, View
from tensorferry.torch_internals import rebuild_quantized
from tensorferry.wire.dtypes import dtype_name, from_torch
from tensorferry.wire.encoder import Message
from tensorferry.wire.memory import as_octets, tensor_bytes
from tensorferry.wire.trees import children

VERSIONS = "tensorferry:versions"  # the entry that holds a state dict's `_metadata`
_RECIPE = "tensorferry:make"
_SAME_AS = "tensorferry:same-as"
_KEYS = (type(None), bool, int, float, str)
_SCHEMES = ("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams")
_PACKED_WEIGHTS = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")


def storable(part: Any) -> Any:
    """Convert part of an unpickled file to a value that can be encoded, copying no tensor."""
    if type(part) is View:
        _align(part.storage, part.dtype)
        tensor = part.applied_to(_elements(part.octets(), part.dtype))
        if from_torch(part.dtype):
            return tensor
        return _recipe("tensor", as_octets(tensor), part.dtype, part.shape)
    if type(part) is Storage:
        return _elements(memoryview(part.data), torch.uint8)
    if type(part) is Foreign:
        return _foreign(part)
    if type(part) is torch.dtype:
        return _recipe("constant", dtype_name(part))
    if type(part) in (set, frozenset, torch.Size):
        return _recipe(f"{type(part).__module__}.{type(part).__name__}", list(part))
    if type(part) is dict and all(type(key) in _KEYS for key in part):
        return {key: storable(item) for key, item in part.items()}
    if type(part) in (dict, OrderedDict):
        return _recipe(f"{type(part).__module__}.{type(part).__name__}", list(part.items()))
    if type(part) in (list, tuple):
        return type(part)(map(storable, part))
    if type(part) in (*_KEYS, bytes, torch.Tensor):
        return part
    raise _unsupported(type(part).__name__)


def restored(value: Any) -> Any:
    """The inverse of `storable`: rebuild each object from its recipe."""
    if isinstance(value, dict):
        if _RECIPE in value:
            return _MAKERS[value[_RECIPE]](*restored(value["from"]))
        return {key: restored(item) for key, item in value.items()}
    return type(value)(map(restored, value)) if isinstance(value, (list, tuple)) else value


def write_state(state: Mapping[str, Any], path: Path) -> None:
    """Write one tensor at a time, as all may not fit in memory. Tied weights are written once."""
    owners: dict[object, str] = {}
    entries = dict(state)
    for key, item in state.items():
        if torch.is_tensor(item) and item.numel():
            owner = owners.setdefault((item.data_ptr(), item.dtype, item.shape, item.stride()), key)
            entries[key] = item if owner == key else {_SAME_AS: owner}
    message = Message(entries)
    with path.open("wb") as file:

        def write(array: Any) -> Any:
            dense = array.contiguous() if torch.is_tensor(array) else None
            file.write(array if dense is None else tensor_bytes(dense))
            return array

        file.write(message.header)
        message.move_arrays(write)  # visits the arrays in the file's order


def with_tied_weights(state: Any) -> Any:
    """Restore the tied weights that `write_state` stored as references."""
    for key, item in list(children(state)):
        if isinstance(item, dict) and _SAME_AS in item:
            state[key] = state[item[_SAME_AS]]
    return state


def _recipe(maker: str, *args: Any) -> dict[str, Any]:
    return {_RECIPE: maker, "from": storable(args)}


def _foreign(part: Foreign) -> dict[str, Any]:
    path = part.path.replace("numpy.core.", "numpy._core.")  # its name before NumPy 2
    if part.args is None and path.removeprefix("torch.") in _SCHEMES:
        return _recipe("constant", path.removeprefix("torch."))
    if part.args is None or "." not in path or path not in _MAKERS:
        raise _unsupported(part.path)
    # A NumPy array's data is in its state; its arguments only make an empty array.
    args = () if path.endswith("._reconstruct") else part.args
    return _recipe(path, *args, *([] if part.state is None else [part.state]))


def _unsupported(name: str) -> DecodeError:
    return DecodeError(f"it holds a pickled {quoted(name)}, whose code is never run here")


def _elements(octets: memoryview, dtype: torch.dtype) -> torch.Tensor:
    if not octets:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(octets, dtype=torch.uint8).view(dtype)


def _align(storage: Storage, dtype: torch.dtype) -> None:
    """Copy an unaligned storage, which the legacy format can have. Tied weights stay tied."""
    if _elements(memoryview(storage.data), torch.uint8).data_ptr() % dtype.itemsize:
        storage.data = memoryview(bytearray(storage.data))


def _packed_weights(state: tuple[Any, str]) -> Any:
    """A quantized LSTM or GRU keeps its weights in objects of torch's C++ classes."""
    if not state[1].startswith(_PACKED_WEIGHTS):
        raise _unsupported(state[1])
    packed = torch.ScriptObject.__new__(torch.ScriptObject)
    packed.__setstate__(state)  # type: ignore[attr-defined]
    return packed


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    if layout is not torch.sparse_coo:
        return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)
    is_coalesced = parts[3] if parts[3:] else None
    return torch.sparse_coo_tensor(*parts[:3], is_coalesced=is_coalesced, check_invariants=True)


def _array(data: Any, dtype: Any, shape: Any = (), order: Any = "C") -> Any:
    """Safe for any dtype, as np.frombuffer refuses those that hold Python objects."""
    octets = data.encode() if isinstance(data, str) else data  # from Python 2
    return np.frombuffer(octets, dtype).reshape(shape, order=order).copy()


def _bytearray(data: Any = b"", encoding: str = "latin-1") -> bytearray:
    return bytearray(data.encode(encoding) if isinstance(data, str) else memoryview(data))


_MAKERS: dict[str, Callable[..., Any]] = {
    "constant": lambda name: vars(torch)[name],
    "tensor": lambda octets, dtype, shape: octets.clone().view(dtype).view(shape),
    QUANTIZED: rebuild_quantized,
    "torch.ScriptObject": _packed_weights,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda array, dtype, *_: torch.tensor(
        array, dtype=dtype
    ),
    "torch.serialization._get_layout": lambda name: vars(torch)[name.removeprefix("torch.")],
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "builtins.bytearray": _bytearray,
    "builtins.complex": complex,
    "builtins.dict": dict,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": lambda code, _, __, state: np.dtype(code).newbyteorder(state[1]),
    "numpy._core.multiarray.scalar": lambda dtype, data: _array(data, dtype)[()],
    "numpy._core.multiarray._reconstruct": lambda state: _array(
        state[4], state[2], state[1], "F" if state[3] else "C"
    ),
    "numpy._core.numeric._frombuffer": _array,
}
