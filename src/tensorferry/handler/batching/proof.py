"""Shows, at load time, that a model answers the same in a batch as alone.

Three made-up requests of 1, 2 and 3 rows run alone and joined. Two things must hold:

- Each gets what it got alone, to within rounding: kernels differ with the batch's size.
- When its batch mates change, not one bit of its answer does. That finds leaks of any size.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorferry.handler import log, trees
from tensorferry.handler.batching.layout import Unbatchable, find_layout
from tensorferry.handler.batching.plan import Padding, Plan
from tensorferry.handler.batching.variants import Window, variant
from tensorferry.wire.structure import Array, own_copy

Run = Callable[[Any], Any]

_OWN = (Window(0.3, 0.6), Window(0.0, 0.5), Window(0.4, 1.0))
_QUIET, _LOUD = Window(0.0, 1.0), Window(-300.0, 1000.0)


class _NoEvidence(Unbatchable):
    """These made-up inputs show nothing, but others might."""


def prove(
    example: Any, plan: Plan, run: Run, *, compare: bool = True, cautious: bool = False
) -> Plan:
    """The plan with its layout, or `Unbatchable`. Without `compare`, only shapes are studied.

    If `cautious`, integers outside the example's are a last resort: on a GPU, a bad index is
    fatal. Padding is always cautious, as it relies on its masks.
    """
    sized = _sized_requests(example, plan)
    if not compare:
        return _with_layout(plan, sized, _alone(run, sized))
    first, second = (False, True) if cautious or plan.padding else (True, False)
    try:
        return _compare(sized, plan, run, bold=first)
    except _NoEvidence:
        return _compare(sized, plan, run, bold=second)


def paddings(example: Any, axes: trees.Axes, fills: Mapping[trees.Path, float]) -> list[Padding]:
    """One for each axis along which the named inputs might be padded."""
    tensors = trees.shaped_tensors(example)
    rank = min(tensors[path].ndim for path in fills)
    return [
        Padding(axis, fills)
        for axis in range(rank)
        if all(axes[path] != axis for path in fills)
        and len({tensors[path].shape[axis] for path in fills}) == 1
    ]


def _sized_requests(example: Any, plan: Plan) -> list[Any]:
    requests = [trees.with_size(example, list(plan.axes.items()), rows) for rows in (1, 2, 3)]
    if plan.padding:
        length = plan.extent(example).length or 1
        places = [(path, plan.padding.axis) for path in plan.padding.fills]
        requests[1] = trees.with_size(
            requests[1], places, length // 2 if length > 3 else length + 2
        )
    return requests


def _compare(sized: list[Any], plan: Plan, run: Run, *, bold: bool) -> Plan:
    requests = [variant(r, _OWN[i], seed=i, bold=bold) for i, r in enumerate(sized)]
    alone = _alone(run, requests)
    plan = _with_layout(plan, requests, alone)

    def together(values: Sequence[Any]) -> list[Any]:
        return plan.divide(_output(run, plan.join(values)), values)

    together(requests)  # TorchScript changes its kernels after the first run
    joined, again = together(requests), together(requests)
    if not _agree(joined, again, exact=False):
        raise Unbatchable("the model answers the same input differently each time")
    if not _agree(joined, alone, exact=False):
        raise Unbatchable("a request's answer in a batch differs from its answer alone")

    repeatable = _agree(joined, again, exact=True)
    responsive = False
    for window in (_QUIET, _LOUD):
        for changed in ({1}, {0, 2}):
            company = [
                variant(sized[i], window, seed=10 + i, bold=bold) if i in changed else request
                for i, request in enumerate(requests)
            ]
            try:
                answers = together(company)
            except _NoEvidence:
                if window is _LOUD:
                    continue  # the model may refuse values so far out
                raise
            for i, (answer, before) in enumerate(zip(answers, again, strict=True)):
                same = _agree(answer, before, exact=repeatable)
                if i not in changed and not same:
                    raise Unbatchable("a request's answer depends on the others in its batch")
                responsive |= window is _QUIET and not same
    if not responsive:
        raise _NoEvidence("different inputs gave the same answer, which shows nothing")
    return plan


def _with_layout(plan: Plan, requests: list[Any], outputs: list[Any]) -> Plan:
    return plan._replace(layout=find_layout(outputs, [plan.extent(r) for r in requests]))


def _alone(run: Run, requests: list[Any]) -> list[Any]:
    return [_output(run, request) for request in requests]


def _output(run: Run, value: Any) -> Any:
    # Copies both ways, as a model may write to its input and reuse its output.
    try:
        output = run(copy.deepcopy(value))
    except Exception as error:
        raise _NoEvidence(f"the model refused a trial input ({log.summary(error)})") from None
    if isinstance(output, Iterator):
        raise Unbatchable("forward is a generator")
    arrays = {p: leaf for p, leaf in trees.leaves(output).items() if isinstance(leaf, Array)}
    return trees.replaced(output, {path: own_copy(array) for path, array in arrays.items()})


def _agree(first: Any, second: Any, *, exact: bool) -> bool:
    ours, theirs = _comparable(first), _comparable(second)
    return ours.keys() == theirs.keys() and all(_close(ours[p], theirs[p], exact) for p in ours)


def _comparable(output: Any) -> dict[trees.Path, Any]:
    return {
        path: leaf
        for path, leaf in trees.leaves(output).items()
        if isinstance(leaf, Array | np.generic | int | float | str | bytes)
    }


def _close(first: Any, second: Any, exact: bool) -> bool:
    if isinstance(first, str | bytes) or isinstance(second, str | bytes):
        return type(first) is type(second) and bool(first == second)
    if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
        return np.array_equal(first, second)
    a, b = torch.as_tensor(first), torch.as_tensor(second)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not (a.is_floating_point() or a.is_complex()) or not a.numel():
        return torch.equal(a, b)
    share = 0 if exact else max(1e-3, 8 * torch.finfo(a.dtype).eps)
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = a.to(wide), b.to(wide)
    scale = b.abs().nan_to_num(0, 0, 0).max().item()
    return torch.allclose(a, b, rtol=0, atol=share * scale, equal_nan=True)
