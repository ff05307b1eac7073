"""Decides from watched passes whether one request's values can reach another's answer.

They can reach it in a tensor, which its owners show, or through Python, once the model's code has
read a value. Python cannot be followed, so a read counts against the model, with three exceptions:

- A yes or no about the batch, if the opposite answer raises or leads to the very same operators.
- A yes or no that only asks whether a mask is full, if both paths give the same answers.
- A loop that reads one row at a time, and never comes back to an earlier one, if the opposite of
  a yes or no about one row leaves the other requests' answers as they were.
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

_MAX_QUESTIONS, _MAX_QUESTIONS_OF_A_REQUEST = 32, 8  # each costs a pass
_MAX_FAILURES = 8
_NUMBER_READS = ("aten.item", "aten._local_scalar_dense")
_STEERS = "lets one request's values steer the work on others"


class _Pass(NamedTuple):
    value: Any
    watcher: Watcher
    history: int  # of the whole output
    answers: list[Any]

    @property
    def questions(self) -> dict[int, Read]:
        return {read.history: read for read in self.watcher.reads if read.owner == SEVERAL}


def check_flow(requests: Sequence[Any], example: Any, plan: Plan, run: Callable[[Any], Any]) -> int:
    """Raises `Unbatchable` with what it found, or whatever the model raises.

    The requests are made up from `example`, which tells which inputs are masks. Returns the
    number of elements in the largest tensor of the pass.
    """
    masks = {path: t for path, t in shaped_tensors(example).items() if t.numel() and _is_mask(t)}
    values = {path: mask.flatten()[0].item() for path, mask in masks.items()}
    return _Check(requests, plan, run).run(values)


class _Check:
    def __init__(self, requests: Sequence[Any], plan: Plan, run: Callable[[Any], Any]) -> None:
        self._requests, self._plan, self._run = requests, plan, run
        counts = torch.tensor([plan.extent(request).rows for request in requests], device="cpu")
        numbers = torch.arange(1, len(requests) + 1, dtype=torch.int16, device="cpu")
        self._owner_of_row = numbers.repeat_interleave(counts)
        self._settled: set[int] = set()

    def run(self, mask_values: dict[trees.Path, Any]) -> int:
        # With full masks, as only then can a batch mate's mask send a request down another path.
        joined = self._plan.join(self._requests)
        tensors = shaped_tensors(joined)
        full = {path: torch.full_like(tensors[path], value) for path, value in mask_values.items()}
        seen = self._pass(trees.replaced(joined, full), Watcher())
        self._settle(seen, full)
        self._overrule_one_request(seen, min(2, len(self._requests)))
        for step in list(dict.fromkeys(seen.watcher.fallible))[:_MAX_FAILURES]:
            try:
                self._watched(seen.value, Watcher(stop_at=step))
            except Exception:
                continue
            self._blame(seen, step, "can fail on one request, and the model catches that for all")
        return seen.watcher.largest

    def _overrule_one_request(self, seen: _Pass, number: int) -> None:
        reads = (r for r in seen.watcher.reads if r.owner == number and r.answer is not None)
        for read in list(reads)[:_MAX_QUESTIONS_OF_A_REQUEST]:
            try:
                answers = self._pass(seen.value, Watcher({read.history})).answers
            except Unbatchable:
                self._blame(seen, read.step, _STEERS)
            except Exception:
                continue
            answers[number - 1] = seen.answers[number - 1]
            if not agree(answers, seen.answers):
                self._blame(seen, read.step, _STEERS)

    def _settle(self, seen: _Pass, full_masks: dict[trees.Path, torch.Tensor]) -> None:
        for history, read in seen.questions.items():
            if history in self._settled:
                continue
            self._settled.add(history)
            if len(self._settled) > _MAX_QUESTIONS:
                self._blame_read(seen, read)
            if read.sources <= full_masks.keys() and self._only_asks_if_full(seen, read):
                continue
            watcher = Watcher(seen.watcher.overruled | {history})
            try:
                other = self._pass(seen.value, watcher)
            except Exception as error:
                if isinstance(error, Unbatchable) or not _always_raises(error, watcher, history):
                    self._blame_read(seen, read)
                continue  # a pass that raises harms nobody, as its requests then run alone
            if other.history != seen.history:
                self._blame_read(seen, read)
            self._settle(other, {})

    def _only_asks_if_full(self, seen: _Pass, read: Read) -> bool:
        """Whether one changed element turns the answer, and no other request's output with it."""
        changed = {path: shaped_tensors(seen.value)[path].clone() for path in read.sources}
        for mask in changed.values():
            mask.view(-1)[-1] = not mask.view(-1)[-1]
        try:
            other = self._pass(trees.replaced(seen.value, changed), Watcher())
        except Unbatchable:
            raise
        except Exception:
            return False
        turned = other.questions.get(read.history, read).answer != read.answer
        if not turned or not agree(other.answers[:-1], seen.answers[:-1]):
            return False
        self._settle(other, {})
        return True

    def _pass(self, value: Any, watcher: Watcher) -> _Pass:
        output = self._watched(value, watcher)
        shares = [outputs.plain(share) for share in self._plan.divide(output, self._requests)]
        seen = _Pass(value, watcher, watcher.history(shares), outputs.copied(shares))
        for read in watcher.reads:
            if read.owner == SEVERAL and read.answer is None:
                self._blame_read(seen, read)
        self._check_owners(seen, shares)
        self._check_loop(seen, shares)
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
                    self._blame(seen, step, COMBINES_ROWS)
                raise Unbatchable("the model moves values from one request's rows to another's")
        if not is_traced and seen.watcher.reads:
            self._blame_read(seen, seen.watcher.reads[0])
        if not is_traced:
            raise Unbatchable("no output can be traced to the inputs, which shows nothing")

    def _check_loop(self, seen: _Pass, shares: list[Any]) -> None:
        watcher = seen.watcher
        reads = [read for read in watcher.reads if read.owner != SEVERAL]
        if not reads:
            return
        # Python may also use what it read to choose among tensors that it had made before.
        is_chosen = any(
            watcher.shadow(tensor).written_at < reads[0].step
            and overall([watcher.owners(_whole_storage(tensor))]) == SEVERAL
            for tensor in filter(is_tensor, trees.leaves(shares).values())
        )
        reads_all = len({read.owner for read in reads}) == len(shares)
        if watcher.returns_to_earlier_rows or is_chosen or not reads_all:
            self._blame(seen, reads[0].step, _STEERS)

    def _blame_read(self, seen: _Pass, read: Read) -> NoReturn:
        if read.mixed_at:
            finding = "combines different requests' rows, and the model's code acts on the result"
            self._blame(seen, read.mixed_at, finding)
        self._blame(seen, read.step, "hands the requests' values to code that cannot be watched")

    def _blame(self, seen: _Pass, step: int, finding: str) -> NoReturn:
        watcher = Watcher(seen.watcher.overruled, stop_at=step)
        try:
            self._watched(seen.value, watcher)
            stop: Exception | None = watcher.stop  # the model has caught it
        except Exception as error:
            stop = error
        line = location.line_of(stop) if stop else ""
        raise Unbatchable(f"{seen.watcher.steps[step - 1]} {finding}{line and f' (at {line})'}")


def _always_raises(error: Exception, watcher: Watcher, overruled: int) -> bool:
    """Whether a branch that was forced would also raise on values that really lead into it.

    It may have failed only because its condition is false, as `x[bad].max()` does. That takes a
    further look at the values. One that only fills in the message of a `raise` does not count.
    """
    histories = [read.history for read in watcher.reads]
    if overruled not in histories:
        return False
    later = [r for r in watcher.reads[histories.index(overruled) :] if r.history != overruled]
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    is_raise = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    numbers = all(r.answer is None and watcher.steps[r.step - 1] in _NUMBER_READS for r in later)
    return not later or (numbers and is_raise and not isinstance(error, AssertionError))


def _is_mask(tensor: torch.Tensor) -> bool:
    """Integers that are all 0 are not one: a 1 in their place may be no valid index."""
    if tensor.dtype is torch.bool or tensor.is_floating_point() or tensor.is_complex():
        return tensor.dtype is torch.bool
    values = tensor.long()
    return bool(values.flatten()[0] == 1 and values.min() >= 0 and values.max() == 1)


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided([count], [1], 0)
