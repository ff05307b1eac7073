"""The loads that bench applies, the result of each, and which of the results is best."""

from __future__ import annotations

import array
import functools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorferry.errors import printable, with_flags
from tensorferry.protocol.clocks import STAGES

_TIMED_PARTS = "retries", "queue", *STAGES
# The parts of a call's time, in order. If a handler reports no timing, all of it is "unknown".
PARTS = "late", *_TIMED_PARTS, "transfer", "unknown"

_MAX_CAUSES = 20
_MAX_MESSAGE_CHARS = 600
_KEPT_UP_SHARE = 0.9  # of the rate. One slow call at the end of a short run costs a few percent
_UNSENT_SHARE = 0.01
_CALLS_FOR_TREND = 20
_GROWTH_SHARE = 0.02  # of the time that passes
_FULL_CORE = 0.8  # Python's threads share one core, and do not get quite all of it
_LATE_SHARE = 0.25
_NOISE = 0.05  # a smaller gain is not worth a worker's memory, or a larger batch's wait


class Load(NamedTuple):
    """Without a rate, each caller calls again as soon as it has its answer."""

    callers: int
    rate: float | None = None

    def __str__(self) -> str:
        return counted(self.callers, "caller") if self.rate is None else f"{self.rate:,.10g}/s"


class Settings(NamedTuple):
    workers: int
    batch_size: int

    def __str__(self) -> str:
        return f"{counted(self.workers, 'worker')}, batch size {self.batch_size}"


@dataclass(eq=False)
class Result:
    """One load's calls, added up as they end. Read its figures only once the load is over."""

    load: Load
    settings: Settings | None = None  # known only if bench started the server
    seconds: float = 0
    unsent: int = 0  # calls that were due, but had not been sent by the end
    held_back: int = 0  # calls that were sent late because every caller was busy
    unfinished: int = 0
    bench_cores: float = 0
    is_complete: bool = False
    causes: Counter[tuple[str, str]] = field(default_factory=Counter)  # by class and message
    # These four are of the calls that succeeded.
    latencies: array.array[float] = field(default_factory=lambda: array.array("d"))
    spent: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    batch_sizes: Counter[int] = field(default_factory=Counter)
    paths: Counter[str] = field(default_factory=Counter)
    _first_of_kind: dict[str, tuple[str, str]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.settings}, {self.load}" if self.settings else str(self.load)

    def add(self, latency: float, late: float, timing: Mapping[str, float]) -> None:
        """`timing` is the client's. `late` is the part of `latency` before the call was made."""
        self.latencies.append(latency)
        self.spent["late"] += late
        rest = latency - late
        for part in _TIMED_PARTS:
            self.spent[part] += timing.get(part, 0)
            rest -= timing.get(part, 0)
        self.spent["transfer" if "forward" in timing else "unknown"] += rest
        if "batch_size" in timing:
            self.batch_sizes[int(timing["batch_size"])] += 1
        path = "direct" if timing["direct"] else "grpc"
        self.paths[f"{path}+shm" if timing["shared_memory"] else path] += 1

    def add_error(self, error: Exception) -> None:
        cause = type(error).__name__, printable(with_flags(str(error)[:_MAX_MESSAGE_CHARS]))
        kind = re.sub(r"\d+", "", str(cause))  # numbers differ from call to call
        if len(self._first_of_kind) < _MAX_CAUSES:
            self._first_of_kind.setdefault(kind, cause)
        self.causes[self._first_of_kind.get(kind, ("other", "errors of other kinds"))] += 1

    @property
    def calls(self) -> int:
        return len(self.latencies)

    @property
    def errors(self) -> int:
        return sum(self.causes.values())

    @property
    def calls_per_second(self) -> float:
        return self.calls / self.seconds

    @functools.cached_property
    def latency_ms(self) -> dict[str, float]:
        if not self.calls:
            return {}
        ms = np.array(self.latencies) * 1000
        # No interpolation, so that the p99 of a short run is its slowest call.
        found = {f"p{n}": np.percentile(ms, n, method="inverted_cdf") for n in (50, 90, 99)}
        found |= {"mean": ms.mean(), "max": ms.max()}
        return {name: float(value) for name, value in found.items()}

    @property
    def time_ms(self) -> dict[str, float]:
        """The parts of the mean latency."""
        return {part: 1000 * spent / self.calls for part, spent in self.spent.items() if spent > 0}

    @functools.cached_property
    def kept_up(self) -> bool:
        """Whether calls were made, and ended, as fast as they came due."""
        if self.load.rate is None:
            return True
        if self.calls >= _CALLS_FOR_TREND:
            # The fastest call of each quarter shows the backlog then, and one slow call cannot
            # distort it. The first is left out, as even a queue that levels off grows from empty.
            fastest = [part.min() for part in np.array_split(np.array(self.latencies), 4)]
            if np.diff(fastest[1:]).min() > _GROWTH_SHARE * self.seconds / 4:
                return False
        ended = self.calls + self.errors
        is_fast = ended >= _KEPT_UP_SHARE * self.load.rate * self.seconds
        return self.unsent <= _UNSENT_SHARE * ended and (is_fast or not self.is_complete)

    @property
    def bottleneck(self) -> str | None:
        """How bench itself limited the figures, if it did: "cpu", "callers" or "timing"."""
        if self.bench_cores >= _FULL_CORE:
            return "cpu"
        late = self.spent["late"]
        total = sum(self.spent.values())
        if late <= _LATE_SHARE * total:
            return None
        if self.held_back < _LATE_SHARE * self.calls:
            return "timing"
        # More callers would only lengthen a queue that the server has already.
        has_no_queue = self.spent["forward"] and self.spent["queue"] < _LATE_SHARE * (total - late)
        return "callers" if has_no_queue else None

    def against(self, budget_ms: float) -> str:
        """The word "met", or else why not."""
        if not self.is_complete:
            return "cut short"
        if self.unfinished:
            return "no answer"
        if self.errors:
            return "errors"
        if not self.kept_up:
            return "fell behind"
        return "met" if self.calls and self.latency_ms["p99"] <= budget_ms else "missed"

    def meets(self, budget_ms: float) -> bool:
        return self.against(budget_ms) == "met"


