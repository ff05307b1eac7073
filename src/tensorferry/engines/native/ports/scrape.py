"""The server's metrics at one moment, in Prometheus's format."""

from __future__ import annotations

import collections
import itertools
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest

from tensorferry.engines.native.models import Models
from tensorferry.engines.native.reporting import metrics
from tensorferry.engines.native.versions import Version
from tensorferry.engines.native.workers import Worker
from tensorferry.protocol.clocks import BUCKETS, STAGES

_OUTCOMES = ("answered", "failed", "abandoned")
_STATES = ("loading", "idle", "busy", "stopping")
# Each counter's help, its label, and the label's values that are reported as 0 from the start.
_COUNTERS: dict[str, tuple[str, str, Sequence[Any]]] = {
    "requests": ("Requests, apart from health checks", "Outcome", _OUTCOMES),
    "errors": ("Failed requests", "Code", list(metrics.STATUSES)),
    "seconds": ("Seconds in the handler", "Stage", STAGES),
    "bytes": ("Bytes, on the wire or in shared memory", "Direction", ["in", "out"]),
    "batched_requests": ("Requests, by the size of their batch", "BatchSize", [1]),
}
_HISTOGRAMS = {
    "request_seconds": "A request's wait for a worker, plus its time in the worker",
    "queue_seconds": "A request's wait for a worker",
}
_GAUGES = {
    "queued_requests": "Requests that wait for a worker",
    "running_requests": "Requests that a worker has taken, and not yet answered",
}
# TorchServe's counters for each version: which of ours each adds up, and in what unit.
_AS_TORCHSERVE: dict[str, tuple[str, Sequence[str], float]] = {
    "ts_inference_requests_total": ("requests", _OUTCOMES, 1),
    "ts_inference_latency_microseconds": ("request_seconds", metrics.PATHS, 1e6),
    "ts_queue_latency_microseconds": ("queue_seconds", metrics.PATHS, 1e6),
}
_RESERVED = re.compile(r"tensorferry_|ts_(inference|queue)_|Requests\dXX$")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


