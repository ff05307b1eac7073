"""Requests for trials that hold nothing but the examples' own rows."""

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
    """Deals the different rows in turn, so that neighbours in a batch differ if they can."""

    def __init__(self, examples: Sequence[Any], plan: Plan) -> None:
        self._plan = plan
        different: list[Any] = []
        for row in itertools.islice(_rows_of(examples, plan), _MAX_ROWS_READ):
            if len(different) < _MAX_ROWS and not any(agree(row, r, exact=True) for r in different):
                different.append(row)
        self._turns = itertools.cycle(different)
        self.count = len(different)
        # Such as one row of zeros, which hides dropout and any factor that depends on the batch.
        self.are_blank = len(different) == 1 and all(
            map(_is_flat, shaped_tensors(different[0]).values())
        )

    def like(self, request: Any) -> Any:
        """A request of the same sizes."""
        count, length = self._plan.extent(request)
        rows = list(itertools.islice(self._turns, count))
        if (padding := self._plan.padding) and length:
            rows = [padding.with_length(row, length) for row in rows]
        return self._plan.join(rows)


def show_something(answers: Iterable[Any]) -> bool:
    """Whether each output varies: among the rows' answers, or within the only one.

    One that does not, such as a ReLU's zeros, may hide a factor that depends on the batch.
    """
    first, *others = map(trees.leaves, answers)
    given = {path: leaf for path, leaf in first.items() if leaf is not None}
    if not others:
        return bool(given) and not any(map(_is_flat, given.values()))
    return bool(given) and not any(
        all(agree(leaf, other.get(path)) for other in others) for path, leaf in given.items()
    )


def _is_flat(leaf: Any) -> bool:
    """Whether it holds no two different values."""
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
