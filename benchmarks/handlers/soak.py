"""Answers in a way that only its own request explains."""

from collections.abc import Iterator
from typing import Any

import torch

import tensorferry


class Soak(tensorferry.TensorHandler):
    inputs = {
        "x": tensorferry.Spec(torch.int32, ("length",)),
        "times": tensorferry.Spec(int),
        "action": tensorferry.Spec(str),
    }

    def load(self, model_dir: str) -> None:
        return None

    def forward(self, x: torch.Tensor, times: int, action: str) -> Any:
        if action == "raise":
            raise ValueError(f"request {int(x[0])} asked for this")
        return self._steps(x, times) if action == "stream" else (x + 1).repeat(times)

    def _steps(self, x: torch.Tensor, times: int) -> Iterator[torch.Tensor]:
        for step in range(times):
            yield x + step
