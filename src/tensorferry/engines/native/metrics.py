"""Counts calls, for Prometheus and for `tensorferry status`."""

from __future__ import annotations

import bisect
import collections
import itertools
import re
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest

from tensorferry.engines.native.jobs import Job
from tensorferry.protocol.calls import Failure
from tensorferry.protocol.clocks import BUCKETS, STAGES
from tensorferry.protocol.failures import HTTP_STATUS

RECENT_S = 60

_CODES = {status: kind.__name__ for kind, status in HTTP_STATUS.items()}
_STATUSES = {name: status for status, name in _CODES.items()}
_HISTOGRAMS = ("request_seconds", "queue_seconds")
_PATHS = ("direct", "grpc", "stream", "http")
# Each counter's label, and the label's values that are reported as 0 from the start.
_COUNTERS = {
    "requests": ("Outcome", ["answered", "failed", "abandoned"]),
    "errors": ("Code", list(_STATUSES)),
    "seconds": ("Stage", STAGES),
    "bytes": ("Direction", ["in", "out"]),
    "batched_requests": ("BatchSize", [1]),
}
# TorchServe's counters for each version: which of ours each adds up, and in what unit.
_AS_TORCHSERVE: dict[str, tuple[str, Sequence[str], float]] = {
    "ts_inference_requests_total": ("requests", ("answered", "failed", "abandoned"), 1),
    "ts_inference_latency_microseconds": ("request_seconds", _PATHS, 1e6),
    "ts_queue_latency_microseconds": ("queue_seconds", _PATHS, 1e6),
}
_HANDLER_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_MAX_HANDLER_SERIES = 10_000

Sums = collections.Counter[tuple[Any, ...]]


class Tally:
    """The calls to one version."""

    def __init__(self, handler_metrics: _HandlerMetrics) -> None:
        self._sums: dict[tuple[Any, ...], float] = collections.defaultdict(int)
        self._answers: list[tuple[Job, int, int, Sequence[Any] | None, float]] = []
        self.add_handler_metrics = handler_metrics.add
        self._earlier: collections.deque[tuple[float, Mapping[Any, float]]] = collections.deque()

    @property
    def sums(self) -> Mapping[tuple[Any, ...], float]:
        """Each counter, by its name and its labels' values."""
        for answer in self._answers:
            self._add(*answer)
        self._answers.clear()
        return self._sums

    def count(
        self, job: Job, body: Any, status: int, counts: Sequence[Any] | None, now: float
    ) -> None:
        """`counts` are a TensorHandler's own. Adding up many at once is several times faster."""
        self._answers.append((job, body if type(body) is int else len(body), status, counts, now))

    def count_failure(self, job: Job, failure: Failure) -> None:
        self.count_refusal(failure)
        self._count_times(job, time.monotonic())

    def count_refusal(self, failure: Failure) -> None:
        self._count_outcome(_code_of(failure.status))

    def count_abandoned(self, job: Job) -> None:
        self._count_outcome("abandoned")
        self._count_times(job, time.monotonic())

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
        seconds, queue = (_buckets(sums, name, _PATHS) for name in _HISTOGRAMS)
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

    def _add(
        self, job: Job, sent: int, status: int, counts: Sequence[Any] | None, now: float
    ) -> None:
        sums = self._sums
        if counts is None:
            outcome = "answered" if status < 400 else _code_of(status)
            received = job.size
        else:
            outcome, received, sent, batch_size, decode, forward, encode = counts
            if outcome == "probe":
                return
            sums["seconds", "decode"] += decode
            sums["seconds", "encode"] += encode
            if batch_size:
                sums["seconds", "forward"] += forward / batch_size
                sums["batched_requests", batch_size] += 1
        sums["bytes", "in"] += received
        sums["bytes", "out"] += sent
        self._count_outcome(outcome)
        self._count_times(job, now)

    def _count_outcome(self, outcome: str) -> None:
        if outcome in _STATUSES:
            self._sums["errors", outcome] += 1
            outcome = "failed"
        self._sums["requests", outcome] += 1

    def _count_times(self, job: Job, now: float) -> None:
        sums = self._sums
        path = "stream" if job.is_stream else job.path
        total = now - job.queued_at
        queued = (job.started_at or now) - job.queued_at
        sums["request_seconds", path, bisect.bisect_left(BUCKETS, total)] += 1
        sums["request_seconds", path] += total
        sums["queue_seconds", path, bisect.bisect_left(BUCKETS, queued)] += 1
        sums["queue_seconds", path] += queued


