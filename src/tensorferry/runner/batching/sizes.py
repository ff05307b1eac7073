"""The sizes at which a plan is known to hold. A new size is examined before requests share a pass.

A model may take another path for a long input, or for some number of rows. So each shape, each
number of rows and each padded length gets a short trial of its own, once.
"""

from __future__ import annotations

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorferry.runner.batching import trials
from tensorferry.runner.batching.plan import Plan, Unbatchable

# Trials may take this long at a stretch, and after that this share of the worker's time.
_MAX_SECONDS = 10.0
_SHARE_OF_TIME = 0.2
_MAX_TRIAL_SECONDS = 60.0  # one that has started may overrun, or a slow model would finish none
_MAX_SHAPES = 10_000
_PASSES_IN_A_TRIAL = 16  # about how many forward passes it takes to examine one length
_MAX_PUT_OFF = 256  # or a waveform of 16,000 samples would wait for 16,000 calls


class _OutOfTime(BaseException):
    """Not an `Exception`, which the trials would take for the model's own."""


class Examiner:
    """Runs the trials of all plans, within one allowance of time.

    `undisturbed` is entered around each examination, and leaves the model as it found it.
    """

    def __init__(
        self,
        run: trials.Run,
        undisturbed: Callable[[], contextlib.AbstractContextManager[object]],
        report: Callable[[str], None],
    ) -> None:
        self.report = report
        self.is_enabled = True
        self._run = run
        self._undisturbed = undisturbed
        self._is_starting = False
        self._seconds_left = _MAX_SECONDS
        self._counted_at = time.monotonic()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """No caller waits yet, so the trials in this block take the time that they need."""
        self._is_starting = True
        try:
            with self._undisturbed():
                yield
        finally:
            self._is_starting = False

    def completes(self, trial: Callable[[trials.Run], None], deadline: float) -> bool:
        """Whether there was time for the trial. It gets half of what a caller would still wait."""
        if self._is_starting:
            trial(self._run)
            return True
        started = time.monotonic()
        earned = (started - self._counted_at) * _SHARE_OF_TIME
        self._seconds_left = min(self._seconds_left + earned, _MAX_SECONDS)
        self._counted_at = started
        if self._seconds_left <= 0 or not self.is_enabled:
            return False
        end = started + min((deadline - started) / 2, _MAX_TRIAL_SECONDS)

        def run(value: Any) -> Any:
            if time.monotonic() > end:
                raise _OutOfTime
            return self._run(value)

        try:
            with self._undisturbed():
                trial(run)
        except _OutOfTime:
            return False
        finally:
            self._seconds_left -= time.monotonic() - started
        return True


class _Shape:
    """What is known of the requests that differ only in their rows and their padded length."""

    def __init__(self, plain: dict[str, Any]) -> None:
        # By the rows in a pass: the longest length at which that many have passed.
        self.passes: dict[int, int] = dict(plain.get("passes", ()))
        self.request_rows: set[int] = set(plain.get("request_rows", ()))
        self.lengths: set[int] = set(plain.get("lengths", ()))  # which padding leaves unchanged
        self.paths: set[str] = set(plain.get("paths", ()))  # which have been watched
        self.refused: set[object] = set()
        self.put_off: collections.Counter[int] = collections.Counter()  # trials, by length

    def to_plain(self) -> dict[str, Any]:
        return {
            "passes": sorted(self.passes.items()),
            "request_rows": sorted(self.request_rows),
            "lengths": sorted(self.lengths),
            "paths": sorted(self.paths),
        }

    def covers(self, rows: Sequence[int], length: int) -> bool:
        """A limit on rows times length would have shown in a pass that is as large in both."""
        total = sum(rows)
        is_within = any(n >= total and longest >= length for n, longest in self.passes.items())
        return is_within and total in self.passes and self.request_rows.issuperset(rows)


class Sizes:
    """`known` is what `to_plain` gave, in a process that had the same model."""

    def __init__(
        self,
        plan: Plan,
        example: Any,
        rules: trials.Rules,
        examiner: Examiner,
        known: dict[str, Any],
    ) -> None:
        self._plan = plan
        self._example = example
        self._rules = rules
        self._examiner = examiner
        self._shapes = {key: _Shape(plain) for key, plain in known.items()}

    def to_plain(self) -> dict[str, Any]:
        return {key: shape.to_plain() for key, shape in self._shapes.items()}

    def is_worth_a_trial(self, value: Any, pass_length: int) -> bool:
        """Whether this input's length has been examined, or comes often enough for that to pay.

        Sharing saves about as much as `pass_length` positions cost, however long the input is. So
        a length is put off until what it could have saved would have paid for its trial.
        """
        shape = self._shape(value)
        length = self._plan.extent(value).length or 0
        if length in shape.lengths:
            return True
        shape.put_off[length] += 1
        return shape.put_off[length] > min(
            _PASSES_IN_A_TRIAL * (length // pass_length), _MAX_PUT_OFF
        )

    def may_pad(self, value: Any, deadline: float = math.inf) -> bool:
        """Whether this input may share a pass with longer and shorter ones."""
        shape = self._shape(value)
        length = self._plan.extent(value).length or 0
        if length in shape.lengths:
            return True
        if not self._passes(trials.examine_length, [value], shape, length, deadline):
            return False
        shape.lengths.add(length)
        return True

    def may_join(self, values: Sequence[Any], deadline: float = math.inf) -> bool:
        """The inputs must have equal lengths, or each must have passed `may_pad`."""
        extents = [self._plan.extent(value) for value in values]
        rows = [extent.rows for extent in extents]
        length = max(extent.length or 0 for extent in extents)
        shape = self._shape(values[0])
        if length and length not in shape.lengths:  # then other lengths say nothing about this one
            shape = self._shape(values[0], length)
        if shape.covers(rows, length):
            return True
        if not self._passes(trials.examine_sizes, values, shape, (sum(rows), length), deadline):
            return False
        shape.passes[sum(rows)] = max(shape.passes.get(sum(rows), 0), length)
        shape.request_rows.update(rows)
        return True

    def _shape(self, value: Any, length: int | None = None) -> _Shape:
        key = repr((self._plan.other_sizes(value), length))
        if key not in self._shapes:
            if len(self._shapes) >= _MAX_SHAPES:
                del self._shapes[next(iter(self._shapes))]
            self._shapes[key] = _Shape({})
        return self._shapes[key]

    def _passes(
        self,
        examine: Callable[[trials.SizeTrial], None],
        values: Sequence[Any],
        shape: _Shape,
        size: object,
        deadline: float,
    ) -> bool:
        def trial(run: trials.Run) -> None:
            plan = self._plan
            rules = self._rules
            examine(trials.SizeTrial(values, self._example, plan, run, rules, shape.paths))

        if size in shape.refused:
            return False
        try:
            return self._examiner.completes(trial, deadline)
        except Unbatchable as reason:
            if not isinstance(reason, trials.Inconclusive):  # other requests' values may do
                shape.refused.add(size)
            verdict = "are not padded" if examine is trials.examine_length else "run alone"
            sizes = trials.sizes_in(self._plan.join(values))
            self._examiner.report(f"batching: at the sizes {sizes}, requests {verdict}: {reason}")
            return False
