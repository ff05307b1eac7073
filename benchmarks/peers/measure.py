"""The measurements, each with the contenders taking turns."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

import tensorferry
from benchmarks.peers.callers import Caller
from benchmarks.timing import Times, race, throughput

Connect = Callable[[int], AbstractContextManager[Caller]]  # given the largest size in bytes
Work = tuple[str, str]  # "reply" or "echo", and a size's name
Load = tuple[str, int]  # a size's name, and a number of callers

SIZES = {"1 KB": 1024, "348 KB": 348_160, "4 MiB": 2**22, "64 MiB": 2**26}
WORKS = [(kind, size) for kind in ("reply", "echo") for size in SIZES]
LOADS = [(size, callers) for size in ("1 KB", "4 MiB") for callers in (1, 8, 32)]
_TURN_S = 0.7
_CALLS_IN_A_TURN = {"1 KB": 100, "348 KB": 50, "4 MiB": 15, "64 MiB": 3}


def request(kind: str, size: int) -> NDArray[Any]:
    count = size // 4
    return np.array([count], np.int32) if kind == "reply" else np.arange(count, dtype=np.float32)


def check(name: str, result: Any, size: int) -> None:
    if not np.array_equal(np.asarray(result), np.arange(size // 4, dtype=np.float32)):
        sys.exit(f"{name} gave a wrong result of {size} bytes")


def latency(
    contenders: Mapping[str, Connect],
    work: Work,
    others: Mapping[str, Callable[[], object]] | None = None,
    rounds: int = 10,
) -> dict[str, Times]:
    """`others` join the race. Those that parse text are slow, and make one call a round."""
    kind, size = work[0], SIZES[work[1]]
    x = request(kind, size)
    with contextlib.ExitStack() as stack:
        calls: dict[str, Callable[[], object]] = {
            name: functools.partial(stack.enter_context(connect(size)), x)
            for name, connect in contenders.items()
        }
        for name, call in calls.items():
            for _ in range(3):
                check(name, call(), size)
        racing = calls | dict(others or {})
        counts = {name: 1 if "tolist" in name else _CALLS_IN_A_TURN[work[1]] for name in racing}
        times = race(racing, counts, rounds)
        for name, call in calls.items():
            check(name, call(), size)
    return times


def rates(contenders: Mapping[str, Connect], size: int, callers: int) -> dict[str, float]:
    """Replies a second, as the median of three turns."""
    x, last = request("reply", size), size // 4 - 1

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


def async_rate(server: tensorferry.Server, options: dict[str, Any], size: int, tasks: int) -> float:
    """As `rates`, from the tasks of one event loop."""
    x, last = request("reply", size), size // 4 - 1

    async def keep_calling(client: tensorferry.AsyncClient, end: float) -> int:
        count = 0
        while time.perf_counter() < end:
            if np.asarray(await client.predict("ramp", x))[last] != last:
                sys.exit("AsyncClient gave a wrong result")
            count += 1
        return count

    async def turn(client: tensorferry.AsyncClient) -> float:
        start = time.perf_counter()
        counts = await asyncio.gather(
            *(keep_calling(client, start + _TURN_S) for _ in range(tasks))
        )
        return sum(counts) / (time.perf_counter() - start)

    async def turns() -> list[float]:
        key = server.key_file
        async with tensorferry.AsyncClient(server.address, key_file=key, **options) as client:
            return [await turn(client) for _ in range(4)]

    return statistics.median(asyncio.run(turns())[1:])  # the first one connects


def processor_time(
    connect: Connect, work: Work, server: tensorferry.Server, calls: int = 3000
) -> list[float]:
    """Milliseconds of CPU for a call: in this process, in the frontend, and in the workers."""
    caller, launcher = psutil.Process(), psutil.Process(server._process.pid)
    [frontend] = [p for p in launcher.children(recursive=True) if p.name() == "java"]
    groups = [caller], [frontend], frontend.children(recursive=True)

    def spent() -> list[float]:
        return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]

    x = request(work[0], SIZES[work[1]])
    with connect(SIZES[work[1]]) as call:
        before = spent()
        for _ in range(calls):
            call(x)
        return [(end - start) / calls * 1e3 for start, end in zip(before, spent(), strict=True)]


def per_mebibyte(contenders: Mapping[str, Connect], sizes: list[int]) -> dict[str, list[float]]:
    """Milliseconds for each MiB of a reply, at sizes in MiB."""
    figures: dict[str, list[float]] = {}
    for name, connect in contenders.items():
        with connect(0) as caller:
            calls = {str(n): functools.partial(caller, request("reply", n * 2**20)) for n in sizes}
            figures[name] = []
            for size, (key, call) in zip(sizes, calls.items(), strict=True):
                for _ in range(2):
                    check(name, call(), size * 2**20)
                figures[name].append(race({key: call}, {key: 9}, 1)[key].median / size)
    return figures
