"""Decides from watched passes whether one request's values can affect another's answer.

They can do so through a tensor, which the tensor's owners show, or through Python, once the model's
code has read a value. Python code cannot be followed, so a read rules out batching, except for:

- A condition on the whole batch, if the other branch runs exactly the same operators.
- A condition on the whole batch that raises, if it does so whenever it would for one request.
- A condition that only tests whether a mask is all true, if both branches give the same answers.
"""

from __future__ import annotations

import copy
import dis
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from tensorferry.runner import outputs
from tensorferry.runner.axes import shaped_tensors
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.flow import location
from tensorferry.runner.batching.flow.owners import (
    COMBINES_ROWS,
    NOBODY,
    SEVERAL,
    overall,
    placed,
    uniform,
)
from tensorferry.runner.batching.flow.watcher import Read, Watcher
from tensorferry.runner.batching.plan import Plan, Unbatchable
from tensorferry.wire import trees
from tensorferry.wire.tensors import is_tensor

_MAX_CONDITIONS = _MAX_FAILURES = 64  # each costs a pass
_NUMBER_READS = ("aten.item", "aten._local_scalar_dense")
_HIDES_AN_ERROR = (
    "decides for the whole batch whether to raise, so one request could hide another's error. "
    "Check requests in prepare, or raise `if bad.any()`"
)


class Flow(NamedTuple):
    largest: int  # the elements in the largest tensor of the pass
    masks: frozenset[trees.Path]  # the inputs that the model tests for being all true


class _Pass(NamedTuple):
    value: Any
    watcher: Watcher
    fingerprint: int  # of the whole output
    answers: list[Any]

    @property
    def batch_conditions(self) -> dict[int, Read]:
        return {read.fingerprint: read for read in self.watcher.reads if read.owner == SEVERAL}


def check_flow(
    requests: Sequence[Any], example: Any, plan: Plan, run: Callable[[Any], Any]
) -> Flow:
    """Raise `Unbatchable` if the requests can affect each other, or whatever the model raises.

    The requests are variants of `example`, which shows which inputs are masks.
    """
    masks = {path: t for path, t in shaped_tensors(example).items() if t.numel() and _is_mask(t)}
    values = {path: mask.flatten()[0].item() for path, mask in masks.items()}
    return _Check(requests, plan, run).run(values)


