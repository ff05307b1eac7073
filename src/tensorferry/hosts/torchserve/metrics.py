"""Counters for TorchServe's Prometheus endpoint.

A worker reports by printing, and a line for each figure of each call would cost more than the
call. So they are added up here, and printed once a second.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ts.metrics.metric_type_enum import MetricTypes

from tensorferry.hosts.exchange import Exchange
from tensorferry.protocol.clocks import STAGES
from tensorferry.protocol.failures import HTTP_STATUS, reported_kind

_REPORT_EVERY_S = 1.0

# Each counter's label, and the values of it that are reported as 0 from the start.
_COUNTERS = {
    "requests": ("Outcome", ["answered", "failed", "abandoned"]),
    "errors": ("Code", [kind.__name__ for kind in HTTP_STATUS]),
    "seconds": ("Stage", list(STAGES)),
    "bytes": ("Direction", ["in", "out"]),
    "batched_requests": ("BatchSize", ["1"]),
}


class Metrics:
    def __init__(self, context: Any) -> None:
        self._model = context.model_name
        self._counters = {
            name: context.metrics.add_metric_to_cache(
                f"tensorferry_{name}_total", "Count", ["ModelName", label], MetricTypes.COUNTER
            )
            for name, (label, _) in _COUNTERS.items()
        }
        self._lock = threading.Lock()
        self._sums: dict[tuple[str, str], float] = defaultdict(float)
        self._sums.update({(name, v): 0 for name, (_, values) in _COUNTERS.items() for v in values})
        self._report()

    def count(self, exchanges: Sequence[Exchange]) -> None:
        with self._lock:
            was_idle = not self._sums
            for exchange in exchanges:
                self._count(exchange)
            if was_idle and self._sums:
                timer = threading.Timer(_REPORT_EVERY_S, self._report)
                timer.daemon = True
                timer.start()

    def _count(self, exchange: Exchange) -> None:
        sums, request = self._sums, exchange.request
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

    def _report(self) -> None:
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
        for (name, label), amount in sums.items():
            self._counters[name].add_or_update(amount, [self._model, label])
