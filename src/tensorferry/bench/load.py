"""Makes the calls of one load, from a thread for each caller.

At a fixed rate, call number n is due at n / rate, and its latency counts from then. Counting from
when it was sent would hide the very delays that a slow server causes.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable

from tensorferry.bench.progress import Progress
from tensorferry.bench.results import Load, Result, Settings, counted, label_of
from tensorferry.bench.tally import Tally
from tensorferry.errors import Error

Send = Callable[[int, dict[str, float]], object]  # takes a call's number, and fills in its timing

_POLL_S = 0.2
_PAUSE_AFTER_ERROR_S = 0.01  # or a server that is down would be called in a tight loop
_GRACE_S = 1.0  # a call that is still running this long after its timeout is abandoned


class Meter:
    """Measures one load after another, into `results`, even if Ctrl-C cuts one short."""

    def __init__(
        self, seconds: float, warmup: float, progress: Progress, results: list[Result]
    ) -> None:
        self.seconds, self.warmup = seconds, warmup
        self.deadline = math.inf  # by time.monotonic; calls that outlast it are abandoned
        self._progress, self._results = progress, results

    def measure(
        self, send: Send, load: Load, timeout: float, settings: Settings | None = None
    ) -> Result:
        """Warms up and measures. After each phase, waits up to `timeout` for the last calls."""
        label = label_of(load, settings)
        self._progress.step(f"Measuring {label} ...")
        if self.warmup:
            warmup = _Run(send, load, self.warmup)
            self._run(warmup, timeout, f"{label}, warming up")
            result = warmup.result(settings)
            # The real run would fail in the same way. A single error may be chance.
            if result.unfinished or (not result.calls and result.errors > 1):
                self._results.append(result)
                return result
        run = _Run(send, load, self.seconds)
        try:
            self._run(run, timeout, label)
        finally:
            result = run.result(settings)
            if result.is_complete or result.calls or result.errors:
                self._results.append(result)
        return result

    def _run(self, run: _Run, timeout: float, label: str) -> None:
        extra_seconds = min(timeout, max(self.deadline - time.monotonic() - run.seconds, 0))
        run.run(extra_seconds + _GRACE_S, lambda text: self._progress.show(f"{label}: {text}"))


class _Run:
    def __init__(self, send: Send, load: Load, seconds: float) -> None:
        self._send, self._load, self.seconds = send, load, seconds
        self._numbers = itertools.count()
        self._go, self._over = threading.Event(), threading.Event()
        self._lock, self._tally = threading.Lock(), Tally()
        self._in_flight = self._held_back = 0
        self._start = self._stop = self._first_answer = self._last_answer = time.perf_counter()
        self._cpu_seconds = 0.0
        self._is_complete = False

    def run(self, extra_seconds: float, show: Callable[[str], object]) -> None:
        callers = [
            threading.Thread(target=self._call, daemon=True) for _ in range(self._load.callers)
        ]
        cpu = time.process_time()
        try:
            for caller in callers:
                try:
                    caller.start()
                except RuntimeError:
                    raise Error(f"cannot start {len(callers):,} threads; lower --callers") from None
            cpu, self._start = time.process_time(), time.perf_counter()
            self._go.set()
            limit = self._start + self.seconds + extra_seconds
            while callers and time.perf_counter() < limit:
                callers[-1].join(_POLL_S)
                if callers[-1].is_alive():
                    show(self._state())
                else:
                    callers.pop()
            self._is_complete = True
        finally:
            with self._lock:
                self._over.set()
            self._go.set()
            self._stop, self._cpu_seconds = time.perf_counter(), time.process_time() - cpu

    def result(self, settings: Settings | None) -> Result:
        tally, rate = self._tally, self._load.rate
        calls, elapsed = len(tally.latencies), max(self._stop - self._start, 1e-9)
        seconds, unsent = (self.seconds if self._is_complete else min(self.seconds, elapsed)), 0
        if rate is None:
            seconds = max(seconds, self._last_answer - self._start)
        else:
            due = _due_within(seconds, rate)
            unsent = max(0, due - calls - tally.errors - self._in_flight)
            # Count from the first answer, as even a server that keeps up is one latency behind.
            seconds = max(due / rate, self._last_answer - self._first_answer + 1 / rate)
        return Result(
            load=self._load,
            settings=settings,
            seconds=seconds,
            calls=calls,
            calls_per_second=calls / seconds,
            latency_ms=tally.latency_ms(),
            parts_ms=tally.parts_ms(),
            batch_sizes=dict(sorted(tally.batch_sizes.items())),
            paths=dict(tally.paths.most_common()),
            causes=tally.causes(),
            unsent=unsent,
            held_back=self._held_back,
            has_growing_backlog=tally.has_growing_backlog(seconds),
            unfinished=self._in_flight,
            own_cores=self._cpu_seconds / max(elapsed, min(seconds, self.seconds)),
            is_complete=self._is_complete,
        )

    def _call(self) -> None:
        self._go.wait()
        rate, end = self._load.rate, self._start + self.seconds
        count = math.inf if rate is None else _due_within(self.seconds, rate)
        while (number := next(self._numbers)) < count:
            now = time.perf_counter()
            if now >= end and number >= self._load.callers:  # every caller makes at least one call
                return
            due = now if rate is None else self._start + number / rate
            if due > now:
                self._over.wait(due - now)
            with self._lock:
                if self._over.is_set():
                    return
                self._in_flight += 1
                self._held_back += due < now and number >= self._load.callers
            if not self._call_once(number, None if rate is None else due) and rate is None:
                self._over.wait(_PAUSE_AFTER_ERROR_S)

    def _call_once(self, number: int, due: float | None) -> bool:
        timing: dict[str, float] = {}
        failure, sent = None, time.perf_counter()
        try:
            self._send(number, timing)
        except Exception as error:  # any kind, as a dead thread would lighten the load
            failure = error
        ended, due = time.perf_counter(), sent if due is None else min(due, sent)
        with self._lock:
            if self._over.is_set():
                return False
            self._in_flight -= 1
            if failure is not None:
                self._tally.add_error(failure)
                return False
            if not self._tally.latencies:
                self._first_answer = ended
            self._last_answer = max(self._last_answer, ended)
            self._tally.add(ended - due, sent - due, timing)
        return True

    def _state(self) -> str:
        elapsed = time.perf_counter() - self._start
        if elapsed > self.seconds:
            return f"waiting for {counted(self._in_flight, 'call')}"
        errors = f", {counted(self._tally.errors, 'error')}" if self._tally.errors else ""
        calls = counted(len(self._tally.latencies), "call")
        return f"{elapsed:.1f} of {self.seconds:g} s, {calls}{errors}"


def _due_within(seconds: float, rate: float) -> int:
    """How many calls are due in that time. The first is due at once."""
    return max(1, math.ceil(round(seconds * rate, 6)))
