"""TorchServe's BaseHandler, without its effect on arithmetic."""

import torch

# On Ampere and later the import turns on TF32 matmuls for the whole process, and a served model
# would stop agreeing with itself in process. A handler's `load` can turn them on again.
_precision = torch.get_float32_matmul_precision()

from ts.torch_handler.base_handler import BaseHandler  # noqa: E402

if torch.get_float32_matmul_precision() != _precision:
    torch.set_float32_matmul_precision(_precision)

__all__ = ["BaseHandler"]
