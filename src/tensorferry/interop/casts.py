"""The cast that `--dtype` asks for. A float may be rounded, and nothing else may change."""

from typing import Any

import torch

from tensorferry.errors import EncodeError
from tensorferry.interop.leaves import difference, named_leaves
from tensorferry.wire.dtypes import dtype_name
from tensorferry.wire.tensors import map_tensors


def cast_tensors(value: Any, dtype: torch.dtype) -> Any:
    """Cast the tensors of the dtype's own kind, such as floats. A lone tensor is always cast."""
    is_lone = sum(isinstance(leaf, torch.Tensor) for _, leaf in named_leaves(value)) == 1

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is dtype or not (is_lone or _family(tensor.dtype) == _family(dtype)):
            return tensor
        may_round = _has_fractions(tensor.dtype) and _has_fractions(dtype)
        if not tensor.is_complex() or dtype.is_complex:
            result = tensor.to(dtype)
            if (_is_rounded if may_round else _is_exact)(tensor, result):
                return result
        raise EncodeError(
            f"some values of {dtype_name(tensor.dtype)} {list(tensor.shape)} would change as "
            f"{dtype_name(dtype)} by more than a float's rounding; choose a dtype that holds them"
        )

    return map_tensors(value, cast)


def _is_rounded(tensor: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether the cast only rounded. Overflow gives infinity, NaN or the dtype's largest value."""
    limits = torch.finfo(result.dtype)
    wide = torch.complex128 if result.is_complex() else torch.float64
    before, after = tensor.to(wide), result.to(wide)
    beyond = before.abs() > limits.max
    return torch.allclose(after[beyond], before[beyond], limits.eps / 2, equal_nan=True)


def _is_exact(tensor: torch.Tensor, result: torch.Tensor) -> bool:
    if difference(tensor, _real(result).to(tensor.dtype)):
        return False
    # An integer that wraps around survives the cast back, but its sign has changed.
    return torch.equal(tensor.double() < 0, _real(result).double() < 0)


def _family(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype.is_floating_point, dtype.is_complex, dtype is torch.bool


def _has_fractions(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.real if tensor.is_complex() else tensor
