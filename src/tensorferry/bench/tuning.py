"""Starts a server for an archive, and tries batch sizes and numbers of workers on it."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from tensorferry.bench import choice
from tensorferry.bench.load import Meter
from tensorferry.bench.options import Options
from tensorferry.bench.progress import Progress
from tensorferry.bench.report.contents import Report
from tensorferry.bench.requests import examples, workload
from tensorferry.bench.results import Load, Result, Settings, counted, figure
from tensorferry.bench.running import asked_loads
from tensorferry.engines.launch import serve
from tensorferry.engines.machine import usable_cores
from tensorferry.engines.server import Server
from tensorferry.errors import Error, ModelNotFound, Timeout
from tensorferry.files import disk
from tensorferry.files.mar import ArchiveFacts, read_archive

_WORKERS = 1, 2, 4
_BATCH_SIZES = 1, 4, 16
_MAX_CALLERS = 256
_SEARCH_SHARE = 0.85  # of the time. The rest is for measuring the winner again
_DRAIN_S = 2
_MEMORY_MARGIN = 1.25


class _OutOfTime(Exception):
    pass


def tune(path: Path, options: Options, report: Report, progress: Progress) -> None:
    started, archive = time.monotonic(), read_archive(path)
    report.model, report.version, report.is_local = archive.name, archive.version, True
    plan = _plan(archive, options)
    progress.say(
        f"Trying {counted(len(plan), 'setting')} of {archive.name}, for at most "
        f"{options.time_limit:g} s. Ctrl-C ends it with the results so far."
    )
    progress.step("Starting the server ...")
    try:
        server = serve(
            path,
            workers=plan[0].workers,
            batch_size=plan[0].batch_size,
            timeout=options.time_limit,
            install_requirements=options.install_requirements,
        )
    except Timeout as error:
        raise Timeout(f"{error}; raise --time-limit") from None
    try:
        left = max(started + options.time_limit - time.monotonic(), 1)
        with server.client(
            **options.client_options() | {"timeout": min(options.timeout, left)}
        ) as client:
            find = functools.partial(_examples, path)
            report.workload = workload.choose(client, archive.name, options, find)
        _Search(server, archive, plan, options, report, progress).run(started)
    finally:
        progress.step("Stopping the server ...")
        server._abort()  # no caller is waiting, and a call may be hung


def _plan(archive: ArchiveFacts, options: Options) -> list[Settings]:
    """Ordered by batch size first, as changing that reloads every worker."""
    own = archive.config.get("batchSize")
    sizes = options.batch_sizes or {*_BATCH_SIZES, own if type(own) is int and own > 0 else 1}
    workers = options.workers or [count for count in _WORKERS if count <= usable_cores()]
    return [Settings(count, size) for size in sorted(sizes) for count in sorted(workers)]


def _examples(path: Path) -> list[Any]:
    with disk.opened(path) as file:
        return examples.of_archive(file)


class _Search:
    def __init__(
        self,
        server: Server,
        archive: ArchiveFacts,
        plan: list[Settings],
        options: Options,
        report: Report,
        progress: Progress,
    ) -> None:
        assert options.p99 is not None
        self._server, self._archive, self._plan = server, archive, plan
        self._options, self._report, self._progress = options, report, progress
        self._budget_ms = options.p99
        self._meter = Meter(options.seconds, options.warmup, progress, report.results)
        self._served: Settings | None = plan[0]
        self._deadline = self._load_seconds = 0.0

    def run(self, started: float) -> None:
        self._meter.deadline = started + self._options.time_limit
        self._deadline = started + self._options.time_limit * _SEARCH_SHARE
        self._explore()
        self._deadline = self._meter.deadline
        with contextlib.suppress(_OutOfTime):
            self._confirm()

    def _explore(self) -> None:
        left, note = list(self._plan), self._report.notes.append
        while left:
            settings = left.pop(0)
            try:
                results = list(self._sweep(settings)) if self._serve(settings) else []
            except _OutOfTime:
                note(
                    f"the time ran out with {counted(len(left) + 1, 'setting')} to go, from "
                    f"{settings}; raise --time-limit"
                )
                return
            if left and (why := self._reason_to_stop(settings, results)):
                note(f"{why}, so no other settings were tried")
                return
            larger = [other for other in left if other.batch_size > self._plan[0].batch_size]
            if larger and self._runs_alone(settings):
                note("this model's requests do not share a pass, so batching was tried no further")
                left = [other for other in left if other not in larger]

    def _sweep(self, settings: Settings) -> Iterator[Result]:
        """Start with enough callers to keep every worker busy, and lower that to meet the p99."""
        if loads := asked_loads(self._options):
            for load in loads:
                yield (result := self._measure(settings, load))
                if not result.calls:
                    return
            return
        callers, met = min(2 * settings.workers * settings.batch_size, _MAX_CALLERS), 0
        # With no more callers than workers no batch forms, which the smallest batch size covers.
        fewest = 1 if settings.batch_size == self._plan[0].batch_size else 2 * settings.workers
        while met < 2:  # go one step further, as fewer callers are sometimes faster
            yield (result := self._measure(settings, Load(callers)))
            if not result.calls or callers <= fewest:
                return
            met += result.meets(self._budget_ms)
            # By Little's law, with more callers than this even the mean latency is over the budget.
            most = int(result.calls_per_second * self._budget_ms / 1000)
            callers = max(min(callers // 2, most), fewest)

    def _confirm(self) -> None:
        """Measure the winner again, as the best of many noisy results is partly luck."""
        results = self._report.results
        while best := choice.best(results, self._budget_ms):
            if len(choice.repeats_of(best, results)) > 1:
                return
            assert best.settings
            if not self._serve(best.settings):
                return
            self._measure(best.settings, best.load)

    def _reason_to_stop(self, settings: Settings, results: list[Result]) -> str | None:
        if results and not any(result.calls for result in self._report.results):
            return "no call succeeded"
        single = next((r for r in results if r.load == Load(1) and r.calls), None)
        # Batching and more workers only shorten the queue, and a single caller has no queue.
        if single and settings == self._plan[0] and single.latency_ms["p50"] > 2 * self._budget_ms:
            return f"a call takes {figure(single.latency_ms['p50'])} ms even with a single caller"
        return None

    def _runs_alone(self, settings: Settings) -> bool:
        if settings.batch_size == 1 or self._served != settings:
            return False
        return self._status().get("shares_passes") is False

    def _serve(self, settings: Settings) -> bool:
        """Apply the settings to the server. On failure, returns False and adds a note."""
        served, left = self._served, self._time_left()
        if settings == served:
            return True
        if served and not self._has_memory(served, settings):
            self._report.notes.append(f"{settings} was not tried, for lack of free memory")
            return False
        if left < self._load_seconds:
            raise _OutOfTime
        place = f"{self._plan.index(settings) + 1} of {len(self._plan)}"
        self._progress.step(f"Loading {settings} (setting {place}) ...")
        self._served, began = None, time.monotonic()
        try:
            if served is None or served.batch_size != settings.batch_size:
                # Remove the model first, so that there is memory for its new workers.
                with contextlib.suppress(ModelNotFound):
                    self._server.remove(self._archive.name, timeout=_DRAIN_S)
            self._server.deploy(self._archive.path, **settings._asdict(), timeout=left)
        except Error as error:
            self._time_left()
            self._report.notes.append(f"{settings} could not be served: {error}")
            return False
        self._served, self._load_seconds = settings, time.monotonic() - began
        return True

    def _has_memory(self, served: Settings, wanted: Settings) -> bool:
        if wanted.workers <= served.workers:
            return True
        each = self._status().get("memory_bytes", 0) / served.workers
        needed = each * (wanted.workers - served.workers) * _MEMORY_MARGIN
        return bool(needed < psutil.virtual_memory().available)

    def _status(self) -> dict[str, Any]:
        with contextlib.suppress(Error, KeyError):
            return dict(
                self._server.status()[self._archive.name]["versions"][self._archive.version]
            )
        return {}

    def _measure(self, settings: Settings, load: Load) -> Result:
        assert self._report.workload
        self._time_left()
        with self._server.client(**self._options.client_options()) as client:
            send = functools.partial(self._report.workload.send, client)
            result = self._meter.measure(send, load, self._options.timeout, settings)
        if result.unfinished or any(cause.error == "Timeout" for cause in result.causes):
            self._served = None  # a worker may be hung, and would spoil the next figures
        return result

    def _time_left(self) -> float:
        """Raises if another measurement would not fit."""
        left = self._deadline - time.monotonic() - self._meter.warmup - self._meter.seconds
        if left <= 0:
            raise _OutOfTime
        return left
