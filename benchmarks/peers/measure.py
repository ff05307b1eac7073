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
from benchmarks import running
from benchmarks.peers.callers import Caller
from benchmarks.timing import Times, race, seconds, throughput

Connect = Callable[[int], AbstractContextManager[Caller]]  # given the largest size in bytes
Work = tuple[str, str]  # "reply" or "echo", and a size's name
Load = tuple[str, int]  # a size's name, and a number of callers

SIZES = {"1 KB": 1024, "348 KB": 348_160, "4 MiB": 2**22, "64 MiB": 2**26}
WORKS = [(kind, size) for kind in ("reply", "echo") for size in SIZES]
LOADS = [(size, callers) for size in ("1 KB", "4 MiB") for callers in (1, 8, 32)]
PAUSE_S = 2.0

_CALLS_IN_A_TURN = {"1 KB": 100, "348 KB": 50, "4 MiB": 15, "64 MiB": 3}
_LATENCY_TURN_S = 0.1
_ROUNDS = 10
_PAUSED_CALLS = 7
_TURN_S = 0.2
_PROFILE_S = 1.0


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
def _checked_calls(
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
            check(name, call(), size)
        yield calls
        for name, call in calls.items():
            check(name, call(), size)


def latency(
    contenders: Mapping[str, Connect],
    work: Work,
    others: Mapping[str, Callable[[], object]] | None = None,
    large_rounds: int = 5,
) -> dict[str, Times]:
    """`others` join the race. At 64 MiB, a round takes seconds, so there are `large_rounds`."""
    rounds = large_rounds if work[1] == "64 MiB" else _ROUNDS
    with _checked_calls(contenders, work) as calls:
        racing = calls | dict(others or {})
        counts = dict.fromkeys(racing, _CALLS_IN_A_TURN[work[1]])
        return race(racing, counts, rounds, _LATENCY_TURN_S)


def paused(contenders: Mapping[str, Connect], work: Work) -> dict[str, float]:
    """The median in ms when each calls once in `PAUSE_S`. Their calls are spread over that time."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    with _checked_calls(contenders, work) as calls:
        for _ in range(1 + _PAUSED_CALLS):
            for name, call in calls.items():
                time.sleep(PAUSE_S / len(calls))
                samples[name].append(seconds(call))
    # The first calls came after less than a whole pause.
    return {name: Times.of(taken[1:]).median for name, taken in samples.items()}


def paths(clients: Mapping[str, tensorferry.Client], work: Work) -> dict[str, tuple[str, str]]:
    """How each client's call travels: straight after another, and then after a pause."""
    x = request(work[0], SIZES[work[1]])

    def path_of(client: tensorferry.Client) -> str:
        timing: dict[str, float] = {}
        client.predict("ramp", x, timing=timing)
        protocol = "direct" if timing["direct"] else "gRPC"
        return f"{protocol} with shared memory" if timing["shared_memory"] else protocol

    steady = {name: [path_of(client) for _ in range(3)][-1] for name, client in clients.items()}
    time.sleep(PAUSE_S)
    return {name: (steady[name], path_of(client)) for name, client in clients.items()}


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


def async_rate(server: tensorferry.Server, options: dict[str, Any], size: int, tasks: int) -> float:
    """As `rates`, from the tasks of one event loop."""
    x = request("reply", size)
    last = size // 4 - 1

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


def processor_time(connect: Connect, work: Work, server: tensorferry.Server) -> list[float]:
    """Milliseconds of CPU for a call: in this process, in the front, and in the workers."""
    front, *rest = running.processes(server)
    groups = [psutil.Process()], [front], rest
    x = request(work[0], SIZES[work[1]])
    with connect(SIZES[work[1]]) as call:
        call(x)
        before = list(map(running.cpu_seconds, groups))
        end = time.perf_counter() + _PROFILE_S
        count = 0
        while time.perf_counter() < end:
            call(x)
            count += 1
        after = map(running.cpu_seconds, groups)
        return [(last - first) / count * 1e3 for first, last in zip(before, after, strict=True)]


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
                figures[name].append(race({key: call}, {key: 5}, 1)[key].median / size)
    return figures
