"""An untrained ResNet-50, with the same weights in every process."""

import networks  # type: ignore[import-not-found]
import torch

import tensorferry


class ResNet(tensorferry.TensorHandler):
    def load(self, model_dir: str) -> torch.nn.Module:
        model: torch.nn.Module = networks.resnet50()  # from the archive
        return model.to(self.device)
