"""Answers with a tensor of the size that was asked for, which is on the device already."""

import torch

import tensorferry


class Resident(tensorferry.TensorHandler):
    def load(self, model_dir: str) -> torch.Tensor:
        return torch.arange(2**24, dtype=torch.float32, device=self.device)

    def forward(self, size: int) -> torch.Tensor:
        values: torch.Tensor = self.model[: size // 4]
        return values