class Scrape:
    """Copies the numbers at once, so that `text`, which is slow, can run on a thread.

    Release 0.2 and TorchServe name things in CamelCase, which `promtool check metrics` objects to.
    With `is_standard`, names follow Prometheus's conventions and TorchServe's are left out.
    Only then do a handler's metrics have a version, as existing dashboards expect one series.
    """

    def __init__(self, models: Models, *, is_standard: bool) -> None:
        self._is_standard = is_standard
        self._host = socket.gethostname()
        self._sums = {key: dict(tally.sums) for key, tally in models.metrics.tallies.items()}
        self._strays = models.metrics.strays
        self._of_handlers = (
            _by_version(models) if is_standard else models.metrics.of_handlers.copy()
        )
        self._loads = {
            (name, number): _load_of(version)
            for name, model in models.by_name.items()
            for number, version in model.versions.items()
        }

    def text(self, names: Sequence[str] = ()) -> bytes:
        """All the metrics, or only those with these names."""
        registry = CollectorRegistry(auto_describe=bool(names))
        registry.register(self)
        return generate_latest(registry.restricted_registry(names) if names else registry)

    def collect(self) -> Iterator[Metric]:
        yield from map(self._counter, _COUNTERS)
        yield from map(self._histogram, _HISTOGRAMS)
        yield from map(self._gauge, _GAUGES)
        yield self._workers()
        if not self._is_standard:
            yield from self._by_status()
            yield from map(self._as_torchserve, _AS_TORCHSERVE)
        yield from self._handlers_own()

    def _counter(self, counter: str) -> Metric:
        about, label, always = _COUNTERS[counter]
        metric = Metric(f"tensorferry_{counter}", about, "counter")
        for version, sums in self._sums.items():
            for value in dict.fromkeys([*always, *(key[1] for key in sums if key[0] == counter)]):
                labels = self._labels(version, {label: str(value)})
                metric.add_sample(f"{metric.name}_total", labels, sums.get((counter, value), 0))
        return metric

    def _histogram(self, histogram: str) -> Metric:
        metric = Metric(f"tensorferry_{histogram}", _HISTOGRAMS[histogram], "histogram")
        for (version, sums), path in itertools.product(self._sums.items(), metrics.PATHS):
            if path == "grpc" or (histogram, path) in sums:
                labels = self._labels(version, {"Path": path})
                counts = metrics.buckets(sums, histogram, [path])
                _add_histogram(metric, labels, BUCKETS, counts, sums.get((histogram, path), 0))
        return metric

    def _gauge(self, gauge: str) -> Metric:
        metric = Metric(f"tensorferry_{gauge}", _GAUGES[gauge], "gauge")
        for version, load in self._loads.items():
            metric.add_sample(metric.name, self._labels(version, {}), load[gauge])
        return metric

    def _workers(self) -> Metric:
        metric = Metric("tensorferry_workers", "Worker processes", "gauge")
        for (version, load), state in itertools.product(self._loads.items(), _STATES):
            metric.add_sample(metric.name, self._labels(version, {"State": state}), load[state])
        return metric

    def _by_status(self) -> Iterator[Metric]:
        """TorchServe's counters have no type here, or `_total` would be added to their names."""
        counts = {2: 0.0, 4: self._strays, 5: 0.0}
        for sums in self._sums.values():
            counts[2] += sums.get(("requests", "answered"), 0)
            counts[4] += sums.get(("statuses", 4), 0)
            counts[5] += sums.get(("statuses", 5), 0)
        for digit, count in counts.items():
            metric = Metric(f"Requests{digit}XX", "Calls to all models", "unknown")
            metric.add_sample(metric.name, {"Level": "Host", "Hostname": self._host}, count)
            yield metric

    def _as_torchserve(self, name: str) -> Metric:
        counter, values, scale = _AS_TORCHSERVE[name]
        metric = Metric(name, "Summed over a version's calls", "unknown")
        for (model, version), sums in self._sums.items():
            labels = {"model_name": model, "model_version": version, "hostname": self._host}
            total = sum(sums.get((counter, value), 0) for value in values)
            metric.add_sample(name, labels, scale * total)
        return metric

    def _handlers_own(self) -> Iterator[Metric]:
        """A name or a series that stood twice would spoil the scrape, so the first one wins."""
        found: dict[str, Metric] = {}
        seen = set()
        for series in self._of_handlers:
            name = self._name(series.name)
            kind = series.kind
            if kind == "counter" and self._is_standard:
                name = name.removesuffix("_total")
            elif kind == "counter":
                kind = "unknown"
            labels = self._named({**series.labels, "Hostname": self._host})
            key = name, frozenset(labels.items())
            if _RESERVED.match(name) or key in seen:
                continue
            metric = found.setdefault(name, Metric(name, f"In {series.unit}", kind))
            if metric.type != kind:
                continue
            seen.add(key)
            value, *counts = series.numbers
            if kind == "histogram":
                _add_histogram(metric, labels, metrics.HANDLER_BUCKETS, counts, value)
            else:
                metric.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
        yield from found.values()

    def _labels(self, version: tuple[str, str], others: Mapping[str, str]) -> dict[str, str]:
        model, number = version
        labels = {"ModelName": model, "ModelVersion": number, **others, "Hostname": self._host}
        return self._named(labels) if self._is_standard else labels

    def _named(self, labels: Mapping[str, str]) -> dict[str, str]:
        return {self._name(label): value for label, value in labels.items()}

    def _name(self, name: str) -> str:
        valid = re.sub(r"^_+|\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        return _WORD_START.sub("_", valid).lower() if self._is_standard else valid


def _by_version(models: Models) -> list[metrics.Series]:
    """The handlers' metrics. A removed version's are left out, or its gauges would stay."""
    return [
        series._replace(labels={"ModelName": name, "ModelVersion": number, **series.labels})
        for name, model in models.by_name.items()
        for number, version in model.versions.items()
        for series in version.tally.of_handler.copy()
    ]


def _load_of(version: Version) -> collections.Counter[str]:
    """Each gauge by its name, and the number of workers by their state."""
    load = collections.Counter(map(_state_of, version.workers))
    load["queued_requests"] = len(version.queue)
    load["running_requests"] = sum(len(worker.jobs) for worker in version.workers)
    return load


def _state_of(worker: Worker) -> str:
    if worker.is_leaving:
        return "stopping"
    if not worker.is_ready:
        return "loading"
    return "busy" if worker.jobs else "idle"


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
