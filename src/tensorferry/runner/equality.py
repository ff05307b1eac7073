"""Whether two values are the same, bit for bit."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorferry.wire.memory import as_octets
from tensorferry.wire.trees import leaves


def same_values(one: Any, other: Any) -> bool:
    """Compare two nested values bit for bit, so that NaN equals itself."""
    ones = leaves(one)
    others = leaves(other)
    return ones.keys() == others.keys() and all(_same(ones[key], others[key]) for key in ones)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return bool(one.dtype.hasobject or one.tobytes() == other.tobytes())
    return same_bits(one, other) if torch.is_tensor(one) else repr(one) == repr(other)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare two tensors bit for bit, so that NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(_as_bytes(first), _as_bytes(second))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return as_octets(tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense())
