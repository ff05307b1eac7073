"""Which GPU a worker takes. A GPU has a number, and a name such as GPU-8932f937-... or MIG-..."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Sequence

import torch

from tensorferry.errors import Error, quoted

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_GPU = re.compile(r"[0-9]+|(GPU|MIG)-[^,\s]+")


def gpu_for(turn: int, most: int | None, chosen: Sequence[str]) -> int | None:
    """The native server's workers take the GPUs in turn. `chosen` are the archive's `deviceIds`.

    Call it before CUDA starts. CUDA may show a process just one of several MIG instances, so a
    worker that takes one is shown only that, as its GPU 0.
    """
    if most == 0:
        return None
    if wrong := [gpu for gpu in chosen if not _GPU.fullmatch(gpu)]:
        raise Error(
            "expected its deviceIds to be numbers, or names that start with GPU- or MIG-, "
            f"got {quoted(wrong[0])}"
        )
    visible = _visible()
    if instances := _instances(visible, most, chosen):
        os.environ[_VISIBLE] = instances[turn % len(instances)]
        return 0
    if not torch.cuda.is_available():
        # As on TorchServe, the worker still gets a GPU that is there, and warns that it is unused.
        is_there = shutil.which("nvidia-smi") if visible is None else visible
        return 0 if is_there else None
    existing = range(torch.cuda.device_count())[:most]
    numbers = []
    for gpu in chosen:
        number = number_of(gpu)
        if number is None or number not in existing:
            raise _missing(gpu, len(existing))
        numbers.append(number)
    ids = numbers or existing
    return ids[turn % len(ids)]


def number_of(gpu: str) -> int | None:
    """This process's number for a GPU, if it has that GPU."""
    numbers = range(torch.cuda.device_count())
    if not _GPU.fullmatch(gpu):
        return None
    if gpu.isdecimal():
        return int(gpu) if int(gpu) in numbers else None
    uuids = [getattr(torch.cuda.get_device_properties(n), "uuid", None) for n in numbers]
    if None in uuids:
        raise Error(f"torch {torch.__version__} does not know GPUs' names; give {gpu} by number")
    return _position(gpu, [f"{gpu[:4]}{uuid}" for uuid in uuids])


def has_failed(gpu_id: int | None) -> bool:
    """Whether a fault, such as a bad index, has left this process unable to use its GPU."""
    if gpu_id is None or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return False
    try:
        torch.cuda.synchronize(gpu_id)
    except RuntimeError:
        return True
    return False


def _visible() -> list[str] | None:
    """CUDA's list ends at the first entry that is no GPU. None if there is no list."""
    if _VISIBLE not in os.environ:
        return None
    entries = map(str.strip, os.environ[_VISIBLE].split(","))
    return list(itertools.takewhile(_GPU.fullmatch, entries))


def _instances(visible: list[str] | None, most: int | None, chosen: Sequence[str]) -> list[str]:
    """The GPUs that the model may use, if MIG instances are among them."""
    listed = list(chosen) if visible is None else visible
    if not any(gpu.startswith("MIG-") for gpu in listed):
        return []
    allowed = listed[:most]
    if visible is None or not chosen:
        return allowed
    instances = []
    for gpu in chosen:
        position = int(gpu) if gpu.isdecimal() else _position(gpu, allowed)
        if position is None or position >= len(allowed):
            raise _missing(gpu, len(allowed))
        instances.append(allowed[position])
    return instances


def _position(name: str, names: list[str]) -> int | None:
    """As in CUDA, the start of a name is enough if only one GPU has it."""
    found = [number for number, whole in enumerate(names) if whole.startswith(name)]
    return found[0] if len(found) == 1 else None


def _missing(gpu: str, count: int) -> Error:
    if gpu.isdecimal():
        return Error(f"its deviceIds name GPU {gpu}, but there are only {count}")
    return Error(f"its deviceIds name {gpu}, which is not one of the server's {count} GPUs")
