"""An untrained ResNet-50, with the same weights in every process."""

import torch

import tensorferry
from benchmarks.networks import resnet50


class ResNet(tensorferry.TensorHandler):
    def load(self, model_dir: str) -> torch.nn.Module:
        return resnet50().to(self.device)
