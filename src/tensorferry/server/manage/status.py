"""A server's models and their recent load, read without sending a call to any model."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from tensorferry.hosts.torchserve.reports import BUCKETS, RECENT_S, read_reports
from tensorferry.server import store
from tensorferry.server.manage.api import Management, Model
from tensorferry.server.manage.control import managing
from tensorferry.server.state import State

_CPU_SAMPLE_S = 0.2


def status(folder: Path) -> dict[str, Any]:
    with managing(folder):
        state = State.read(folder)
        api = Management(state.settings, folder)
        defaults = {name: api.describe(name)["modelVersion"] for name in api.names()}
        models = list(api.models())
    usage = _usage([w["pid"] for m in models for w in m["workers"] if w["status"] == "READY"])
    found: dict[str, Any] = {n: {"default": v, "versions": {}} for n, v in defaults.items()}
    for model in models:
        if entry := found.get(model["modelName"]):
            entry["versions"][model["modelVersion"]] = _describe(folder, state, model, usage)
    return found


def _describe(
    folder: Path, state: State, model: Model, usage: dict[int, tuple[float, int]]
) -> dict[str, Any]:
    shared = store.workers_folder(folder, model["modelUrl"])
    reports = read_reports(shared) if shared else {}
    ready = [worker for worker in model["workers"] if worker["pid"] in usage]
    own = [reports[worker["pid"]] for worker in ready if worker["pid"] in reports]
    assigned = ("cuda" if worker["gpu"] else "cpu" for worker in ready)
    return {
        "archive": state.sources.get(model["modelUrl"], {}).get("path"),
        "workers": len(ready),
        "workers_wanted": model["minWorkers"],
        "devices": sorted({report["device"] for report in own} or set(assigned)),
        "batch_size": model["batchSize"],
        "max_batch_delay_ms": model["maxBatchDelay"],
        "shares_passes": all(report["shares_passes"] for report in own) if own else None,
        "direct": any(report["direct"] for report in own),
        "queued": model["jobQueueStatus"]["pendingRequests"],
        "cpu_percent": round(sum(usage[worker["pid"]][0] for worker in ready)),
        "memory_bytes": sum(usage[worker["pid"]][1] for worker in ready),
        "recent": _recent(list(reports.values())) if reports else None,
    }


def _usage(pids: Sequence[int]) -> dict[int, tuple[float, int]]:
    """For each live process, its CPU use in percent of one core, and its memory in bytes."""
    processes, usage = [], {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(pid))
            processes[-1].cpu_percent()
    time.sleep(_CPU_SAMPLE_S)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                usage[process.pid] = process.cpu_percent(), process.memory_info().rss
    return usage


def _recent(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    now = time.time()
    loads = [load for r in reports for load in r["recent"] if now - load["at"] < RECENT_S]
    seconds, queue = (
        [sum(counts) for counts in zip(*filter(None, (load[key] for load in loads)))]
        for key in ("seconds", "queue")
    )
    calls = sum(seconds)
    ran, batched = (sum(load[key] for load in loads) for key in ("ran", "batched"))
    # A worker writes each report a second after the first call in it.
    span = max(now - min((load["at"] for load in loads), default=now), 0) + 1
    return {
        "seconds": RECENT_S,
        "calls": calls,
        "calls_per_second": round(calls / span, 2),
        "errors": sum(load["errors"] for load in loads),
        "mean_batch_size": round(batched / ran, 2) if ran else None,
        "p50_ms": _percentile_ms(seconds, 0.5),
        "p99_ms": _percentile_ms(seconds, 0.99),
        "queue_p99_ms": _percentile_ms(queue, 0.99),
    }


def _percentile_ms(counts: Sequence[int], share: float) -> float | None:
    """Interpolates linearly within a histogram's bucket, as Prometheus does."""
    rank, bounds = sum(counts) * share, (0, *BUCKETS, BUCKETS[-1])
    for index, total in enumerate(itertools.accumulate(counts)):
        if counts[index] and total >= rank:
            low, high = bounds[index : index + 2]
            return round(1000 * (high - (high - low) * (total - rank) / counts[index]), 2)
    return None
