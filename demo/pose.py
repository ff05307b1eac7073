"""A small pose network: float32 [N, 3, 320, 256] in, 17 heatmaps [N, 17, 80, 64] out.

It is untrained. Its heatmaps have the real size and mean nothing. Run this to save it.
"""

import sys
import warnings

import torch
from torch import nn


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=4, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 16, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 17, kernel_size=1),
    ).eval()


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # deprecated, but what stock TorchServe loads
    torch.jit.save(torch.jit.script(network()), sys.argv[1])
