"""Usage: python -m benchmarks.soak [CALLS]"""

import asyncio
import contextlib
import ctypes
import itertools
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks.page import Target, table, write_section
from benchmarks.soak.callers import FAILURES, Callers
from benchmarks.soak.fleet import Fleet

CALLS = 1_000_000
THREADS = 8
TASKS = 4
CALLS_FOR_A_FAULT = 12_000
MAX_SECONDS = 1800
MAX_GROWTH = 1.15

FAULTS = [
    Fleet.kill_worker,
    Fleet.deploy,
    Fleet.pause_worker,
    Fleet.scale,
    Fleet.freeze_worker,
    Fleet.roll_back,
    Fleet.pause_front,
]
REPLICA_FAULTS = [Fleet.restart_replica, Fleet.kill_replica]  # once each, as they take seconds

_LIBC = ctypes.CDLL(None)


class Sample(NamedTuple):
    progress: float
    mib: float
    descriptors: float

    @classmethod
    def of(cls, process: psutil.Process, progress: float) -> "Sample":
        """The pages of libraries are left out, as they would make a leak look small."""
        status = Path(f"/proc/{process.pid}/status").read_text()
        kib = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
        return cls(progress, kib / 1024, process.num_fds())

    @classmethod
    def of_quarter(cls, samples: list["Sample"], start: float) -> "Sample":
        inside = [sample for sample in samples if start <= sample.progress < start + 0.25]
        return cls(*map(statistics.median, zip(*(inside or samples[-1:]), strict=True)))


class Soak:
    def __init__(self, fleet: Fleet, done: threading.Event, calls: int) -> None:
        self._fleet = fleet
        self._done = done
        self._calls = calls
        self._callers = Callers(fleet, calls)
        self._processes = fleet.count_processes()
        self._samples: dict[str, list[Sample]] = {name: [] for name in fleet.watched}
        self._faults: list[Callable[[Fleet], None]] = []  # those that began under load
        self._seconds = 0.0

    def run(self) -> None:
        callers = self._callers
        started = time.monotonic()
        with contextlib.closing(callers), ThreadPoolExecutor(THREADS + 2) as pool:
            calling = [pool.submit(callers.run_thread) for _ in range(THREADS)]
            calling.append(pool.submit(asyncio.run, callers.run_tasks(TASKS)))
            faults = pool.submit(self._cause_faults)
            try:
                while self._seconds < MAX_SECONDS and wait(calling, 1, FIRST_EXCEPTION).not_done:
                    self._seconds = time.monotonic() - started
                    for future in [*calling, faults]:
                        if future.done():
                            future.result()
                    _LIBC.malloc_trim(0)  # or freed memory would count as the callers'
                    for name, process in self._fleet.watched.items():
                        self._samples[name].append(Sample.of(process, callers.made / self._calls))
            finally:
                callers.stop()
                self._done.set()
            for future in [*calling, faults]:
                future.result()

    def report(self) -> bool:
        made = self._callers.made
        outcomes = self._callers.outcomes
        kinds = len(set(self._faults))
        all_kinds = len(FAULTS + REPLICA_FAULTS)
        extra = self._fleet.count_processes() - self._processes
        targets = [
            Target("every call was made", f"{made:,}", made == self._calls),
            Target("every kind of fault happened", f"{kinds} of {all_kinds}", kinds == all_kinds),
            Target("the server has as many processes as at first", f"{extra:+}", not extra),
            *(
                Target(f"no call {bad}", f"{outcomes[bad]:,}", not outcomes[bad])
                for bad in FAILURES
            ),
        ]
        rows = []
        for name, samples in self._samples.items():
            early, late = (Sample.of_quarter(samples, start) for start in (0.25, 0.75))
            row = [name]
            for what, first, last in zip(("MiB", "descriptors"), early[1:], late[1:], strict=True):
                row.append(f"{first:,.0f}, then {last:,.0f}")
                targets.append(Target(f"{name}: level {what}", row[-1], last <= MAX_GROWTH * first))
            rows.append(row)
        print(dict(self._callers.ways))
        summary = (
            f"{made:,} calls took {self._seconds:,.0f} s, under {len(self._faults)} faults and "
            f"changes. {outcomes['answered']:,} got the right answer, and\n"
            f"{outcomes['refused']:,} bad requests the right error. {outcomes['cancelled']:,} were "
            f"cancelled by their callers. {outcomes['killed']:,} failed during a\n"
            "kill, and were calls without retries or streams that had begun."
        )
        header = ["Process", "Memory without libraries, MiB", "File descriptors"]
        return write_section("soak", f"{summary}\n\n{table(header, rows)}", targets)

    def _cause_faults(self) -> None:
        """One at a time, spread evenly over the calls."""
        count = max(len(FAULTS), self._calls // CALLS_FOR_A_FAULT)
        faults = list(itertools.islice(itertools.cycle(FAULTS), count))
        faults[count // 2 : count // 2] = REPLICA_FAULTS
        for index, fault in enumerate(faults):
            while self._callers.made < self._calls * (index + 0.5) / (len(faults) + 1):
                if self._done.wait(0.05):
                    return
            if self._done.is_set():
                return
            print(f"After {self._callers.made:,} calls: {fault.__name__}", flush=True)
            self._faults.append(fault)
            fault(self._fleet)


def main(calls: int) -> bool:
    torch.set_num_threads(1)
    done = threading.Event()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Fleet(Path(scratch), done)) as fleet,
    ):
        soak = Soak(fleet, done, calls)
        soak.run()
        return soak.report()


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else CALLS))
