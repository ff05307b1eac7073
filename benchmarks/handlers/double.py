"""Doubles its input: the least work that still needs the device."""

import torch

import tensorferry


class Double(tensorferry.TensorHandler):
    def load(self, model_dir: str) -> None:
        return None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * 2
