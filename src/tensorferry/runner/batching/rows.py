"""Builds trial requests from the examples' own rows, for when random values are unsafe."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorferry.runner.axes import shaped_tensors
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.plan import Plan
from tensorferry.wire import trees
from tensorferry.wire.tensors import is_array

_MAX_ROWS_READ, _MAX_ROWS = 256, 16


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
