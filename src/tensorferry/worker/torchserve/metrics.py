"""Counters and histograms for TorchServe's Prometheus endpoint.

A worker reports a metric by printing a line, and printing for each call would cost more than the
call. So metrics are summed here, and printed once a second. TorchServe's own histograms need a line
for each value, so ours are counters with a histogram's names and labels.
"""

from __future__ import annotations

import bisect
import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ts.metrics.metric_type_enum import MetricTypes

from tensorferry.protocol.clocks import BUCKETS, STAGES
from tensorferry.protocol.failures import HTTP_STATUS, reported_kind
from tensorferry.worker.exchange import Exchange

_REPORT_EVERY_S = 1.0

# Each counter's label, and the label's values that are reported as 0 from the start.
_COUNTERS = {
    "requests": ("Outcome", ["answered", "failed", "abandoned"]),
    "errors": ("Code", [kind.__name__ for kind in HTTP_STATUS]),
    "seconds": ("Stage", list(STAGES)),
    "bytes": ("Direction", ["in", "out"]),
    "batched_requests": ("BatchSize", ["1"]),
}
_HISTOGRAMS = ("request_seconds", "queue_seconds")
_HISTOGRAM_LABELS = ["ModelName", "ModelVersion", "Path"]
_BOUNDS = [*(f"{bound:g}" for bound in BUCKETS), "+Inf"]


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * len(_BOUNDS)
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BUCKETS, seconds)] += 1
        self.sum += seconds


class Metrics:
    def __init__(self, context: Any, version: str) -> None:
        self._model = context.model_name
        self._version = version

        def counter(name: str, labels: list[str]) -> Any:
            add = context.metrics.add_metric_to_cache
            return add(f"tensorferry_{name}", "Count", labels, MetricTypes.COUNTER)

        self._counters = {
            name: counter(f"{name}_total", ["ModelName", label])
            for name, (label, _) in _COUNTERS.items()
        }
        for name in _HISTOGRAMS:
            self._counters[f"{name}_bucket"] = counter(f"{name}_bucket", [*_HISTOGRAM_LABELS, "le"])
            for part in (f"{name}_sum", f"{name}_count"):
                self._counters[part] = counter(part, _HISTOGRAM_LABELS)
        self._lock = threading.Lock()
        self._sums: dict[tuple[str, str], float] = defaultdict(float)
        self._histograms: dict[tuple[str, str], _Histogram] = defaultdict(_Histogram)
        # Histograms whose buckets have all been printed.
        self._printed: set[tuple[str, str]] = set()
        self._sums.update({(name, v): 0 for name, (_, values) in _COUNTERS.items() for v in values})
        self._report()
        # If two workers print a new metric at once, the frontend drops one of the lines. Printing
        # zeros first means that no real count is lost.
        for name in _HISTOGRAMS:
            self._print(name, "grpc", _Histogram())

    def count(self, exchanges: Sequence[Exchange], now: float) -> None:
        with self._lock:
            was_idle = not self._sums
            for exchange in exchanges:
                self._count(exchange, now)
            if was_idle and self._sums:
                timer = threading.Timer(_REPORT_EVERY_S, self._report)
                timer.daemon = True
                timer.start()

    def _count(self, exchange: Exchange, now: float) -> None:
        sums = self._sums
        request = exchange.request
        if exchange.answer is not None and request.error is None:
            return
        if request.error is not None:
            sums["requests", "failed"] += 1
            sums["errors", reported_kind(request.error).__name__] += 1
        else:
            sums["requests", "abandoned" if request.abandoned else "answered"] += 1
        sums["seconds", "decode"] += request.seconds["decode"]
        sums["seconds", "encode"] += request.seconds["encode"]
        sums["bytes", "in"] += exchange.request_size
        sums["bytes", "out"] += exchange.reply_size
        if request.batch_size:
            sums["seconds", "forward"] += request.seconds["forward"] / request.batch_size
            sums["batched_requests", str(request.batch_size)] += 1
        queued = exchange.queue_seconds
        self._histograms["request_seconds", exchange.path].add(
            now - exchange.taken_at + (queued or 0)
        )
        if queued is not None:
            self._histograms["queue_seconds", exchange.path].add(queued)

    def _report(self) -> None:
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
            histograms, self._histograms = self._histograms, defaultdict(_Histogram)
        for (name, label), amount in sums.items():
            self._counters[name].add_or_update(amount, [self._model, label])
        for key, histogram in histograms.items():
            self._print(*key, histogram)

    def _print(self, name: str, path: str, histogram: _Histogram) -> None:
        labels = [self._model, self._version, path]
        is_new = (name, path) not in self._printed
        self._printed.add((name, path))
        for bound, count in zip(_BOUNDS, itertools.accumulate(histogram.counts)):
            if count or is_new:
                self._counters[f"{name}_bucket"].add_or_update(count, [*labels, bound])
        self._counters[f"{name}_sum"].add_or_update(histogram.sum, labels)
        self._counters[f"{name}_count"].add_or_update(sum(histogram.counts), labels)
