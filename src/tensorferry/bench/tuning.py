"""Starts a server for an archive, and tries batch sizes and numbers of workers on it."""

from __future__ import annotations

import contextlib
import functools
import time
from dataclasses import dataclass
from typing import Any

import psutil

from tensorferry.bench.load import asked_loads, measure
from tensorferry.bench.options import client_options
from tensorferry.bench.report import Report, say
from tensorferry.bench.results import Load, Result, Settings, best_runs, counted, figure
from tensorferry.bench.workload import Workload, choose
from tensorferry.cgroups import usable_cores
from tensorferry.engines.launch import serve
from tensorferry.engines.server import Server
from tensorferry.errors import Error, ModelNotFound, Timeout
from tensorferry.files.mar import read_archive

_MAX_CALLERS = 256
_CONFIRM_SHARE = 0.15  # of the time is kept for measuring the winner again
_DRAIN_S = 2
_MEMORY_MARGIN = 1.25


class _OutOfTime(Exception):
    pass


def tune(report: Report) -> None:
    options = report.options
    deadline = time.monotonic() + options.time_limit
    archive = read_archive(options.archive)
    report.model = archive.name
    report.version = archive.version
    own = archive.config.get("batchSize")
    sizes = options.batch_sizes or {1, 4, 16, own if type(own) is int and own > 0 else 1}
    workers = options.workers or [count for count in (1, 2, 4) if count <= usable_cores()]
    plan = [Settings(count, size) for size in sorted(sizes) for count in sorted(workers)]
    say(
        f"Trying {counted(len(plan), 'setting')} of {archive.name}, for at most "
        f"{options.time_limit:g} s. Ctrl-C ends it with the results so far."
    )
    try:
        server = serve(
            options.archive,
            workers=plan[0].workers,
            batch_size=plan[0].batch_size,
            timeout=options.time_limit,
            install_requirements=options.install_requirements,
        )
    except Timeout as error:
        raise Timeout(f"{error}; raise --time-limit") from None
    try:
        timeout = min(options.timeout, max(deadline - time.monotonic(), 1))
        with server.client(**client_options(options) | {"timeout": timeout}) as client:
            workload = choose(client, report)
        search = Search(server, workload, report, plan, deadline, served=plan[0])
        search.explore()
        search.confirm()
    finally:
        say("Stopping the server ...")
        server._abort()  # no caller is waiting, and a call may be hung


@dataclass
class Search:
    server: Server
    workload: Workload
    report: Report
    plan: list[Settings]  # the cheapest first
    deadline: float  # by time.monotonic
    served: Settings | None
    reserve: float = 0  # seconds before the deadline in which no measurement starts

    def explore(self) -> None:
        self.reserve = _CONFIRM_SHARE * self.report.options.time_limit
        note = self.report.notes.append
        left = list(self.plan)
        while left:
            settings = left.pop(0)
            try:
                if not self._serve(settings):
                    continue
                self._sweep(settings)
            except _OutOfTime:
                to_go = counted(len(left) + 1, "setting")
                note(f"the time ran out with {to_go} to go, from {settings}; raise --time-limit")
                return
            if left and (why := self._reason_to_stop()):
                note(f"{why}, so no other settings were tried")
                return
            larger = [other for other in left if other.batch_size > self.plan[0].batch_size]
            if larger and settings.batch_size > 1 and self._status().get("shares_passes") is False:
                note("this model's requests do not share a pass, so batching was tried no further")
                left = [other for other in left if other not in larger]

    def confirm(self) -> None:
        """Measure the winner again, as the best of many noisy results is partly luck."""
        self.reserve = 0
        with contextlib.suppress(_OutOfTime):
            while len(runs := best_runs(self.report.results, self.report.options.p99)) == 1:
                [best] = runs
                if not best.settings or not self._serve(best.settings):
                    return
                self._measure(best.settings, best.load)

    def _sweep(self, settings: Settings) -> None:
        """Start with enough callers to keep every worker busy, and lower that to meet the p99."""
        if loads := asked_loads(self.report.options):
            for load in loads:
                if not self._measure(settings, load).calls:
                    break
            return
        budget_ms = self.report.options.p99
        callers = min(2 * settings.workers * settings.batch_size, _MAX_CALLERS)
        # With no more callers than workers no batch forms, which the smallest batch size covers.
        fewest = 1 if settings.batch_size == self.plan[0].batch_size else 2 * settings.workers
        met = 0
        while met < 2:  # go one step further, as fewer callers are sometimes faster
            result = self._measure(settings, Load(callers))
            if not result.calls or callers <= fewest:
                return
            met += result.meets(budget_ms)
            # By Little's law, with more callers than this even the mean latency is over the budget.
            most = int(result.calls_per_second * budget_ms / 1000)
            callers = max(min(callers // 2, most), fewest)

    def _reason_to_stop(self) -> str | None:
        answered = [result for result in self.report.results if result.calls]
        # Batching and more workers only shorten the queue, and a single caller has no queue.
        for result in answered:
            is_single = result.settings == self.plan[0] and result.load == Load(1)
            if is_single and (ms := result.latency_ms["p50"]) > 2 * self.report.options.p99:
                return f"a call takes {figure(ms)} ms even with a single caller"
        return None if answered else "no call succeeded"

    def _serve(self, settings: Settings) -> bool:
        """Load the model anew with these settings. On failure, returns False and adds a note."""
        left = self._time_left()
        if settings == self.served:
            return True
        if self.served and settings.workers > self.served.workers:
            each = self._status().get("memory_bytes", 0) / self.served.workers
            needed = each * (settings.workers - self.served.workers) * _MEMORY_MARGIN
            if needed >= psutil.virtual_memory().available:
                self.report.notes.append(f"{settings} was not tried, for lack of free memory")
                return False
        say(f"Loading {settings} (setting {self.plan.index(settings) + 1} of {len(self.plan)}) ...")
        self.served = None
        try:
            with contextlib.suppress(ModelNotFound):  # first, to free memory for the new workers
                self.server.remove(self.report.model, timeout=_DRAIN_S)
            self.server.deploy(self.report.options.archive, **settings._asdict(), timeout=left)
        except Error as error:
            self._time_left()
            self.report.notes.append(f"{settings} could not be served: {error}")
            return False
        self.served = settings
        return True

    def _status(self) -> dict[str, Any]:
        with contextlib.suppress(Error, KeyError):
            return dict(self.server.status()[self.report.model]["versions"][self.report.version])
        return {}

    def _measure(self, settings: Settings, load: Load) -> Result:
        self._time_left()
        with self.server.client(**client_options(self.report.options)) as client:
            send = functools.partial(self.workload.send, client)
            result = measure(self.report, send, load, settings, self.deadline)
        if result.unfinished or any(error == "Timeout" for error, _ in result.causes):
            self.served = None  # a worker may be hung, and would spoil the next figures
        return result

    def _time_left(self) -> float:
        """Raises if another measurement would not fit."""
        needed = self.report.options.warmup + self.report.options.seconds + self.reserve
        if (left := self.deadline - time.monotonic() - needed) <= 0:
            raise _OutOfTime
        return float(left)
