"""The setting `dtype`: layers compute in that dtype, and everything else stays in float32.

Casting a whole model would also round what needs its precision, such as a table of frequencies or
an input that is yet to be scaled. So only the layers' weights are cast, and autocast converts what
meets them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorferry.errors import InvalidInput
from tensorferry.runner import outputs
from tensorferry.torch_internals import tree_leaves, tree_map_only
from tensorferry.wire.tensors import map_tensors

_ADVICE = "Scale the input, or serve the model in bfloat16, which has float32's range"
_LAYERS = ("linear", "addmm", "conv1d", "conv2d", "conv3d")
_PRODUCTS = (*_LAYERS, "matmul", "rmatmul", "mm", "bmm", "mv", "baddbmm", "einsum", "tensordot")


def cast_weights(model: torch.nn.Module, dtype: torch.dtype) -> None:
    weights = {id(p) for layer in model.modules() for p in _weights_of(layer, dtype)}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.element_size() > 1:
            tensor.data = tensor.data.to(dtype if id(tensor) in weights else torch.float32)


def _weights_of(layer: torch.nn.Module, dtype: torch.dtype) -> list[torch.Tensor]:
    """The parameters of a linear, convolutional, recurrent, attention or embedding layer."""
    own = dict(layer.named_parameters(recurse=False))
    has_matrix = any("weight" in name and p.ndim > 1 for name, p in own.items())
    is_norm = "Norm" in class_name(layer) or ("bias" in own and own["bias"].ndim > 1)
    if not has_matrix or is_norm or any(_overflows(p, dtype) for p in own.values()):
        return []
    return list(own.values())


class Cast:
    """What a `dtype` changes in a request's way through the model."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self.is_warming_up = True
        self._answers_are_finite = True
        self._overflows: list[torch.Tensor] = []  # a flag for each layer, left on the device

    @contextlib.contextmanager
    def mode(self, *, is_forward: bool = False) -> Iterator[None]:
        if self._dtype is torch.float32:
            yield
            return
        if is_forward:
            self._overflows = []
        watched = self._overflows if is_forward and self._dtype is torch.float16 else None
        with torch.autocast(self._device.type, self._dtype), _Mixed(self._device.type, watched):
            yield

    def has_overflowed(self) -> bool:
        """Whether a layer has given an infinity in the latest pass, which a later step may hide."""
        return bool(self._overflows) and bool(torch.stack(self._overflows).any())

    def inputs(self, value: Any) -> Any:
        return map_tensors(value, lambda t: t.float() if t.is_floating_point() else t)

    def check_input(self, value: Any) -> None:
        if any(_overflows(tensor, self._dtype) for tensor in _floats(value)):
            raise InvalidInput(
                f"the model runs in {self._name}, which holds values up to "
                f"{torch.finfo(self._dtype).max:g}, and the request has a larger one. {_ADVICE}"
            )

    def check_output(self, output: Any, value: Any) -> None:
        """Refuse an overflow, unless the examples show that the model means to give infinities."""
        if self._dtype is not torch.float16:
            return
        is_odd = self._answers_are_finite and not _is_finite(outputs.plain(output))
        if self.is_warming_up:
            self._answers_are_finite &= not is_odd
        elif (is_odd or self.has_overflowed()) and _is_finite(value):
            raise InvalidInput(f"a value overflows {self._name} on this request. {_ADVICE}")

    @property
    def _name(self) -> str:
        return str(self._dtype).removeprefix("torch.")


class _Mixed(TorchFunctionMode):
    """Corrects autocast, which knows nothing of which weights have been cast."""

    def __init__(self, device: str, overflows: list[torch.Tensor] | None) -> None:
        super().__init__()
        self._device = device
        self._overflows = overflows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if name in _PRODUCTS and all(t.dtype is torch.float32 for t in _floats((args, kwargs))):
            with torch.autocast(self._device, enabled=False):  # no layer has a part in it
                return func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            floats = _floats((args, kwargs))
            if len({tensor.dtype for tensor in floats}) < 2:
                raise
            # Autocast leaves some operators, such as `x[mask] = y`, with dtypes that differ.
            dtype = floats[0].dtype
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
            with torch.autocast(self._device, enabled=False):
                return func(*args, **kwargs)
        if self._overflows is not None and name in _LAYERS:
            self._overflows.append(result.isinf().any())
        return result


def _name_of(function: Any) -> str:
    """The same for `torch.matmul`, `Tensor.__matmul__` and an exported `aten.matmul.default`."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


def _floats(value: Any) -> list[torch.Tensor]:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [t for t in tensors if t.is_floating_point() and t.element_size() > 1]


def _is_finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in _floats(value))


def _overflows(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    if not tensor.is_floating_point() or torch.finfo(tensor.dtype).max < 2 * torch.finfo(dtype).max:
        return False
    return bool((tensor.to(dtype).isinf() & tensor.isfinite()).any())


def class_name(layer: torch.nn.Module) -> str:
    """The name of a layer's class. For a scripted layer, the class that it was made from."""
    return getattr(layer, "original_name", type(layer).__name__)
