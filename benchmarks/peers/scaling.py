"""Time and memory at the usual size and at ten times that: connections, a queue, and a reply."""

from __future__ import annotations

import functools
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

import tensorferry
from benchmarks import running
from benchmarks.page import figure, table
from benchmarks.peers import lineup as rows
from benchmarks.peers import measure, raw, targets
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.plan import Plan
from benchmarks.timing import seconds

_MIB = 2**20
_SETTINGS = {"job_queue_size": 10_000, "max_response_size": 1100 * _MIB}
_SMALL = 1024
_IS_RIGHT = raw.ends_with(measure.request("echo", _SMALL).tobytes())


class Cost(NamedTuple):
    milliseconds: float
    mebibytes: float


def section(lineup: Lineup, plan: Plan) -> bool:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    loads: dict[str, tuple[Callable[[tensorferry.Server, int], Cost], int]] = {
        "Connections": (_connections, 1000),
        "Waiting calls": (_queue, 10_000),
        "MiB in a reply, one host": (functools.partial(_reply, rows.ONE_HOST), 1024),
        "MiB in a reply, TCP": (functools.partial(_reply, rows.TCP), 1024),
    }
    lines = []
    aims = []
    for title, (cost_of, large) in loads.items():
        sizes = large // 10, large
        costs = []
        for size in sizes:
            # A server of its own, as memory that an earlier load has freed would hide this one's.
            with tensorferry.serve(lineup.ramp, engine="native", settings=_SETTINGS) as server:
                _connections(server, 1)
                costs.append(cost_of(server, size))
        times, memory = zip(*costs, strict=True)
        pairs = map("{:,}".format, sizes), map(figure, times), map(figure, memory)
        lines.append([title, *(" and ".join(pair) for pair in pairs)])
        aims.append(targets.of_growth(f"{title}: time", *times))
        aims.append(targets.of_growth(f"{title}: memory", *memory))
    return plan.publish("scaling", table(["What grows", "Sizes", "ms", "MiB"], lines), aims)


def _connections(server: tensorferry.Server, count: int) -> Cost:
    """The time for a call on each connection while all keep calling, and the front's memory."""
    protocol = raw.direct(server, "ramp")
    requests = [protocol.request(measure.request("reply", _SMALL))]
    front = [running.front(server)]
    before = _memory(front)
    with raw.connected(protocol, count, _SMALL) as callers:
        times = callers.run(requests, _IS_RIGHT, calls=20 * count)
        return Cost(statistics.median(times) * 1e3, _memory(front) - before)


def _queue(server: tensorferry.Server, count: int) -> Cost:
    """The time to answer the calls that have come while the worker stood still."""
    protocol = raw.direct(server, "ramp")
    requests = [protocol.request(measure.request("echo", _SMALL))]
    front = running.front(server)
    [worker] = running.workers(server, "ramp")
    before = _memory([front])
    memory = started = 0.0

    def release() -> None:
        nonlocal memory, started
        while front.cpu_percent(0.2) > 5:  # it is still reading calls
            pass
        memory = _memory([front]) - before
        started = time.perf_counter()
        worker.resume()

    with raw.connected(protocol, count, _SMALL) as callers:
        worker.suspend()
        callers.run(requests, _IS_RIGHT, calls=count, once_all_wait=release)
        return Cost((time.perf_counter() - started) * 1e3, memory)


def _reply(name: str, server: tensorferry.Server, mebibytes: int) -> Cost:
    """The peak memory is that of the caller and the server, with the model's own tensor."""
    size = mebibytes * _MIB
    processes = [psutil.Process(), *running.processes(server)]
    before = peak = _memory(processes)
    options = rows.CLIENT_OPTIONS[name] | {"max_reply_bytes": 2 * size, "timeout": 300}
    with server.client(**options) as client, ThreadPoolExecutor(1) as pool:
        call = functools.partial(client.predict, "ramp", measure.request("reply", size))
        untimed = pool.submit(lambda: [seconds(call) for _ in range(3)])
        while not untimed.done():
            peak = max(peak, _memory(processes))
            time.sleep(0.02)
        untimed.result()
        median = statistics.median(seconds(call) for _ in range(3))
        measure.check(name, call(), size)
    return Cost(median * 1e3, peak - before)


def _memory(processes: list[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / _MIB
