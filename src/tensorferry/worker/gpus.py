"""Which GPU a worker of the native server takes."""

from __future__ import annotations

import os
import shutil

import torch

from tensorferry.errors import Error


def gpu_for(turn: int, most: int | None, chosen: list[int]) -> int | None:
    """Workers take the GPUs in turn. `chosen` are the archive's `deviceIds`."""
    if most == 0:
        return None
    if not torch.cuda.is_available():
        # As on TorchServe, the worker still gets a GPU that is there, and warns that it is unused.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        is_there = shutil.which("nvidia-smi") if visible is None else visible not in ("", "-1")
        return 0 if is_there else None
    existing = range(torch.cuda.device_count())[:most]
    if missing := [number for number in chosen if number not in existing]:
        raise Error(f"its deviceIds name GPU {missing[0]}, but there are only {len(existing)}")
    ids = chosen or existing
    return ids[turn % len(ids)]