class _Check:
    def __init__(self, requests: Sequence[Any], plan: Plan, run: Callable[[Any], Any]) -> None:
        self._requests = requests
        self._plan = plan
        self._run = run
        counts = torch.tensor([plan.extent(request).rows for request in requests], device="cpu")
        numbers = torch.arange(1, len(requests) + 1, dtype=torch.int16, device="cpu")
        self._owner_of_row = numbers.repeat_interleave(counts)
        self._checked: set[int] = set()
        self._raising: set[int] = set()  # the conditions whose other branch raises
        self._forks: list[tuple[_Pass, Read, _Pass]] = []  # those whose other branch does not
        self._masks: set[trees.Path] = set()

    def run(self, mask_values: dict[trees.Path, Any]) -> Flow:
        # Start with all-true masks: only then can one request's mask change the others' branch.
        joined = self._plan.join(self._requests)
        tensors = shaped_tensors(joined)
        full = {path: torch.full_like(tensors[path], value) for path, value in mask_values.items()}
        seen = self._pass(trees.replaced(joined, full), Watcher())
        self._check_batch_conditions(seen, full)
        for one, read, other in self._forks:
            if self._raising & (one.batch_conditions.keys() ^ other.batch_conditions.keys()):
                self._reject(one, read.step, _HIDES_AN_ERROR)
        self._check_failures(seen)
        return Flow(seen.watcher.largest, frozenset(self._masks))

    def _check_failures(self, seen: _Pass) -> None:
        """An error that one request causes has to end the pass, so that the others run again."""
        steps = list(dict.fromkeys(seen.watcher.fallible))
        if len(steps) > _MAX_FAILURES:
            raise Unbatchable(f"{len(steps)} operators can fail on one request, too many to try")
        for step in steps:
            try:
                self._watched(seen.value, Watcher(stop_at=step))
            except Exception:
                continue
            self._reject(seen, step, "can fail on one request, and the model catches that for all")

    def _check_batch_conditions(
        self, seen: _Pass, full_masks: dict[trees.Path, torch.Tensor]
    ) -> None:
        for fingerprint, read in seen.batch_conditions.items():
            if fingerprint in self._checked:
                continue
            self._checked.add(fingerprint)
            if len(self._checked) > _MAX_CONDITIONS:
                self._reject_read(seen, read)
            if read.sources <= full_masks.keys() and self._only_tests_for_full_mask(seen, read):
                self._masks |= read.sources
                continue
            watcher = Watcher(seen.watcher.flipped | {fingerprint})
            try:
                other = self._pass(seen.value, watcher)
            except Exception as error:
                is_rejected = isinstance(error, Unbatchable)
                if is_rejected or not _always_raises(error, watcher, fingerprint):
                    self._reject_read(seen, read)
                if read.trend != (-1 if read.answer else 1):
                    self._reject(seen, read.step, _HIDES_AN_ERROR)
                self._raising.add(fingerprint)
                continue  # if a shared pass raises, its requests just run again alone
            if other.fingerprint != seen.fingerprint:
                self._reject_read(seen, read)
            self._forks.append((seen, read, other))
            self._check_batch_conditions(other, {})

    def _only_tests_for_full_mask(self, seen: _Pass, read: Read) -> bool:
        """Whether changing one mask element flips the condition, but no other request's output."""
        changed = {path: shaped_tensors(seen.value)[path].clone() for path in read.sources}
        for mask in changed.values():
            mask.view(-1)[-1] = not mask.view(-1)[-1]
        try:
            other = self._pass(trees.replaced(seen.value, changed), Watcher())
        except Unbatchable:
            raise
        except Exception:
            return False
        is_flipped = other.batch_conditions.get(read.fingerprint, read).answer != read.answer
        if not is_flipped or not agree(other.answers[:-1], seen.answers[:-1]):
            return False
        self._check_batch_conditions(other, {})
        return True

    def _pass(self, value: Any, watcher: Watcher) -> _Pass:
        output = self._watched(value, watcher)
        shares = [outputs.plain(share) for share in self._plan.divide(output, self._requests)]
        seen = _Pass(value, watcher, watcher.fingerprint(shares), outputs.copied(shares))
        if watcher.escapes:
            raise Unbatchable(
                f"the model hands work to {watcher.escapes[0]}, which cannot be watched"
            )
        for read in watcher.reads:
            if read.owner != SEVERAL or read.answer is None:
                self._reject_read(seen, read)
        self._check_owners(seen, shares)
        if watcher.has_missed_a_tensor():
            raise Unbatchable(
                "the model replaces its own tensors, or makes some in code that cannot be watched"
            )
        return seen

    def _watched(self, value: Any, watcher: Watcher) -> Any:
        value = copy.deepcopy(value)  # the model may write to it
        for path, tensor in shaped_tensors(value).items():
            watcher.label(
                tensor, placed(self._owner_of_row, self._plan.axes[path], tensor.ndim), [path]
            )
        for path, leaf in trees.leaves(value).items():
            if is_tensor(leaf) and not leaf.ndim:  # equal in every request of a batch
                watcher.label(leaf, uniform(NOBODY), [path])
        with watcher.watching():
            return self._run(value)

    def _check_owners(self, seen: _Pass, shares: list[Any]) -> None:
        is_traced = False
        for number, share in enumerate(shares, 1):
            for tensor in filter(is_tensor, trees.leaves(share).values()):
                owner = overall([seen.watcher.owners(tensor)])
                is_traced |= owner != NOBODY
                if owner in (NOBODY, number):
                    continue
                if step := seen.watcher.shadow(tensor).mixed_at:
                    self._reject(seen, step, COMBINES_ROWS)
                raise Unbatchable("the model moves values from one request's rows to another's")
        if not is_traced and seen.watcher.reads:
            self._reject_read(seen, seen.watcher.reads[0])
        if not is_traced:
            raise Unbatchable("no output can be traced to the inputs, so the check proves nothing")

    def _reject_read(self, seen: _Pass, read: Read) -> NoReturn:
        if read.owner != SEVERAL:
            finding = "hands one request's values to Python, which could steer the work on others"
            self._reject(seen, read.step, f"{finding}. Such a loop can go in finish")
        if read.mixed_at:
            finding = "combines different requests' rows, and the model's code acts on the result"
            self._reject(seen, read.mixed_at, finding)
        self._reject(seen, read.step, "hands the requests' values to code that cannot be watched")

    def _reject(self, seen: _Pass, step: int, finding: str) -> NoReturn:
        """Raise `Unbatchable`. The pass is run again up to `step`, to find the line of code."""
        watcher = Watcher(seen.watcher.flipped, stop_at=step)
        try:
            self._watched(seen.value, watcher)
            stop: Exception | None = watcher.stop  # the model has caught it
        except Exception as error:
            stop = error
        line = location.line_of(stop) if stop else ""
        raise Unbatchable(f"{seen.watcher.steps[step - 1]} {finding}{line and f' (at {line})'}")


def _always_raises(error: Exception, watcher: Watcher, flipped: int) -> bool:
    """Whether a forced branch would also raise on values that really lead into it.

    The branch may have failed only because its condition is in fact false, as `x[bad].max()` does
    on an empty selection. To fail in that way, it has to read more values. So it always raises if
    it read none, or only read numbers for the message of a `raise`.
    """
    fingerprints = [read.fingerprint for read in watcher.reads]
    if flipped not in fingerprints:
        return False
    later = [r for r in watcher.reads[fingerprints.index(flipped) :] if r.fingerprint != flipped]
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    is_raise = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    numbers = all(r.answer is None and watcher.steps[r.step - 1] in _NUMBER_READS for r in later)
    return not later or (numbers and is_raise and not isinstance(error, AssertionError))


def _is_mask(tensor: torch.Tensor) -> bool:
    """All-zero integers do not count as a mask: they may be indices, for which 1 is invalid."""
    if tensor.dtype is torch.bool or tensor.is_floating_point() or tensor.is_complex():
        return tensor.dtype is torch.bool
    values = tensor.long()
    return bool(values.flatten()[0] == 1 and values.min() >= 0 and values.max() == 1)
