"""Untrained networks for the benchmarks."""

import torch
from torch import nn


class Convolutions(nn.Sequential):
    """Eight convolutions on a [N, 3, 224, 224] image."""

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for before, after in [(3, 32), (32, 64), (64, 128), (128, 256)]:
            layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
            layers += [nn.Conv2d(after, after, 3, 1, 1), nn.BatchNorm2d(after), nn.ReLU()]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 1000))


def perceptron() -> nn.Module:
    """Gains from batching: for one row, the time goes into reading 134 MB of weights."""
    layers = [layer for _ in range(8) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*layers).eval()


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(_normed(before, width, 1), nn.ReLU(), _normed(width, width, 3, stride), nn.ReLU()),
            _normed(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if before == 4 * width else _normed(before, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(x) + self.skip(x))


def _normed(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


def resnet50() -> nn.Module:
    """Untrained, so that it needs no download. Its weights are the same each time."""
    torch.manual_seed(0)
    layers = [_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    before = 64
    for width, count in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for index in range(count):
            layers.append(_Bottleneck(before, width, 2 if index == 0 and width > 64 else 1))
            before = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000)
    return nn.Sequential(*layers, *head).eval()
