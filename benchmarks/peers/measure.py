"""The measurements, each with the contenders taking turns."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.callers import Caller
from benchmarks.timing import Times, race, throughput

Connect = Callable[[int], AbstractContextManager[Caller]]  # given the largest size in bytes
Work = tuple[str, str]  # "reply" or "echo", and a size's name
Load = tuple[str, int]  # a size's name, and a number of callers

SIZES = {"1 KB": 1024, "348 KB": 348_160, "4 MiB": 2**22, "64 MiB": 2**26}
WORKS = [(kind, size) for kind in ("reply", "echo") for size in SIZES]

_CALLS_IN_A_TURN = {"1 KB": 200, "348 KB": 100, "4 MiB": 50, "64 MiB": 2}
_LATENCY_TURN_S = 0.1
_ROUNDS = 10
_TURN_S = 0.2


def request(kind: str, size: int) -> NDArray[Any]:
    count = size // 4
    return np.array([count], np.int32) if kind == "reply" else np.arange(count, dtype=np.float32)


def check(name: str, result: Any, size: int) -> None:
    if not np.array_equal(np.asarray(result), np.arange(size // 4, dtype=np.float32)):
        sys.exit(f"{name} gave a wrong result of {size} bytes")


def warm_up(connect: Connect, calls: int) -> None:
    small = request("echo", 1024)
    large = request("echo", 2**22)
    with connect(large.nbytes) as call:
        for count in range(calls):
            call(large if count % 100 == 0 else small)


@contextlib.contextmanager
def checked_calls(
    contenders: Mapping[str, Connect], work: Work
) -> Iterator[dict[str, Callable[[], object]]]:
    """Each contender's call. Its result is checked before and after, outside the timing."""
    size = SIZES[work[1]]
    x = request(work[0], size)
    with contextlib.ExitStack() as stack:
        calls: dict[str, Callable[[], object]] = {
            name: functools.partial(stack.enter_context(connect(size)), x)
            for name, connect in contenders.items()
        }
        for name, call in calls.items():
            call()  # which may have to make room for this size
            check(name, call(), size)
        yield calls
        for name, call in calls.items():
            check(name, call(), size)


def latency(
    contenders: Mapping[str, Connect], work: Work, large_rounds: int = 5, is_whole: bool = False
) -> dict[str, Times]:
    """At 64 MiB a round takes seconds, so there are `large_rounds`.

    A p99 needs `is_whole`, which gives all the same number of calls, however slow they are.
    """
    is_large = work[1] == "64 MiB"
    with checked_calls(contenders, work) as calls:
        counts = dict.fromkeys(calls, _CALLS_IN_A_TURN[work[1]])
        turn_s = math.inf if is_whole or is_large else _LATENCY_TURN_S
        # A turn's first call wakes the server, and there are enough of those to decide a p99.
        return race(calls, counts, large_rounds if is_large else _ROUNDS, turn_s, int(not is_large))


def rates(contenders: Mapping[str, Connect], size: int, callers: int) -> dict[str, float]:
    """Replies a second, as the median of three turns."""
    x = request("reply", size)
    last = size // 4 - 1

    @contextlib.contextmanager
    def checked(name: str, number: int) -> Iterator[Callable[[], None]]:
        def call() -> None:
            if np.asarray(caller(x))[last] != last:
                sys.exit(f"{name} gave a wrong result")

        with contenders[name](size) as caller:
            yield call

    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(3):
        for name in contenders:
            turns[name].append(throughput(functools.partial(checked, name), callers, _TURN_S))
    return {name: statistics.median(figures) for name, figures in turns.items()}
