"""Answers in a way that only its own request explains."""

import itertools
import time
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
        if action == "abandon":
            return self._without_end(x)
        if action == "cancel":
            time.sleep(0.003)  # longer than its caller waits
        return self._steps(x, times) if action == "stream" else (x + 1).repeat(times)

    def _steps(self, x: torch.Tensor, times: int) -> Iterator[torch.Tensor]:
        for step in range(times):
            yield x + step

    def _without_end(self, x: torch.Tensor) -> Iterator[torch.Tensor]:
        """If the server does not close it, its worker is lost, and calls soon hang."""
        for step in itertools.count():
            yield x + step
            time.sleep(0.001)
