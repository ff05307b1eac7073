"""Turns off TF32, in which recent GPUs multiply float32 with 10 bits of precision, not 23."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32's rounding errors are about as large as the differences that batching trials look for.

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
