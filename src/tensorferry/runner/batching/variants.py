"""The requests for trials, which resemble an example and differ from each other.

The example may be all zeros, on which any model looks safe to batch. So each variant draws random
values from its own part of the example's range, and a mean or a maximum across rows changes when
the other requests in the batch do. Where random values are unsafe, `Rows` takes the examples' own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tensorferry.runner.axes import shaped_tensors
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.plan import Plan
from tensorferry.wire import trees
from tensorferry.wire.tensors import is_array

_MAX_ROWS_READ = 256
_MAX_ROWS = 16


class Window(NamedTuple):
    """A part of the example's range of values, from 0 to 1. Only floats go outside it."""

    low: float
    high: float


def variant(value: Any, window: Window, seed: int, *, all_integers: bool) -> Any:
    """A value with the same shapes and random contents.

    Integer tensors with only one or two distinct values, such as masks, change only with
    `all_integers`, because the model may accept no other values.
    """
    return _drawn(value, seed, lambda tensor, noise: _redrawn(tensor, noise, window, all_integers))


def from_zero_to(value: Any, size: float, seed: int, *, all_integers: bool) -> Any:
    """Random floats from 0 to `size`, whatever the example's scale. Integers get low values."""

    def draw(tensor: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        if not _is_integer(tensor):
            return noise * size
        if tensor.dtype is torch.uint8 and (all_integers or tensor.max() > 1):
            return (noise * size > size / 2).long()
        return _redrawn(tensor, noise, Window(0, size), all_integers)  # zero may be no valid index

    return _drawn(value, seed, draw)


def with_other_counts(
    requests: Sequence[Any], sources: Sequence[Any], *, upward: bool
) -> list[Any] | None:
    """Give three requests very different values in their length-like integer tensors.

    Those are the tensors with at most two distinct values in `sources`, the requests' originals.
    The new values descend, as packed sequences may require. Returns None if there is none to
    change.
    """
    tops = {
        path: int(tensor.long().max())
        for path, tensor in shaped_tensors(sources[-1]).items()
        if _is_integer(tensor) and tensor.dtype is not torch.bool and _has_few_values(tensor)
    }
    steps = {
        path: (top + 3, top + 1, top) if upward else (top, top // 2, 1)
        for path, top in tops.items()
        if upward or top > 1
    }
    counted = []
    for index, (request, source) in enumerate(zip(requests, sources)):
        tensors = {p: t for p, t in shaped_tensors(source).items() if p in tops}
        for path, values in steps.items():
            value = min(values[index], torch.iinfo(tensors[path].dtype).max)
            tensors[path] = torch.full_like(tensors[path], value)
        counted.append(trees.replaced(request, tensors))
    return counted if steps else None


def _drawn(
    value: Any, seed: int, draw: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> Any:
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for path, tensor in shaped_tensors(value).items():
        if tensor.numel():
            noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
            tensors[path] = draw(tensor.cpu(), noise).to(tensor.device, tensor.dtype)
    return trees.replaced(value, tensors)


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _has_few_values(tensor: torch.Tensor) -> bool:
    return len(torch.unique(tensor.long())) <= 2


def _redrawn(
    tensor: torch.Tensor, noise: torch.Tensor, window: Window, all_integers: bool
) -> torch.Tensor:
    position = window.low + (window.high - window.low) * noise
    if not _is_integer(tensor):
        finite = (tensor.real if tensor.is_complex() else tensor).double().nan_to_num(0, 0, 0)
        low = finite.min().item()
        high = finite.max().item()
        return low + (high - low or 1) * position

    choices: torch.Tensor = torch.unique(tensor.long())
    if len(choices) <= 2 and not all_integers:
        return tensor
    if len(choices) == 1 and tensor.dtype is torch.uint8:
        choices = torch.arange(256)
    elif len(choices) == 1:
        only = int(choices)
        choices = torch.tensor([only - 1, only] if only > 0 else [only, only + 1])
    if len(choices) == 2:
        position = noise
    return choices[(position.nan_to_num() * len(choices)).long().clamp(0, len(choices) - 1)]


class Rows:
    """Cycles through the examples' distinct rows, so that neighbours in a batch differ."""

    def __init__(self, examples: Sequence[Any], plan: Plan) -> None:
        self._plan = plan
        different: list[Any] = []
        for row in itertools.islice(_rows_of(examples, plan), _MAX_ROWS_READ):
            if len(different) < _MAX_ROWS and not any(agree(row, r, exact=True) for r in different):
                different.append(row)
        self._cycle = itertools.cycle(different)
        self.count = len(different)
        # A single constant row, such as zeros, hides dropout and any factor that depends on the
        # batch.
        self.are_blank = len(different) == 1 and all(
            map(_is_constant, shaped_tensors(different[0]).values())
        )

    def like(self, request: Any) -> Any:
        """A request of the same sizes."""
        count, length = self._plan.extent(request)
        rows = list(itertools.islice(self._cycle, count))
        if (padding := self._plan.padding) and length:
            rows = [padding.with_length(row, length) for row in rows]
        return self._plan.join(rows)


def outputs_vary(answers: Iterable[Any]) -> bool:
    """Whether every output varies between the rows' answers, or within the answer if only one.

    A constant output, such as a ReLU's zeros, may hide a factor that depends on the batch.
    """
    first, *others = map(trees.leaves, answers)
    given = {path: leaf for path, leaf in first.items() if leaf is not None}
    if not others:
        return bool(given) and not any(map(_is_constant, given.values()))
    return bool(given) and not any(
        all(agree(leaf, other.get(path)) for other in others) for path, leaf in given.items()
    )


def _is_constant(leaf: Any) -> bool:
    if not is_array(leaf):
        return True
    values = leaf.reshape(-1)
    return agree(values[1:], values[:-1], exact=True)


def _rows_of(examples: Sequence[Any], plan: Plan) -> Iterator[Any]:
    for example in examples:
        tensors = shaped_tensors(example)
        for index in range(plan.extent(example).rows):
            row = {path: tensors[path].narrow(axis, index, 1) for path, axis in plan.axes.items()}
            yield trees.replaced(example, row)
