"""Compares two outputs of a model, and keeps the rounding in them small enough for that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tensorferry.wire import trees
from tensorferry.wire.tensors import is_array

_SAMPLE = 2**16
_GAP = 100  # values beyond a jump by this factor are outliers, such as a mask's -1e9
_SPREAD = 16  # an ordinary value is at most this many times the median


def agree(first: Any, second: Any, *, exact: bool = False) -> bool:
    """Whether the outputs are equal: exactly, or to within the rounding of different kernels."""
    ours = comparable(first)
    theirs = comparable(second)
    return ours.keys() == theirs.keys() and all(_close(ours[p], theirs[p], exact) for p in ours)


def comparable(output: Any) -> dict[trees.Path, Any]:
    return {
        path: leaf
        for path, leaf in trees.leaves(output).items()
        if is_array(leaf) or isinstance(leaf, (np.generic, int, float, str, bytes))
    }


def _close(first: Any, second: Any, exact: bool) -> bool:
    if isinstance(first, (str, bytes)) or isinstance(second, (str, bytes)):
        return type(first) is type(second) and bool(first == second)
    if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
        return np.array_equal(first, second)
    a = torch.as_tensor(first)
    b = torch.as_tensor(second)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not (a.is_floating_point() or a.is_complex()) or not a.numel():
        return torch.equal(a, b)
    tolerance = 0 if exact else max(1e-3, 8 * torch.finfo(a.dtype).eps)
    wide = torch.complex128 if a.is_complex() else torch.float64
    a = a.to(wide)
    b = b.to(wide)
    scale = 0 if exact else typical_magnitude(b)
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def typical_magnitude(tensor: torch.Tensor) -> float:
    """The largest magnitude that is not an outlier, which scales the absolute tolerance.

    Otherwise one logit of -1e9 would hide any error. Values up to 1 are never outliers, because
    most of a softmax lies far below its peak.
    """
    sizes = tensor.flatten()[:: tensor.numel() // _SAMPLE | 1].abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)].sort().values
    if not len(sizes):
        return 0
    gaps = (sizes[1:] > _GAP * sizes[:-1].clamp(min=1)).nonzero()
    ordinary = sizes[: int(gaps[0]) + 1] if len(gaps) else sizes
    return min(ordinary[-1].item(), max(1, _SPREAD * ordinary.median().item()))


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off TF32, in which recent GPUs multiply float32 with 10 bits of precision, not 23.

    Its rounding errors are about as large as the differences that `agree` looks for.

    Since 2.9, torch has two sets of switches, and raises on reading the older set if they disagree.
    The older set is used when it can be read, because setting it also sets the newer one.
    """
    backends: Any = torch.backends
    newer = []
    if hasattr(backends, "fp32_precision"):
        cudnn = backends.cudnn
        newer = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    with contextlib.ExitStack() as undo:
        for switch in newer:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in newer:
            if switch.fp32_precision == "tf32":
                switch.fp32_precision = "ieee"
        yield