def within_budget(results: Iterable[Result], budget_ms: float) -> dict[Result, list[Result]]:
    """For each load that met the budget every time, its last result and all of its results."""
    repeats = defaultdict(list)
    for result in results:
        if result.is_complete:
            repeats[result.settings, result.load].append(result)
    return {runs[-1]: runs for runs in repeats.values() if all(r.meets(budget_ms) for r in runs)}


def best_runs(results: Iterable[Result], budget_ms: float) -> list[Result]:
    """The results of the fastest load within the budget, or of one nearly as fast but cheaper."""
    met = within_budget(results, budget_ms)
    speeds = {
        last: statistics.mean(run.calls_per_second for run in runs)
        for last, runs in met.items()
        if not _is_oversized(last, met)
    }
    if not speeds:
        return []
    close = [last for last in speeds if speeds[last] >= (1 - _NOISE) * max(speeds.values())]
    return met[min(close, key=lambda last: (last.settings or (), -speeds[last]))]


def _is_oversized(result: Result, others: Iterable[Result]) -> bool:
    """Whether every batch would have fitted a smaller batch size, so that any gain is noise.

    The smaller size has to have met the budget under the same load, unless no batch formed at all.
    """
    if result.settings is None or not result.batch_sizes:
        return False
    workers, size = result.settings
    largest = max(result.batch_sizes)
    tried = (o.settings for o in others if o.settings and (o.load == result.load or largest == 1))
    return any(count == workers and largest <= n < size for count, n in tried)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure(value: float) -> str:
    """Three digits or more, with no exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
