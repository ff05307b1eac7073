"""What we take from TorchServe, without its side effects."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tensorferry.files.labels import read_labels

# Importing BaseHandler warns of each accelerator library that is not installed. It also asks for
# the GPU's generation, which starts CUDA even for a model on the CPU. On Ampere and later it then
# turns on TF32 matmuls for the whole process, which would change a model's results.
_log = logging.getLogger("ts.torch_handler.base_handler")
_log.disabled = True
with mock.patch.object(torch.cuda, "get_device_capability", return_value=(0, 0)):
    from ts.torch_handler.base_handler import BaseHandler
_log.disabled = False

__all__ = ["BaseHandler", "configured_gpu", "first_gpu", "load_label_mapping"]


def configured_gpu(config: Mapping[str, Any], default: Callable[[], int]) -> int | None:
    """The first of a model's `deviceIds`, which TorchServe ignores unless all of them exist."""
    if not torch.cuda.is_available() or str(config.get("deviceType")).lower() == "cpu":
        return None
    ids = config.get("deviceIds")
    existing = range(torch.cuda.device_count())
    are_valid = isinstance(ids, list) and all(type(n) is int and n in existing for n in ids)
    return int(ids[0]) if ids and are_valid else default()


def first_gpu(config: Mapping[str, Any]) -> int | None:
    """The GPU that TorchServe gives a model's first worker. Its round robin starts at 1, not 0."""
    return configured_gpu(config, default=lambda: int(torch.cuda.device_count() > 1))


def load_label_mapping(path: Path) -> dict[str, str] | None:
    """BaseHandler's `mapping`, without its warning for models that have no labels."""
    found = [path] if path.exists() else sorted(path.parent.glob("*.[jJ][sS][oO][nN]"))
    return next((read_labels(file) for file in found if file.name.lower() == path.name), None)
