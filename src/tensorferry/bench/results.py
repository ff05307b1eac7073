"""The loads that bench applies, and the results of measuring them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The parts of a call's time, in order. If a handler reports no timing, all of it is "unknown".
PARTS = ("late", "retries", "queue", "decode", "forward", "encode", "transfer", "unknown")

_KEPT_UP_SHARE = 0.9  # of the rate. One slow call at the end of a short run costs a few percent
_UNSENT_SHARE = 0.01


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

    @property
    def flags(self) -> str:
        return f"--workers {self.workers} --batch-size {self.batch_size}"


class Cause(NamedTuple):
    error: str
    message: str
    calls: int


@dataclass(frozen=True)
class Result:
    """One load, measured. Latencies, batches, paths and parts are of the calls that succeeded."""

    load: Load
    settings: Settings | None  # known only if bench started the server
    seconds: float
    calls: int
    calls_per_second: float
    latency_ms: dict[str, float]  # p50, p90, p99, mean and max; empty if no call succeeded
    parts_ms: dict[str, float]  # means, which add up to the mean latency
    batch_sizes: dict[int, int]  # how many calls were in a pass of each size
    paths: dict[str, int]
    causes: list[Cause]
    unsent: int  # calls that were due, but had not been sent by the end
    held_back: int  # calls that were sent late because every caller was busy
    has_growing_backlog: bool
    unfinished: int
    own_cores: float  # cores that bench itself used during the run
    is_complete: bool

    @property
    def errors(self) -> int:
        return sum(cause.calls for cause in self.causes)

    @property
    def label(self) -> str:
        return label_of(self.load, self.settings)

    @property
    def mean_batch_size(self) -> float | None:
        calls = sum(self.batch_sizes.values())
        return sum(size * n for size, n in self.batch_sizes.items()) / calls if calls else None

    @property
    def kept_up(self) -> bool:
        """Whether calls were made, and ended, as fast as they came due."""
        if self.load.rate is None:
            return True
        if self.has_growing_backlog:
            return False
        ended = self.calls + self.errors
        is_fast = ended >= _KEPT_UP_SHARE * self.load.rate * self.seconds
        return self.unsent <= _UNSENT_SHARE * ended and (is_fast or not self.is_complete)

    def meets(self, budget_ms: float) -> bool:
        is_clean = self.is_complete and self.calls > 0 and not self.errors and not self.unfinished
        return is_clean and self.kept_up and self.latency_ms["p99"] <= budget_ms


def label_of(load: Load, settings: Settings | None) -> str:
    return f"{settings}, {load}" if settings else str(load)


def parts_in(results: Sequence[Result]) -> list[str]:
    return [part for part in PARTS if any(part in result.parts_ms for result in results)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure(value: float) -> str:
    """Three digits or more, with no exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
