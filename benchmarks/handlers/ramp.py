"""One int32 asks for that many floats; anything else is echoed."""

import functools

import numpy as np
import torch

import tensorferry


@functools.cache
def ramp(count: int) -> torch.Tensor:
    return torch.from_numpy(np.arange(count, dtype=np.float32))


class Ramp(tensorferry.TensorHandler):
    inputs = {"x": tensorferry.Spec(shape=("length",))}

    def load(self, model_dir: str) -> None:
        return None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ramp(int(x)) if x.dtype is torch.int32 else x
