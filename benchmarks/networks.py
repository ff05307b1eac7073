"""Untrained networks for the benchmarks."""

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
