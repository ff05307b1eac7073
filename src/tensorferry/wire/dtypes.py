"""The one table of dtypes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorferry.errors import DecodeError
from tensorferry.packages import missing

if TYPE_CHECKING:
    import numpy as np
    import torch


class DType(NamedTuple):
    code: str  # as safetensors spells it
    name: str  # as torch and NumPy spell it
    width: int


DTYPES = (
    DType("BOOL", "bool", 1),
    DType("U8", "uint8", 1),
    DType("I8", "int8", 1),
    DType("U16", "uint16", 2),
    DType("I16", "int16", 2),
    DType("U32", "uint32", 4),
    DType("I32", "int32", 4),
    DType("U64", "uint64", 8),
    DType("I64", "int64", 8),
    DType("F16", "float16", 2),
    DType("BF16", "bfloat16", 2),
    DType("F32", "float32", 4),
    DType("F64", "float64", 8),
    DType("C64", "complex64", 8),
    DType("F8_E4M3", "float8_e4m3fn", 1),
    DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 1),
    DType("F8_E5M2", "float8_e5m2", 1),
    DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 1),
    DType("F8_E8M0", "float8_e8m0fnu", 1),
)
BY_CODE = {dtype.code: dtype for dtype in DTYPES}
BY_NAME = {dtype.name: dtype for dtype in DTYPES}


@functools.cache
def to_torch(dtype: DType) -> torch.dtype:
    import torch

    if not hasattr(torch, dtype.name):
        raise DecodeError(f"torch {torch.__version__} has no {dtype.name}; upgrade it")
    found: torch.dtype = getattr(torch, dtype.name)
    return found


@functools.cache
def to_numpy(name: str) -> np.dtype[Any]:
    import numpy as np  # late, as `tensorferry health` has to start fast

    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ModuleNotFoundError:
        advice = "pip install ml_dtypes, or have the model use float32 instead"
        raise missing("ml_dtypes", f"a NumPy array of {name}", advice) from None
    if not hasattr(ml_dtypes, name):
        raise DecodeError(f"ml_dtypes {ml_dtypes.__version__} has no {name}; upgrade it")
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return found


@functools.cache
def from_torch(dtype: torch.dtype) -> DType | None:
    """None for a dtype that cannot be sent."""
    return BY_NAME.get(dtype_name(dtype))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
