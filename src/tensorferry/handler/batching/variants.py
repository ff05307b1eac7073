"""Made-up inputs that are like an example, and unlike each other.

The example may be all zeros, on which any model looks safe. Each variant draws from its own part
of the example's range, so that a mean or a maximum taken across rows changes with the company.
"""

from typing import Any, NamedTuple

import torch

from tensorferry.handler import trees


class Window(NamedTuple):
    """A part of the example's range of values, from 0 to 1. Only floats go outside it."""

    low: float
    high: float


def variant(value: Any, window: Window, seed: int, *, bold: bool) -> Any:
    """The same shapes with other contents.

    Integers with one or two values, such as masks, change only if `bold`: the model may take
    no others.
    """
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for path, tensor in trees.shaped_tensors(value).items():
        chance = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        tensors[path] = _redrawn(tensor.cpu(), chance, window, bold).to(tensor.device, tensor.dtype)
    return trees.replaced(value, tensors)


def _redrawn(
    tensor: torch.Tensor, chance: torch.Tensor, window: Window, bold: bool
) -> torch.Tensor:
    position = window.low + (window.high - window.low) * chance
    if tensor.is_floating_point() or tensor.is_complex():
        finite = (tensor.real if tensor.is_complex() else tensor).double().nan_to_num(0, 0, 0)
        low, high = finite.min().item(), finite.max().item()
        return low + (high - low or 1) * position

    choices: torch.Tensor = torch.unique(tensor.long())
    if len(choices) <= 2 and not bold:
        return tensor
    if len(choices) == 1 and tensor.dtype is torch.uint8:
        choices = torch.arange(256)
    elif len(choices) == 1:
        only = int(choices)
        choices = torch.tensor([only - 1, only] if only > 0 else [only, only + 1])
    if len(choices) == 2:
        position = chance
    return choices[(position * len(choices)).long().clamp(0, len(choices) - 1)]
