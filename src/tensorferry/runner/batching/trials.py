"""Examines whether a model gives a request the same answer in a batch as alone.

First the model's operators are watched (see `flow`), which covers all possible values. Trials then
look for what operators do not show, such as an answer that depends on the number of rows:

- A request's answer in a batch must match its answer alone, to within rounding, because kernels
  differ with the batch's size.
- When the other requests in its batch change, its answer must stay the same bit for bit. That finds
  even the smallest leak.

Random requests of 1, 2 and 3 rows have to pass all of this. Trials with extreme values follow, and
the model may raise on those: when a shared pass raises, its requests just run again alone.

Where a bad index is fatal, as on a GPU, any random value could be one. There the requests are built
from the examples' own rows, and the trials that need other values are skipped.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorferry.runner import causes, outputs
from tensorferry.runner.axes import Axes, shaped_tensors, with_size
from tensorferry.runner.batching import variants
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.flow.check import check_flow
from tensorferry.runner.batching.flow.watcher import path_of
from tensorferry.runner.batching.plan import Padding, Plan, Unbatchable, find_layout
from tensorferry.runner.batching.variants import Rows, Window, outputs_vary, variant
from tensorferry.wire import trees

Run = Callable[[Any], Any]

_ROWS = (1, 2, 3)
_BANDS = (Window(0.3, 0.6), Window(0.0, 0.5), Window(0.4, 1.0))  # each request draws from its own
_ORDINARY = Window(0.0, 1.0)
_EXTREME = Window(-300.0, 1000.0)  # far outside the example's range
_NOT_A_NUMBER = Window(math.nan, math.nan)
_TINY = 1e-3  # the upper bound for the trial with values close to zero
# shapes that get every trial; examples of further shapes are only watched and joined
MAX_SHAPES = 3
# Callers often send a few rows where the example has one. So _MORE_ROWS times the rows are examined
# too, if no tensor in the pass has more than _SMALL_TENSOR elements.
_MORE_ROWS = 4
_SMALL_TENSOR = 2**16
_MAX_RUN_ALONE = 8  # requests of a full batch that are also run alone, for comparison

PACK_ON_CPU = "pack the model on the CPU, as with CUDA_VISIBLE_DEVICES set to nothing"


class Rules(NamedTuple):
    batch_size: int
    compare: bool  # if false, the trials only find the output's layout
    example_rows_only: bool = False  # use no random values
    cpu_plan: Plan | None = None  # passed with random values, so the rows need not vary
    is_onnx: bool = False  # the check of an ONNX graph needs rows that differ


class Inconclusive(Unbatchable):
    """These trial inputs prove nothing either way, but other inputs might."""


class SizeTrial(NamedTuple):
    """A plan that has passed `examine`, and some requests of sizes that it did not try."""

    requests: Sequence[Any]
    example: Any
    plan: Plan
    run: Run
    rules: Rules
    watched: set[str]  # the paths through the model that are known to keep requests apart


def examine(examples: Sequence[Any], plan: Plan, run: Run, rules: Rules) -> Plan:
    """Return the plan with `layout` and `max_rows` filled in, or raise `Unbatchable`.

    The examples must all have the same form.
    """
    if not rules.compare:
        sized = _sized_requests(examples[0], plan)
        return _with_layout(plan, sized, [_output(run, request) for request in sized])

    joinable: dict[Hashable, list[Any]] = {}
    for example in examples:
        if (join_key := plan.join_key(example)) is not None:
            joinable.setdefault(join_key, []).append(example)
    groups = list(joinable.values()) or [list(examples)]
    trials = (_RowTrials if rules.example_rows_only else _Trials)(plan, run, rules)
    rows = max(plan.extent(example).rows for group in groups for example in group)
    examined = [trials.run_all(groups[0], rows)]
    for group in groups[1:MAX_SHAPES]:
        with suppress(Inconclusive):
            examined.append(trials.run_all(group, rows))
    for group in groups:
        trials.run_examples(group)
    if rules.cpu_plan and rules.cpu_plan.max_rows:
        examined.append(rules.cpu_plan.max_rows)
    return trials.plan._replace(max_rows=min(examined))


def examine_sizes(trial: SizeTrial) -> None:
    """Raise `Unbatchable` unless requests of exactly these sizes can share a pass."""
    _with_either_values(trial, _Trials.run_at_sizes)


def examine_length(trial: SizeTrial) -> None:
    """Raise `Unbatchable` unless the one request's length is as safe to pad as the examples'."""
    _with_either_values(trial, _Trials.run_at_length)


def _with_either_values(trial: SizeTrial, run: Callable[[_Trials, SizeTrial], None]) -> None:
    """Prefer the example's values, as a caller's may show nothing. But only those may be valid."""
    resized = [_resized(trial.example, request) for request in trial.requests]
    kind = _RowTrials if trial.rules.example_rows_only else _Trials
    try:
        run(kind(trial.plan, trial.run, trial.rules), trial._replace(requests=resized))
    except Inconclusive:
        run(kind(trial.plan, trial.run, trial.rules), trial)


def _resized(example: Any, request: Any) -> Any:
    for path, tensor in shaped_tensors(request).items():
        if not tensor.numel():
            raise Unbatchable("an input is empty")
        for axis, size in enumerate(tensor.shape):
            example = with_size(example, [(path, axis)], size)
    return example


def sizes_in(value: Any) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in shaped_tensors(value).values())


def paddings(example: Any, axes: Axes, fills: Mapping[trees.Path, float]) -> list[Padding]:
    """A padding for each axis along which the inputs in `fills` might be padded."""
    tensors = shaped_tensors(example)
    rank = min(tensors[path].ndim for path in fills)
    return [
        Padding(axis, fills)
        for axis in range(rank)
        if all(axes[path] != axis for path in fills)
        and len({tensors[path].shape[axis] for path in fills}) == 1
    ]


class _Trials:
    def __init__(self, plan: Plan, run: Run, rules: Rules) -> None:
        self.plan = plan
        self._run = run
        self._rules = rules
        self._all_integers = False
        self._repeatable = False
        self._largest = 0  # elements in the largest tensor of the last watched pass

    def run_all(self, examples: list[Any], rows: int) -> int:
        """Run every trial on examples of one shape. Returns the most rows that a pass may hold."""
        self._small_batches(examples)
        most = self._full_batch(examples[0], rows)
        if most == rows * self._rules.batch_size and self._largest <= _SMALL_TENSOR:
            most = max(most, self._full_batch(examples[0], rows * _MORE_ROWS, may_shrink=False))
        return max(sum(_ROWS), most)

    def _small_batches(self, examples: list[Any]) -> None:
        sized = _sized_requests(examples[0], self.plan)
        # With padding, the model needs valid masks, so those are varied only if nothing else works.
        self._all_integers = not self.plan.padding
        try:
            requests = self._with_ordinary_values(sized)
        except Inconclusive:
            self._all_integers = not self._all_integers
            requests = self._with_ordinary_values(sized)

        for size in (_TINY, 0):
            tiny = [
                variants.from_zero_to(r, size, seed=i, all_integers=self._all_integers)
                for i, r in enumerate(sized)
            ]
            with suppress(Inconclusive):
                before = self._together(tiny)
                try:
                    self._vary_batch_mates(tiny, before, sized, _EXTREME)
                except Inconclusive:
                    self._vary_batch_mates(tiny, before, sized, _ORDINARY)
        for upward in (False,) if self.plan.padding else (False, True):
            if counted := variants.with_other_counts(requests, sized, upward=upward):
                with suppress(Inconclusive):
                    self._compare_with_alone(counted)
        if self.plan.padding:
            self._other_lengths(sized[0], self.plan.padding)

    def run_examples(self, examples: list[Any]) -> None:
        """Try the examples themselves, batched with each other and with a random request."""
        step = max(1, self._rules.batch_size - 1)
        for start in range(0, len(examples), step):
            chosen = examples[start : start + step + 1]
            if len(chosen) <= step:
                chosen.append(self._like(chosen[0], _ORDINARY, start, all_integers=False))
            with suppress(Inconclusive):
                self._watch(chosen, examples[0])
                self._compare_with_alone(chosen)

    def run_at_sizes(self, trial: SizeTrial) -> None:
        self._use(trial.requests)
        for all_integers in (False,) if self.plan.padding else (True, False):
            requests = [
                self._like(request, _BANDS[i % len(_BANDS)], i, all_integers=all_integers)
                for i, request in enumerate(trial.requests)
            ]
            try:
                joined = self._together_on_known_path(requests, trial)
            except Inconclusive:
                if all_integers:
                    continue
                raise
            # Compare the first request, and the last of each size.
            of_each_size = {self.plan.extent(request): i for i, request in enumerate(requests)}
            for i in {0, *of_each_size.values()}:
                _expect_as_alone(joined[i], _output(self._run, requests[i]))
            return

    def run_at_length(self, trial: SizeTrial) -> None:
        assert self.plan.padding
        self._use(trial.requests)
        row = self.plan.with_rows(trial.requests[0], 1)
        length = self.plan.extent(row).length or 1
        # The longer one shows what padding does to this length, and this one to the shorter ones.
        lengths = [length, length + 1, max(length - 1, 1), min(length, 3)]
        for requests, alone in self._at_lengths(row, self.plan.padding, lengths):
            if not requests or self.plan.extent(requests[0]).length != length:
                raise Inconclusive("the model refused a trial input of this length")
            if len(requests) == 1:
                raise Inconclusive("the model refused trial inputs of other lengths")
            _expect_as_alone(self._together(requests), alone)
            shorter = [r for r in requests if (self.plan.extent(r).length or 0) <= length]
            self._together_on_known_path([requests[0], shorter[-1]], trial)

    def _use(self, requests: Sequence[Any]) -> None:
        """Take the values for the next trials from these requests."""

    def _together_on_known_path(self, requests: list[Any], trial: SizeTrial) -> Any:
        """Watching is slow, so it is done once for each path, and on as few rows as take it."""
        path, answers = path_of(functools.partial(self._together, requests))
        if path not in trial.watched:
            few = [self.plan.with_rows(request, 1) for request in requests[:2]]
            with suppress(Inconclusive):
                if path_of(functools.partial(self._together, few))[0] == path:
                    requests = few
            masks = self.plan.masks
            self._watch(requests, trial.example)
            if self.plan.masks != masks:
                raise Unbatchable("the model tests a mask at this size, but not at the examples'")
            trial.watched.add(path)
        return answers

    def _like(self, request: Any, window: Window, seed: int, *, all_integers: bool) -> Any:
        return variant(request, window, seed, all_integers=all_integers)

    def _with_ordinary_values(self, sized: list[Any]) -> list[Any]:
        requests = [
            self._like(r, _BANDS[i], i, all_integers=self._all_integers)
            for i, r in enumerate(sized)
        ]
        alone = [_output(self._run, request) for request in requests]
        if self.plan.layout is None:
            self.plan = _with_layout(self.plan, requests, alone)
        self._watch(requests, sized[0])

        self._together(requests)  # TorchScript changes its kernels after the first run
        joined = self._together(requests)
        again = self._together(requests)
        if not agree(joined, again):
            raise Unbatchable("the model answers the same input differently each time")
        _expect_as_alone(joined, alone)
        self._repeatable = agree(joined, again, exact=True)
        self._other_batch_mates(requests, again, sized)
        return requests

    def _other_batch_mates(self, requests: list[Any], before: list[Any], sized: list[Any]) -> None:
        any_changed = self._vary_batch_mates(requests, before, sized, _ORDINARY)
        with suppress(Inconclusive):
            self._vary_batch_mates(requests, before, sized, _EXTREME)
        with suppress(Inconclusive):
            self._vary_batch_mates(requests, before, sized, _NOT_A_NUMBER)
        if not any_changed:
            raise Inconclusive("different inputs gave the same answer, so the trials prove nothing")

    def _vary_batch_mates(
        self, requests: list[Any], before: list[Any], sized: list[Any], window: Window
    ) -> bool:
        """Replace some requests, and check that the others' answers stay the same.

        Returns whether any replaced request's answer changed.
        """
        any_changed = False
        for changed in ({1}, {0, 2}):
            batch = [
                self._like(sized[i], window, 10 + i, all_integers=self._all_integers)
                if i in changed
                else request
                for i, request in enumerate(requests)
            ]
            for i, answer in enumerate(self._together(batch)):
                same = agree(answer, before[i], exact=self._repeatable)
                if i not in changed and not same:
                    raise Unbatchable("a request's answer depends on the others in its batch")
                any_changed |= not same
        return any_changed

    def _other_lengths(self, example: Any, padding: Padding) -> None:
        """Check that padding changes no answer. Watching operators cannot show that.

        Several signs and lengths are tried: a maximum over the length is affected by a fill of 0
        only when the values are negative, and pooling only when the length is odd.
        """
        longest = max(self.plan.extent(example).length or 1, 4)
        for requests, alone in self._at_lengths(example, padding, [longest, longest - 1, 3, 2, 1]):
            with suppress(Inconclusive):
                _expect_as_alone(self._together(requests) if requests else [], alone)

    def _at_lengths(
        self, example: Any, padding: Padding, lengths: list[int]
    ) -> Iterator[tuple[list[Any], list[Any]]]:
        """For each sign, requests of those lengths that the model takes, and their answers."""
        has_floats = any(t.is_floating_point() for t in shaped_tensors(example).values())
        for sign in (1, -1) if has_floats else (1,):
            requests = []
            alone = []
            for length in dict.fromkeys(lengths):
                request = self._with_sign(padding.with_length(example, length), sign, length)
                with suppress(Inconclusive):
                    alone.append(_output(self._run, request))
                    requests.append(request)
            if requests or sign > 0:  # a model may take only positive values
                yield requests, alone

    def _with_sign(self, request: Any, sign: int, seed: int) -> Any:
        return variants.from_zero_to(request, sign, seed, all_integers=self._all_integers)

    def _full_batch(self, example: Any, rows: int, *, may_shrink: bool = True) -> int:
        """Try a full batch, as some models take another path for many rows.

        Returns the number of rows that passed. With `may_shrink`, a batch that raises is halved.
        """
        count = self._rules.batch_size
        example = self.plan.with_rows(example, rows)
        requests = [
            self._like(example, _BANDS[i % len(_BANDS)], 20 + i, all_integers=self._all_integers)
            for i in range(count)
        ]
        while count > 1:
            with suppress(Inconclusive):
                self._watch(requests[:count], example)
                self._compare_with_alone(requests[:count], every=-(-count // _MAX_RUN_ALONE))
                return count * rows
            count = count // 2 if may_shrink else 0
        return 0

    def _watch(self, requests: list[Any], example: Any) -> None:
        try:
            self._largest, masks = check_flow(requests, example, self.plan, self._run)
        except Unbatchable:
            raise
        except Exception as error:
            self._together(requests)  # raises if the model also fails when it is not watched
            raise Unbatchable(f"the model cannot be watched ({causes.summary(error)})") from None
        self.plan = self.plan._replace(masks=self.plan.masks | masks)

    def _compare_with_alone(self, requests: list[Any], every: int = 1) -> None:
        # start from the last, which a limit would cut off
        joined = self._together(requests)[::-every]
        _expect_as_alone(joined, [_output(self._run, request) for request in requests[::-every]])

    def _together(self, requests: Sequence[Any]) -> list[Any]:
        return self.plan.divide(_output(self._run, self.plan.join(requests)), requests)


class _RowTrials(_Trials):
    """The trials that need no values other than the examples' own rows."""

    def run_examples(self, examples: list[Any]) -> None:
        self._rows = Rows(examples, self.plan)
        super().run_examples(examples)

    def _use(self, requests: Sequence[Any]) -> None:
        self._rows = Rows(requests, self.plan)
        if self._rows.are_blank:
            raise Inconclusive("on a GPU only real rows are tried, and these show too little")

    def _small_batches(self, examples: list[Any]) -> None:
        self._rows = Rows(examples, self.plan)
        with suppress(Inconclusive):
            self._watch_whole_example(examples[0])
        sized = _sized_requests(examples[0], self.plan)
        self._with_ordinary_values(sized)
        if self.plan.padding:
            self._other_lengths(sized[0], self.plan.padding)

    def _watch_whole_example(self, example: Any) -> None:
        """Watch the whole example before any trial removes rows from it.

        Rows may hold indices of other rows, as in a graph, and removing one would leave a bad
        index.
        """
        if (rows := self.plan.extent(example).rows) > 1:
            plan = self.plan
            pair = [example, self.plan.with_rows(example, 2 * rows)]
            self.plan = _with_layout(plan, pair, [_output(self._run, each) for each in pair])
            try:
                self._watch([example, example], example)
            finally:
                self.plan = plan

    def _other_batch_mates(self, requests: list[Any], before: list[Any], sized: list[Any]) -> None:
        any_changed = self._vary_batch_mates(requests, before, sized, _ORDINARY)
        if self._rules.cpu_plan:
            return
        must_change = self._rows.count > 1 or self._rules.is_onnx
        answers = (_output(self._run, self._rows.like(sized[0])) for _ in range(self._rows.count))
        if self._rows.are_blank or (must_change and not any_changed) or not outputs_vary(answers):
            raise Inconclusive(
                "on a GPU only the examples' rows are tried, and these show too little. Give two "
                f"real rows whose answers differ, or {PACK_ON_CPU}"
            )

    def _like(self, request: Any, window: Window, seed: int, *, all_integers: bool) -> Any:
        return self._rows.like(request)

    def _with_sign(self, request: Any, sign: int, seed: int) -> Any:
        return self._rows.like(request)


def _expect_as_alone(joined: list[Any], alone: list[Any]) -> None:
    if not agree(joined, alone):
        raise Unbatchable("a request's answer in a batch differs from its answer alone")


def _sized_requests(example: Any, plan: Plan) -> list[Any]:
    requests = [plan.with_rows(example, rows) for rows in _ROWS]
    if plan.padding:
        length = plan.extent(example).length or 1
        other_length = length // 2 if length > 3 else length + 2
        requests[1] = plan.padding.with_length(requests[1], other_length)
    return requests


def _with_layout(plan: Plan, requests: list[Any], outputs: list[Any]) -> Plan:
    return plan._replace(layout=find_layout(outputs, [plan.extent(r) for r in requests]))


def _output(run: Run, value: Any) -> Any:
    # Copy both, as a model may write to its input and reuse its output's memory.
    try:
        output = run(copy.deepcopy(value))
    except Exception as error:
        raise Inconclusive(f"the model refused a trial input ({causes.summary(error)})") from None
    if isinstance(output, Iterator):
        raise Unbatchable("forward is a generator")
    return outputs.copied(output)
