"""What we take from TorchServe, without its side effects."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tensorferry.files.labels import read_labels
from tensorferry.worker import gpus

_BASE_HANDLER = "ts.torch_handler.base_handler"


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Importing BaseHandler warns of each accelerator library that is not installed.

    It also asks whether there is a GPU, which starts CUDA, so that no process forked later can use
    it. On Ampere and later it then turns on TF32 matmuls, which would change a model's results.
    And it imports ONNX Runtime, which would send reports to its makers.
    """
    is_available = torch.cuda.is_available

    def hides_gpus() -> bool:
        if sys._getframe(1).f_globals.get("__name__") != _BASE_HANDLER:
            return is_available()
        torch.cuda.is_available = is_available  # for the libraries that it imports next
        return False

    log = logging.getLogger(_BASE_HANDLER)
    hiding = mock.patch.object(torch.cuda, "is_available", hides_gpus)
    quiet = mock.patch.dict(os.environ, {"ORT_DISABLE_TELEMETRY": "1", **os.environ})
    with hiding, quiet, mock.patch.object(log, "disabled", True):
        yield


with _without_side_effects():
    from ts.torch_handler.base_handler import BaseHandler

__all__ = ["BaseHandler", "configured_gpu", "first_gpu", "load_label_mapping"]


def configured_gpu(config: Mapping[str, Any], default: Callable[[], int]) -> int | None:
    """The first of a model's `deviceIds`, which TorchServe ignores unless all of them exist."""
    if str(config.get("deviceType")).lower() == "cpu" or not torch.cuda.is_available():
        return None
    ids = config.get("deviceIds")
    numbers = [gpus.number_of(str(each)) for each in ids] if isinstance(ids, list) else []
    return numbers[0] if numbers and None not in numbers else default()


def first_gpu(config: Mapping[str, Any]) -> int | None:
    """The GPU that TorchServe gives a model's first worker. Its round robin starts at 1, not 0."""
    return configured_gpu(config, default=lambda: int(torch.cuda.device_count() > 1))


def load_label_mapping(path: Path) -> dict[str, str] | None:
    """BaseHandler's `mapping`, without its warning for models that have no labels."""
    found = [path] if path.exists() else sorted(path.parent.glob("*.[jJ][sS][oO][nN]"))
    return next((read_labels(file) for file in found if file.name.lower() == path.name), None)
