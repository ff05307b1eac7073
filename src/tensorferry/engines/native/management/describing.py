"""A version as TorchServe's management API describes it, with a section of our own."""

from __future__ import annotations

import contextlib
import datetime
import math
from typing import Any

import psutil

from tensorferry.engines import store
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.versions import Version
from tensorferry.engines.native.workers import Worker

# What TorchServe says of a model that uses none of the features that only it has.
_WITHOUT_JAVA_FEATURES = {
    "maxRetryTimeoutInSec": 300,
    "clientTimeoutInMills": 0,
    "parallelType": "",
    "parallelLevel": 0,
    "continuousBatching": False,
    "useJobTicket": False,
    "useVenv": False,
    "stateful": False,
    "sequenceMaxIdleMSec": 0,
    "sequenceTimeoutMSec": 0,
    "maxNumSequence": 0,
    "maxSequenceJobQueueSize": 0,
}


def described(version: Version, models: Models) -> dict[str, Any]:
    model = version.model
    entry = models.by_name[version.model.name]
    sizes = store.overridden(models.config.sizes, entry.sizes)
    ready = [worker.facts for worker in version.workers if worker.is_ready]
    devices = sorted({facts["device"] for facts in ready})
    return {
        "modelName": model.name,
        "modelVersion": model.version,
        "modelUrl": version.url,
        "runtime": "python",
        "minWorkers": version.bounds.least,
        "maxWorkers": version.bounds.most,
        "batchSize": model.batch_size,
        "maxBatchDelay": round(model.batch_delay * 1000),
        "responseTimeout": math.ceil(model.response_timeout),
        "startupTimeout": math.ceil(model.startup_timeout),
        "loadedAtStartup": model.name in models.config.start.models,
        "deviceType": "gpu" if {*devices} - {"cpu"} else "cpu",
        **_WITHOUT_JAVA_FEATURES,
        "workers": list(map(_described_worker, version.workers)),
        "jobQueueStatus": {
            "remainingCapacity": max(version.plan.queue_size - len(version.queue), 0),
            "pendingRequests": len(version.queue),
        },
        "tensorferry": {
            "archive": str(version.archive),
            "checksum": model.checksum,
            "folder": str(version.folder),
            "devices": devices,
            "shares_passes": ready[0]["shares_passes"] if ready else None,
            "direct": models.config.direct,
            "error": version.error,
            "recent": version.tally.recent(),
            "earlier_defaults": entry.history,
            "workers_chosen": sizes.get("workers"),
            "max_workers_chosen": sizes.get("max_workers"),
            "workers_wanted": version.wanted,
        },
    }


def _described_worker(worker: Worker) -> dict[str, Any]:
    started = datetime.datetime.fromtimestamp(worker.started, datetime.timezone.utc)
    memory = 0
    with contextlib.suppress(psutil.Error, ValueError):
        memory = psutil.Process(worker.pid).memory_info().rss
    return {
        "id": str(worker.id),
        "startTime": started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": "READY" if worker.is_ready and not worker.is_leaving else "UNLOADING",
        "memoryUsage": memory,
        "pid": worker.pid,
        "gpu": worker.facts.get("device", "cpu") != "cpu",
        "gpuUsage": "N/A",
    }
