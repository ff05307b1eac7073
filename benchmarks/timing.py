"""Timing that treats the contenders alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Times(NamedTuple):
    """In milliseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Times":
        ordered = sorted(seconds)
        return cls(statistics.median(ordered) * 1e3, ordered[int(0.99 * len(ordered))] * 1e3)


def race(
    contenders: Mapping[str, Callable[[], object]], calls: Mapping[str, int], rounds: int
) -> dict[str, Times]:
    """Time each one's `calls` in each round, in shuffled turns, so that drift falls on all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name] += (seconds(contenders[name]) for _ in range(calls[name]))
    return {name: Times.of(taken) for name, taken in samples.items()}


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def verdict(claim: str, figure: str, met: bool) -> bool:
    print(f"{'met   ' if met else 'MISSED'}  {claim}: {figure}")
    return met
