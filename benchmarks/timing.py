"""Timing that treats the contenders alike."""

import math
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import NamedTuple

WARMUP_CALLS = 5000  # the JVM compiles for that long


class Times(NamedTuple):
    """In milliseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Times":
        ordered = sorted(seconds)
        return cls(statistics.median(ordered) * 1e3, ordered[int(0.99 * len(ordered))] * 1e3)


def race(
    contenders: Mapping[str, Callable[[], object]],
    calls: Mapping[str, int],
    rounds: int,
    turn_s: float = math.inf,
    untimed: int = 0,
) -> dict[str, Times]:
    """Time each one's `calls` in each round, in shuffled turns, so that drift falls on all.

    A turn starts with `untimed` calls, and ends early once it has taken `turn_s`.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders), rounds):
        for _ in range(untimed):
            contenders[name]()
        end = time.perf_counter() + turn_s
        for _ in range(calls[name]):
            samples[name].append(seconds(contenders[name]))
            if time.perf_counter() > end:
                break
    return {name: Times.of(taken) for name, taken in samples.items()}


def turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(names, len(names))


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def verdict(claim: str, figure: str, met: bool) -> bool:
    print(f"{'met   ' if met else 'MISSED'}  {claim}: {figure}")
    return met


def throughput(
    connect: Callable[[int], AbstractContextManager[Callable[[], object]]],
    callers: int,
    duration: float,
) -> float:
    """Calls a second, from threads that never pause. Each one connects, given its number."""
    marks: list[float] = []
    calls = calls_within(connect, callers, duration, lambda: marks.append(time.perf_counter()))
    return calls / (marks[1] - marks[0])


def calls_within(
    connect: Callable[[int], AbstractContextManager[Callable[[], object]]],
    callers: int,
    duration: float,
    mark: Callable[[], None],
) -> int:
    """`mark` is called before the first call that counts, and after the last."""
    together = threading.Barrier(callers, mark, timeout=60)

    def keep_calling(number: int) -> int:
        with connect(number) as call:
            for _ in range(3):
                call()
            together.wait()
            end = time.perf_counter() + duration
            count = 0
            while time.perf_counter() < end:
                call()
                count += 1
            together.wait()
            return count

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(keep_calling, range(callers)))
