"""Makes the calls of a load, from a thread for each caller.

At a fixed rate, call number n is due at n / rate, and its latency counts from then. Counting from
when it was sent would hide the very delays that a slow server causes.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable

from tensorferry.bench.options import Options
from tensorferry.bench.report import Report, say
from tensorferry.bench.results import Load, Result, Settings
from tensorferry.errors import Error

Send = Callable[[int, dict[str, float]], object]  # takes a call's number, and fills in its timing

_IN_FLIGHT = 64  # at a fixed rate. A server's queue takes 100 by default
_POLL_S = 0.2  # a join without a limit cannot be interrupted on Windows
_PAUSE_AFTER_ERROR_S = 0.01  # or a server that is down would be called in a tight loop
_GRACE_S = 1.0  # a call that is still running this long after its timeout is abandoned


def asked_loads(options: Options) -> list[Load]:
    """The loads that --rate or --callers ask for. Empty if neither was given."""
    if options.rate:
        [callers] = options.callers or [_IN_FLIGHT]
        return [Load(callers, rate) for rate in options.rate]
    return [Load(callers) for callers in options.callers or ()]


def measure(
    report: Report,
    send: Send,
    load: Load,
    settings: Settings | None = None,
    deadline: float = math.inf,
) -> Result:
    """Warms up, measures, and adds the result to the report, even if Ctrl-C cuts it short.

    Calls that outlast the `deadline`, by `time.monotonic`, are abandoned.
    """
    options = report.options
    result = Result(load, settings)
    say(f"Measuring {result} ...")
    if options.warmup:
        warmup = Result(load, settings)
        _Run(send, warmup, options.warmup).run(options.timeout, deadline)
        # The real run would fail in the same way. A single error may be chance.
        if warmup.unfinished or (not warmup.calls and warmup.errors > 1):
            report.results.append(warmup)
            return warmup
    try:
        _Run(send, result, options.seconds).run(options.timeout, deadline)
    finally:
        if result.is_complete or result.calls or result.errors:
            report.results.append(result)
    return result


class _Run:
    """Applies a result's load for some seconds, and fills in the result."""

    def __init__(self, send: Send, result: Result, seconds: float) -> None:
        self._send = send
        self._result = result
        self._seconds = seconds
        self._callers, self._rate = result.load
        self._numbers = itertools.count()
        self._go = threading.Event()
        self._over = threading.Event()
        self._lock = threading.Lock()  # over the result
        self._start = self._first_answer = self._last_answer = time.perf_counter()

    def run(self, timeout: float, deadline: float) -> None:
        callers = [threading.Thread(target=self._call, daemon=True) for _ in range(self._callers)]
        cpu = time.process_time()
        try:
            for caller in callers:
                try:
                    caller.start()
                except RuntimeError:
                    raise Error(f"cannot start {len(callers):,} threads; lower --callers") from None
            end = time.monotonic() + self._seconds
            limit = min(end + timeout, max(deadline, end)) + _GRACE_S
            cpu = time.process_time()
            self._start = time.perf_counter()
            self._go.set()
            for caller in callers:
                while caller.is_alive() and time.monotonic() < limit:
                    caller.join(_POLL_S)
            self._result.is_complete = True
        finally:
            with self._lock:
                self._over.set()
            self._go.set()
            self._finish(time.process_time() - cpu)

    def _finish(self, cpu_seconds: float) -> None:
        result = self._result
        elapsed = max(time.perf_counter() - self._start, 1e-9)
        seconds = self._seconds if result.is_complete else min(self._seconds, elapsed)
        if self._rate is None:
            result.seconds = max(seconds, self._last_answer - self._start)
        else:
            due = _due_within(seconds, self._rate)
            result.unsent = max(0, due - result.calls - result.errors - result.unfinished)
            # Count from the first answer, as even a server that keeps up is one latency behind.
            answering = self._last_answer - self._first_answer + 1 / self._rate
            result.seconds = max(due / self._rate, answering)
        result.bench_cores = cpu_seconds / max(elapsed, min(result.seconds, self._seconds))

    def _call(self) -> None:
        self._go.wait()
        rate = self._rate
        count = math.inf if rate is None else _due_within(self._seconds, rate)
        while (number := next(self._numbers)) < count:
            now = time.perf_counter()
            is_first = number < self._callers
            if now >= self._start + self._seconds and not is_first:
                return
            due = now if rate is None else self._start + number / rate
            if due > now:
                self._over.wait(due - now)
            with self._lock:
                if self._over.is_set():
                    return
                self._result.unfinished += 1
                self._result.held_back += due < now and not is_first
            if not self._call_once(number, math.inf if rate is None else due) and rate is None:
                self._over.wait(_PAUSE_AFTER_ERROR_S)

    def _call_once(self, number: int, due: float) -> bool:
        timing: dict[str, float] = {}
        failure = None
        sent = time.perf_counter()
        try:
            self._send(number, timing)
        except Exception as error:  # any kind, as a dead thread would lighten the load
            failure = error
        ended = time.perf_counter()
        began = min(due, sent)
        with self._lock:
            if self._over.is_set():
                return False
            self._result.unfinished -= 1
            if failure is not None:
                self._result.add_error(failure)
                return False
            if not self._result.calls:
                self._first_answer = ended
            self._last_answer = max(self._last_answer, ended)
            self._result.add(ended - began, sent - began, timing)
        return True


def _due_within(seconds: float, rate: float) -> int:
    """How many calls are due in that time. The first is due at once."""
    return max(1, math.ceil(round(seconds * rate, 6)))
