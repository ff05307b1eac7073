import asyncio
import collections
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

import tensorferry
from benchmarks.soak import traffic
from benchmarks.soak.fleet import Fleet
from benchmarks.timing import verdict

CALLS = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
THREADS, TASKS = 12, 4
RETRIES = 8
MAX_SECONDS = 1800
WORKER_KILLS_AT = [0.1, 0.2, 0.3, 0.6, 0.7, 0.8]
REPLICA_KILL_AT = 0.45

outcomes: list[str] = []
samples: dict[str, list[tuple[float, float, int]]] = collections.defaultdict(list)


def keep_calling(client: tensorferry.Client, numbers: Iterator[int]) -> None:
    for number in numbers:
        outcomes.append(traffic.call(client, traffic.Request.numbered(number)))


async def keep_calling_async(
    clients: list[tensorferry.AsyncClient], numbers: Iterator[int]
) -> None:
    async def task(client: tensorferry.AsyncClient) -> None:
        for number in numbers:
            outcomes.append(await traffic.call_async(client, traffic.Request.numbered(number)))

    await asyncio.gather(*(task(clients[n % len(clients)]) for n in range(TASKS)))
    await asyncio.gather(*(client.close() for client in clients))


def run(fleet: Fleet) -> int:
    """Returns how many workers were killed."""
    numbers, kills, due = iter(range(CALLS)), 0, sorted([*WORKER_KILLS_AT, REPLICA_KILL_AT])
    patient: dict[str, Any] = {"token": fleet.key_for, "retries": RETRIES, "timeout": 60}
    # A Unix socket and TCP, and then Predictions with and without shared memory.
    ways = [
        {**patient, "direct": d, "shared_memory": s} for d in (None, False) for s in (None, False)
    ]
    clients = [tensorferry.Client(fleet.addresses, **way) for way in ways]
    twins = [tensorferry.AsyncClient(fleet.addresses, **way) for way in ways]
    end = time.monotonic() + MAX_SECONDS
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(THREADS + 1) as pool:
        for client in clients:
            stack.enter_context(client)
        callers = [
            pool.submit(keep_calling, clients[n % len(clients)], numbers) for n in range(THREADS)
        ]
        callers.append(pool.submit(asyncio.run, keep_calling_async(twins, numbers)))
        try:
            while wait(callers, 0.5).not_done and time.monotonic() < end:
                progress = len(outcomes) / CALLS
                for name, process in fleet.watched.items():
                    samples[name].append((progress, process.memory_info().rss, process.num_fds()))
                if due and progress >= due[0]:
                    if due.pop(0) == REPLICA_KILL_AT:
                        fleet.replace_second_replica()
                    else:
                        kills += fleet.kill_worker(kills % 2)
        finally:
            collections.deque(numbers, maxlen=0)  # leaves the callers nothing more to do
        for caller in callers:
            caller.result()
    return kills


def levels(name: str) -> list[bool]:
    """The median of the run's second quarter against that of its last."""
    early, late = ([s for s in samples[name] if low <= s[0] < low + 0.25] for low in (0.25, 0.75))
    (memory, fds), (memory_later, fds_later) = (
        (statistics.median(s[1] for s in part) / 2**20, statistics.median(s[2] for s in part))
        for part in (early, late)
    )
    return [
        verdict(
            f"{name}'s memory is level",
            f"{memory:.0f} then {memory_later:.0f} MiB",
            memory_later <= 1.15 * memory,
        ),
        verdict(
            f"{name}'s descriptors are level",
            f"{fds:.0f} then {fds_later:.0f}",
            fds_later <= 1.15 * fds,
        ),
    ]


torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Fleet(Path(scratch))) as fleet:
    started = time.monotonic()
    killed = run(fleet)
    print(f"{len(outcomes):,} calls in {time.monotonic() - started:.0f} s")
counts = collections.Counter(outcomes)
print(f"{killed} workers and one replica killed; {dict(counts)}")
results = [verdict("every call was made", f"{len(outcomes):,}", len(outcomes) == CALLS)]
direct = counts["refused directly"] / (CALLS * 0.025)  # the share of calls that raise
results.append(
    verdict("a quarter or more of the calls went direct", f"about {direct:.0%}", direct >= 0.25)
)
results += [
    verdict(f"no call {bad}", str(counts[bad]), not counts[bad])
    for bad in ("wrong", "hung", "lost")
]
sys.exit(not all(results + [level for name in samples for level in levels(name)]))