class Metrics:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], Tally] = {}  # a removed version's stays
        self._of_handlers = _HandlerMetrics()
        self._host = socket.gethostname()

    def tally(self, name: str, version: str) -> Tally:
        return self._tallies.setdefault((name, version), Tally(self._of_handlers))

    def text(self, names: Sequence[str] = ()) -> bytes:
        """All the metrics, or only those with these names."""
        registry = CollectorRegistry(auto_describe=bool(names))
        registry.register(self)
        return generate_latest(registry.restricted_registry(names) if names else registry)

    def collect(self) -> Iterator[Metric]:
        by_model: dict[str, Sums] = collections.defaultdict(collections.Counter)
        for (name, _), tally in self._tallies.items():
            by_model[name].update(tally.sums)
        for counter, (label, always) in _COUNTERS.items():
            metric = Metric(f"tensorferry_{counter}", f"By {label}", "counter")
            for name, sums in by_model.items():
                for value in dict.fromkeys([*always, *(k[1] for k in sums if k[0] == counter)]):
                    labels = {"ModelName": name, label: str(value), "Hostname": self._host}
                    metric.add_sample(f"{metric.name}_total", labels, sums[counter, value])
            yield metric
        yield from map(self._histogram, _HISTOGRAMS)
        yield from self._as_torchserve(sum(by_model.values(), collections.Counter()))
        yield from self._of_handlers.collect(self._host)

    def _histogram(self, histogram: str) -> Metric:
        metric = Metric(f"tensorferry_{histogram}", "By how the call came", "histogram")
        for ((name, version), tally), path in itertools.product(self._tallies.items(), _PATHS):
            if path == "grpc" or (histogram, path) in tally.sums:
                labels = {"ModelName": name, "ModelVersion": version, "Path": path}
                counts = _buckets(tally.sums, histogram, [path])
                total = tally.sums.get((histogram, path), 0)
                _add_histogram(metric, labels | {"Hostname": self._host}, BUCKETS, counts, total)
        return metric

    def _as_torchserve(self, everything: Sums) -> Iterator[Metric]:
        """TorchServe's own counters. They have no type here, or `_total` would be added."""
        by_class = collections.Counter({2: everything["requests", "answered"]})
        for code, status in _STATUSES.items():
            by_class[status // 100] += everything["errors", code]
        for digit, count in by_class.items():
            metric = Metric(f"Requests{digit}XX", "Calls to all models", "unknown")
            metric.add_sample(metric.name, {"Level": "Host", "Hostname": self._host}, count)
            yield metric
        for metric_name, (counter, values, scale) in _AS_TORCHSERVE.items():
            metric = Metric(metric_name, "Summed over a version's calls", "unknown")
            for (name, version), tally in self._tallies.items():
                labels = {"model_name": name, "model_version": version, "hostname": self._host}
                total = sum([tally.sums.get((counter, value), 0) for value in values])
                metric.add_sample(metric_name, labels, scale * total)
            yield metric


class _HandlerMetrics:
    """What handlers record through `context.metrics`."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[str, str]] = {}  # each metric's type and unit, by its name
        self._series: dict[tuple[str, str], list[float]] = {}  # the value, then any buckets

    def add(self, records: Iterable[tuple[str, str, str, str, float]]) -> None:
        for name, kind, unit, labels, value in records:
            if (series := self._series.get((name, labels))) is None:
                if len(self._series) >= _MAX_HANDLER_SERIES:
                    continue
                series = self._series[name, labels] = [0] * (len(_HANDLER_BUCKETS) + 2)
                self._kinds.setdefault(name, (kind, unit))
            series[0] = value if kind == "gauge" else series[0] + value
            if kind == "histogram":
                series[1 + bisect.bisect_left(_HANDLER_BUCKETS, value)] += 1

    def collect(self, host: str) -> Iterable[Metric]:
        metrics = {
            name: Metric(_valid_name(name), f"In {unit}", "unknown" if kind == "counter" else kind)
            for name, (kind, unit) in self._kinds.items()
        }
        for (name, text), (value, *counts) in self._series.items():
            pairs = (pair.partition(":") for pair in text.split(",") if pair)
            labels = {_valid_name(label): given for label, _, given in pairs} | {"Hostname": host}
            if (metric := metrics[name]).type == "histogram":
                _add_histogram(metric, labels, _HANDLER_BUCKETS, counts, value)
            else:
                metric.add_sample(metric.name, labels, value)
        return metrics.values()


def _valid_name(name: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def _code_of(status: int) -> str:
    return _CODES.get(status) or _CODES[400 if status < 500 else 500]


def _buckets(sums: Mapping[Any, float], histogram: str, paths: Sequence[str]) -> list[float]:
    indices = range(len(BUCKETS) + 1)
    return [sum(sums.get((histogram, path, index), 0) for path in paths) for index in indices]


def _add_histogram(
    metric: Metric,
    labels: dict[str, str],
    bounds: Sequence[float],
    counts: Sequence[float],
    total: float,
) -> None:
    texts = [*(f"{bound:g}" for bound in bounds), "+Inf"]
    for bound, count in zip(texts, itertools.accumulate(counts)):
        metric.add_sample(f"{metric.name}_bucket", {**labels, "le": bound}, count)
    metric.add_sample(f"{metric.name}_count", labels, sum(counts))
    metric.add_sample(f"{metric.name}_sum", labels, total)


def _percentile_ms(counts: Sequence[float], share: float) -> float | None:
    """Interpolates linearly within a histogram's bucket, as Prometheus does."""
    rank = sum(counts) * share
    bounds = (0, *BUCKETS, BUCKETS[-1])
    for index, total in enumerate(itertools.accumulate(counts)):
        if counts[index] and total >= rank:
            low, high = bounds[index : index + 2]
            return round(1000 * (high - (high - low) * (total - rank) / counts[index]), 2)
    return None
