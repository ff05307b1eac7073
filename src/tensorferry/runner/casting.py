"""The setting `dtype`: layers compute in that dtype, and everything else stays in float32.

Casting a whole model would also round what needs its precision, such as a table of frequencies or
an input that is yet to be scaled. So only the layers' weights are cast, and autocast does the rest.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from tensorferry.errors import InvalidInput
from tensorferry.runner import outputs
from tensorferry.runner.loading.scripted import class_name
from tensorferry.wire.tensors import is_tensor, map_tensors
from tensorferry.wire.trees import leaves

_ADVICE = "Scale the input, or serve the model in bfloat16, which has float32's range"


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

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        if self._dtype is torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._dtype)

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
        if self._dtype is not torch.float16 or not self._answers_are_finite:
            return
        if _is_finite(outputs.plain(output)) or not _is_finite(value):
            return
        if not self.is_warming_up:
            raise InvalidInput(
                f"the model's answer to this request is not finite, as happens when a value "
                f"overflows {self._name}. {_ADVICE}"
            )
        self._answers_are_finite = False

    @property
    def _name(self) -> str:
        return str(self._dtype).removeprefix("torch.")


def _floats(value: Any) -> list[torch.Tensor]:
    tensors = filter(is_tensor, leaves(value).values())
    return [t for t in tensors if t.is_floating_point() and t.element_size() > 1]


def _is_finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in _floats(value))


def _overflows(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    if not tensor.is_floating_point() or torch.finfo(tensor.dtype).max < 2 * torch.finfo(dtype).max:
        return False
    return bool((tensor.to(dtype).isinf() & tensor.isfinite()).any())
