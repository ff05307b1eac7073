"""Timing that treats the contenders alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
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


def throughput(call: Callable[[int], object], callers: int, duration: float) -> float:
    """Calls a second, from threads that never pause. `call` gets the thread's number."""
    started = time.perf_counter()

    def keep_calling(number: int) -> int:
        count = 0
        while time.perf_counter() < started + duration:
            call(number)
            count += 1
        return count

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(keep_calling, range(callers))) / (time.perf_counter() - started)
