"""Answers with a fixed tensor, so that only the transport is timed."""

import torch

import tensorferry


class FixedReply(tensorferry.TensorHandler):
    inputs = {"request": tensorferry.Spec(torch.float32, ("batch",))}

    def load(self, model_dir: str) -> torch.Tensor:
        return torch.rand(1, 17, 80, 64, generator=torch.Generator().manual_seed(0))

    def forward(self, request: torch.Tensor) -> torch.Tensor:
        heatmaps: torch.Tensor = self.model
        return heatmaps
