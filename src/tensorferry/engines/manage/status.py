"""A server's models and their recent load, read without sending a call to any model."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from tensorferry.engines.manage.api import Model, own_facts
from tensorferry.engines.manage.control import managing
from tensorferry.engines.manage.remote import Remote

_CPU_SAMPLE_S = 0.2


def status(place: Path | Remote) -> dict[str, Any]:
    with managing(place) as control:
        api = control.api
        defaults = {name: api.find(name) for name in api.names()}
        models = list(api.models())
    ready = [w for model in models for w in model["workers"] if w["status"] == "READY"]
    is_remote = isinstance(place, Remote)  # where processes cannot be watched from here
    reported = {worker["pid"]: (0.0, worker["memoryUsage"]) for worker in ready}
    usage = reported if is_remote else _usage(list(reported))
    found: dict[str, Any] = {
        name: {"default": model["modelVersion"], "versions": {}}
        for name, model in defaults.items()
        if model
    }
    for model in models:
        if entry := found.get(model["modelName"]):
            unknown = {"cpu_percent": None} if is_remote else {}
            entry["versions"][model["modelVersion"]] = _describe(model, usage) | unknown
    return found


def _describe(model: Model, usage: dict[int, tuple[float, int]]) -> dict[str, Any]:
    own = own_facts(model)
    ready = [worker for worker in model["workers"] if worker["pid"] in usage]
    assigned = {"cuda" if worker["gpu"] else "cpu" for worker in ready}
    return {
        "archive": own.get("archive"),
        "workers": len(ready),
        "workers_wanted": own.get("workers_wanted", model["minWorkers"]),
        "min_workers": model["minWorkers"],
        "max_workers": model["maxWorkers"] if own else model["minWorkers"],
        "error": own.get("error"),
        "devices": own.get("devices") or sorted(assigned),
        "batch_size": model["batchSize"],
        "max_batch_delay_ms": model["maxBatchDelay"],
        "shares_passes": own.get("shares_passes"),
        "direct": own.get("direct", False),
        "queued": model["jobQueueStatus"]["pendingRequests"],
        "cpu_percent": round(sum(usage[worker["pid"]][0] for worker in ready)),
        "memory_bytes": sum(usage[worker["pid"]][1] for worker in ready),
        "recent": own.get("recent"),
    }


def _usage(pids: Sequence[int]) -> dict[int, tuple[float, int]]:
    """For each live process, its CPU use in percent of one core, and its memory in bytes."""
    processes = []
    usage = {}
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
