"""Counts calls, for Prometheus and for `tensorferry status`."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorferry.engines.native.reporting.records import code_of
from tensorferry.protocol.calls import Failure
from tensorferry.protocol.clocks import BUCKETS
from tensorferry.protocol.failures import HTTP_STATUS

RECENT_S = 60
STATUSES = {kind.__name__: status for kind, status in HTTP_STATUS.items()}
HISTOGRAMS = ("request_seconds", "queue_seconds")
PATHS = ("direct", "grpc", "stream", "http", "model")
HANDLER_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)

_MAX_HANDLER_SERIES = 10_000
_bucket_of = functools.partial(bisect.bisect_left, BUCKETS)

Times = tuple[str, float, float]  # a call's path, its total seconds, and its seconds in the queue


class Metrics:
    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], Tally] = {}  # a removed version's stays
        self.of_handlers = HandlerMetrics()  # of all versions together, as on TorchServe
        self.strays = 0  # HTTP requests with a wrong key, model or path, which no version counts

    def tally(self, name: str, version: str) -> Tally:
        return self.tallies.setdefault((name, version), Tally(self.of_handlers))


class Tally:
    """The calls to one version."""

    def __init__(self, of_handlers: HandlerMetrics) -> None:
        self._sums: dict[tuple[Any, ...], float] = collections.defaultdict(int)
        # By path, outcome and batch size. Adding up many at once is several times faster.
        self._answers: dict[tuple[str, str, int], list[Any]] = collections.defaultdict(list)
        self.of_handler = HandlerMetrics()
        self._of_handlers = of_handlers
        self._earlier: collections.deque[tuple[float, Mapping[Any, float]]] = collections.deque()

    @property
    def sums(self) -> Mapping[tuple[Any, ...], float]:
        """Each counter, by its name and its labels' values."""
        for kind, answers in self._answers.items():
            self._add(*kind, answers)
        self._answers.clear()
        return self._sums

    def count(self, times: Times, counts: Sequence[Any]) -> None:
        """`counts` are as a TensorHandler reports them."""
        path, total, queued = times
        outcome, received, sent, batch_size, decode, forward, encode = counts
        answer = total, queued, received, sent, decode, forward, encode
        self._answers[path, outcome, batch_size].append(answer)

    def count_failure(self, times: Times, failure: Failure) -> None:
        path, total, queued = times
        self.count_refusal(failure)
        self._count_times(path, [total], [queued])

    def count_refusal(self, failure: Failure) -> None:
        self._count_outcome(code_of(failure), 1, failure.status)

    def add_handler_metrics(self, records: Sequence[tuple[str, str, str, str, float]]) -> None:
        self.of_handler.add(records)
        self._of_handlers.add(records)

    def remember(self, now: float) -> None:
        """Keep the sums of once a second, for `recent`."""
        sums = self.sums
        if not self._earlier or now - self._earlier[-1][0] >= 1:
            is_same = self._earlier and self._earlier[-1][1] == sums
            self._earlier.append((now, self._earlier[-1][1] if is_same else dict(sums)))
            while now - self._earlier[0][0] > RECENT_S:
                self._earlier.popleft()

    def recent(self) -> dict[str, Any]:
        """The last minute's calls. Their rate is counted from just before the first of them."""
        now = time.monotonic()
        first = self._earlier[0][1] if self._earlier else {}
        since = max((at for at, sums in self._earlier if sums == first), default=now)
        sums = collections.Counter({key: n - first.get(key, 0) for key, n in self.sums.items()})
        seconds, queue = (buckets(sums, name, PATHS) for name in HISTOGRAMS)
        sizes = {key[1]: count for key, count in sums.items() if key[0] == "batched_requests"}
        ran = sum(sizes.values())
        batched = sum(size * count for size, count in sizes.items())
        return {
            "seconds": RECENT_S,
            "calls": sum(seconds),
            "calls_per_second": round(sum(seconds) / max(now - since, 1), 2),
            "errors": sums["requests", "failed"],
            "mean_batch_size": round(batched / ran, 2) if ran else None,
            "p50_ms": _percentile_ms(seconds, 0.5),
            "p99_ms": _percentile_ms(seconds, 0.99),
            "queue_p99_ms": _percentile_ms(queue, 0.99),
        }

    def _add(self, path: str, outcome: str, batch_size: int, answers: list[Any]) -> None:
        if outcome == "probe":
            return
        sums = self._sums
        totals, queued, received, sent, decode, forward, encode = zip(*answers)
        sums["seconds", "decode"] += sum(decode)
        sums["seconds", "encode"] += sum(encode)
        if batch_size:
            sums["seconds", "forward"] += sum(forward) / batch_size
            sums["batched_requests", batch_size] += len(answers)
        sums["bytes", "in"] += sum(received)
        sums["bytes", "out"] += sum(sent)
        self._count_outcome(outcome, len(answers))
        self._count_times(path, totals, queued)

    def _count_outcome(self, outcome: str, calls: int, status: int = 0) -> None:
        """`status` is the HTTP one, if that may not be the outcome's own."""
        if outcome in STATUSES:
            self._sums["statuses", 4 if (status or STATUSES[outcome]) < 500 else 5] += calls
            self._sums["errors", outcome] += calls
            outcome = "failed"
        self._sums["requests", outcome] += calls

    def _count_times(self, path: str, totals: Sequence[float], queued: Sequence[float]) -> None:
        for name, seconds in zip(HISTOGRAMS, (totals, queued)):
            self._sums[name, path] += sum(seconds)
            for bucket, calls in collections.Counter(map(_bucket_of, seconds)).items():
                self._sums[name, path, bucket] += calls


