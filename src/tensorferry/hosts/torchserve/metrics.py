"""Counters for TorchServe's Prometheus endpoint.

A worker reports by printing, and a line for each figure of each call would cost more than the
call. So they are added up here, and printed once a second.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ts.metrics.metric_type_enum import MetricTypes

from tensorferry.protocol.clocks import STAGES
from tensorferry.protocol.failures import HTTP_STATUS, reported_kind
from tensorferry.runner.request import Job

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

    def count(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            was_idle = not self._sums
            for job in jobs:
                self._count(job)
            if was_idle and self._sums:
                timer = threading.Timer(_REPORT_EVERY_S, self._report)
                timer.daemon = True
                timer.start()

    def _count(self, job: Job) -> None:
        if job.is_question and job.error is None:
            return
        sums = self._sums
        if job.error is not None:
            sums["requests", "failed"] += 1
            sums["errors", reported_kind(job.error).__name__] += 1
        else:
            sums["requests", "abandoned" if job.abandoned else "answered"] += 1
        sums["seconds", "decode"] += job.seconds["decode"]
        sums["seconds", "encode"] += job.seconds["encode"]
        sums["bytes", "in"] += job.request_size
        sums["bytes", "out"] += job.reply_size
        if job.batch_size:
            sums["seconds", "forward"] += job.seconds["forward"] / job.batch_size
            sums["batched_requests", str(job.batch_size)] += 1

    def _report(self) -> None:
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
        for (name, label), amount in sums.items():
            self._counters[name].add_or_update(amount, [self._model, label])
