"""What we take from TorchServe, without its side effects."""

from __future__ import annotations

import logging
from pathlib import Path

import torch

from tensorferry.files.labels import read_labels

# On Ampere and later the import turns on TF32 matmuls for the whole process, and a served model
# would stop agreeing with itself in process. A handler's `load` can turn them on again.
_precision = torch.get_float32_matmul_precision()
# It also warns of each accelerator library that is not installed.
_log = logging.getLogger("ts.torch_handler.base_handler")
_log.disabled = True

from ts.torch_handler.base_handler import BaseHandler  # noqa: E402

_log.disabled = False
if torch.get_float32_matmul_precision() != _precision:
    torch.set_float32_matmul_precision(_precision)

__all__ = ["BaseHandler", "load_label_mapping"]


def load_label_mapping(path: Path) -> dict[str, str] | None:
    """BaseHandler's `mapping`, without its warning for models that have no labels."""
    found = [path] if path.exists() else sorted(path.parent.glob("*.[jJ][sS][oO][nN]"))
    return next((read_labels(file) for file in found if file.name.lower() == path.name), None)