class Series(NamedTuple):
    """One of a handler's metrics, with one set of labels."""

    name: str
    kind: str
    unit: str
    labels: dict[str, str]
    numbers: list[float]  # the value, then a histogram's count in each bucket


class HandlerMetrics:
    """What handlers record through `context.metrics`."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str, str], Series] = {}

    def add(self, records: Iterable[tuple[str, str, str, str, float]]) -> None:
        for name, kind, unit, labels, value in records:
            if (series := self._series.get((name, kind, labels))) is None:
                if len(self._series) >= _MAX_HANDLER_SERIES:
                    continue
                zeros = [0.0] * (len(HANDLER_BUCKETS) + 2)
                series = Series(name, kind, unit, _labels_in(labels), zeros)
                self._series[name, kind, labels] = series
            numbers = series.numbers
            numbers[0] = value if kind == "gauge" else numbers[0] + value
            if kind == "histogram":
                numbers[1 + bisect.bisect_left(HANDLER_BUCKETS, value)] += 1

    def copy(self) -> list[Series]:
        return [each._replace(numbers=each.numbers.copy()) for each in self._series.values()]


def buckets(sums: Mapping[Any, float], histogram: str, paths: Sequence[str]) -> list[float]:
    indices = range(len(BUCKETS) + 1)
    return [sum(sums.get((histogram, path, index), 0) for path in paths) for index in indices]


def _labels_in(text: str) -> dict[str, str]:
    """TorchServe writes them as Name:value,Name:value, though a value may have commas too."""
    pairs = (pair.partition(":") for pair in re.split(r",(?=[^,:]*:)", text) if pair)
    return {label: value for label, _, value in pairs}


def _percentile_ms(counts: Sequence[float], share: float) -> float | None:
    """Interpolates linearly within a histogram's bucket, as Prometheus does."""
    rank = sum(counts) * share
    bounds = (0, *BUCKETS, BUCKETS[-1])
    for index, total in enumerate(itertools.accumulate(counts)):
        if counts[index] and total >= rank:
            low, high = bounds[index : index + 2]
            return round(1000 * (high - (high - low) * (total - rank) / counts[index]), 2)
    return None
