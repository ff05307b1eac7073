"""TorchServe's management API, the same for HTTP and gRPC.

Each method takes a request's parameters as text, and returns an HTTP status and a JSON document.
Our own commands add a few parameters and read a few fields that TorchServe does not have.
"""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import functools
import json
import math
import os
import re
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

import psutil

from tensorferry.engines.native import config as native
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.versions import LoadFailed, Version
from tensorferry.engines.native.workers import Worker
from tensorferry.errors import Error, quoted
from tensorferry.files.mar import ArchiveFacts, read_archive, version_order
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Call, Failure

Parameters = Mapping[str, str]
Answer = tuple[int, Any]
Method = Callable[["Management", Parameters], Coroutine[Any, Any, Answer]]

_PAGE = 100
_MAX_WORKERS = 1024
_MAX_BATCH_SIZE = 2**16
_DRAIN_S = 60.0
_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_TIMES = ("max_batch_delay", "response_timeout", "startup_timeout")
# The gRPC status for each of HTTP's. They differ from those of the inference API.
_CODES = {
    400: "INVALID_ARGUMENT",
    403: "FAILED_PRECONDITION",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
}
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
_unfinished: set[asyncio.Future[Answer]] = set()


def _request(method: Method) -> Method:
    """The request is carried out to its end, even if its caller leaves."""

    @functools.wraps(method)
    async def answer(self: Management, given: Parameters) -> Answer:
        task = asyncio.ensure_future(method(self, given))
        _unfinished.add(task)
        task.add_done_callback(_unfinished.discard)
        try:
            return await asyncio.shield(task)
        except Error as error:
            failure = as_failure(error)
            code = _CODES.get(failure.status, failure.code)
            raise Failure(failure.text, failure.status, failure.kind, code) from None

    return answer


class Management:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._config = models.config

    @_request
    async def list_models(self, given: Parameters) -> Answer:
        names = sorted(self._models.by_name)
        limit = _number(given, "limit") or _PAGE
        start = int(_number(given, "next_page_token") or 0)
        end = start + int(min(limit, _PAGE))
        page = [{"modelName": n, "modelUrl": self._models.find(n).url} for n in names[start:end]]
        return 200, {**({"nextPageToken": str(end)} if end <= len(names) else {}), "models": page}

    @_request
    async def describe(self, given: Parameters) -> Answer:
        name, number = _names(given)
        if number == "all":
            self._models.find(name)
            versions = self._models.by_name[name].versions
            return 200, [self._described(versions[v]) for v in sorted(versions, key=version_order)]
        described = self._described(self._models.find(name, number))
        if _is_set(given, "customized"):
            call = Call(name, number, calls.DESCRIBE, headers={"describe": "True"})
            parts = [bytes(response.body) async for response in self._models.run(call)]
            if body := b"".join(parts):
                described["customizedMetadata"] = _json_object(body)
        return 200, [described]

    @_request
    async def register(self, given: Parameters) -> Answer:
        archive, chosen = await self._read(self._in_store(self._url_in(given)), given)
        plan = native.plan(archive, self._config, chosen)
        name = plan.model.name
        number = plan.model.version
        asked = _count(given, "initial_workers")
        workers = plan.workers or (self._config.initial_workers if asked is None else asked)
        waits = _is_set(given, "synchronous", by_default=True)
        async with self._models.locks[name]:
            if self._loaded(name, number):
                raise _conflict(f"Model version {number} is already registered for model {name}")
            version = await self._models.unpacked(archive, plan, given["url"])
            if waits:
                await self._load(version, workers, None)
            self._models.publish(version)
            if not waits:
                self._models.resize(version, workers, None)
        if workers and not waits:
            return 202, {"status": "Processing worker updates..."}
        text = f'Model "{name}" Version: {number} registered with {workers} initial workers'
        advice = "" if workers else ". Use scale workers API to add workers for the model."
        return 200, {"status": text + advice}

    async def deploy(self, given: Parameters) -> Answer:
        """Load a version, and make it the default in the same step. Cancelling changes nothing.

        With `replace`, a version may be loaded again from a changed archive, and the default stays.
        """
        archive, chosen = await self._read(Path(self._url_in(given)), given)
        if workers := _count(given, "initial_workers"):
            chosen["workers"] = workers
        name = chosen.pop("model_name", archive.name)
        archive = archive._replace(name=name)
        timeout = _number(given, "timeout")
        async with self._models.locks[name]:
            model = self._models.by_name.get(name)
            old = self._loaded(name, archive.version)
            sizes = {**self._config.sizes, **(model.sizes if model else {}), **chosen}
            plan = native.plan(archive, self._config, sizes)
            is_changed = old is not None and old.model.checksum != archive.checksum
            if is_changed and not _is_set(given, "replace"):
                raise _conflict(
                    f"{name} {archive.version} is being served already, and {archive.path} differs "
                    "from it. Pack it with a new --version, or remove that version first; or while "
                    "you develop, use serve --reload"
                )
            if old and not is_changed and old.model.batch_size == plan.model.batch_size:
                version = old
                workers = sizes.get("workers") or old.wanted or 1
                if workers < old.wanted and old.is_ready:  # which could not be taken back
                    self._models.resize(old, workers, None)
                else:
                    await self._scale(old, workers, timeout)
            else:
                version = await self._models.unpacked(archive, plan, archive.path.name)
                await self._load(version, plan.workers or self._config.workers, timeout)
                if replaced := self._models.publish(version):
                    self._models.unload(replaced, None)
            self._models.by_name[name].sizes.update(chosen)
            if not _is_set(given, "replace"):
                self._models.make_default(version)
            facts = next((worker.facts for worker in version.workers if worker.is_ready), {})
            notes = [] if version is old else facts.get("notes", [])
        return 200, {
            "status": f'Model "{name}" Version: {archive.version} deployed',
            "notes": notes,
        }

    @_request
    async def scale(self, given: Parameters) -> Answer:
        name, number = _names(given)
        least = _count(given, "min_worker")
        least = 1 if least is None else least
        most = _count(given, "max_worker")
        if most is not None and most < least:
            raise calls.bad_request("max_worker cannot be less than min_worker.")
        self._models.find(name, number)
        async with self._models.locks[name]:
            version = self._models.find(name, number)
            grace = _number(given, "timeout")
            waits = _is_set(given, "synchronous")
            if waits and least > version.wanted:  # which is taken back if a new worker fails
                await self._scale(version, least, None)
            settling = self._models.resize(version, least, grace)
            version.max_workers = most or least
            if least and version is self._models.find(name):
                self._models.by_name[name].sizes["workers"] = least
        if not waits:
            return 202, {"status": "Processing worker updates..."}
        was_cut = await settling  # without the lock, as a stream may go on for hours
        which = f"{name}, version: {number}" if number else name
        return 200, {"status": f"Workers scaled to {least} for model: {which}", **_cut(was_cut)}

    @_request
    async def set_default(self, given: Parameters) -> Answer:
        """With `rollback`, the version that was the default is not one to return to."""
        name, number = _names(given)
        version = self._models.find(name, number)
        self._models.make_default(version, goes_back=_is_set(given, "rollback"))
        text = f'Default version successfully updated for model "{name}" to "{number}"'
        return 200, {"status": text}

    @_request
    async def unregister(self, given: Parameters) -> Answer:
        """With `all`, every version goes at once."""
        self._check_model_api()
        name, number = _names(given)
        grace = _number(given, "timeout")
        self._models.find(name, number)
        async with self._models.locks[name]:
            version = self._models.find(name, number)
            loaded = self._models.by_name[name].versions
            leaving = list(loaded.values()) if _is_set(given, "all") else [version]
            if self._models.find(name) in leaving and len(leaving) < len(loaded):
                text = f"Cannot remove default version for model {name}"
                raise Failure(text, 403, "InvalidModelVersionException", "FAILED_PRECONDITION")
            for each in leaving:
                self._models.withdraw(each)
            grace = _DRAIN_S if grace is None else grace
            unloading = [self._models.unload(each, grace) for each in leaving]
        was_cut = any(await asyncio.gather(*unloading))
        return 200, {"status": f'Model "{name}" unregistered', **_cut(was_cut)}

    def _url_in(self, given: Parameters) -> str:
        self._check_model_api()
        if not (url := given.get("url")):
            raise calls.bad_request("Parameter url is required.")
        if re.match(r"\w+://", url):
            raise calls.bad_request(f"the native server loads no model from a URL: {quoted(url)}")
        return url

    def _in_store(self, url: str) -> Path:
        if self._config.model_store is None:
            raise _not_found(f"Model not found at: {url}, as the setting model_store is not given")
        if ".." in Path(url).parts:
            raise _not_found(f"Relative path is not allowed in url: {url}")
        return self._config.model_store / Path(url).name

    async def _read(self, path: Path, given: Parameters) -> tuple[ArchiveFacts, dict[str, Any]]:
        """The archive, and what the request chooses in place of its settings."""
        if given.get("runtime", "python").lower() not in ("python", "python3"):
            raise calls.bad_request("the native server has only the runtime python")
        if not _MODEL_NAME.fullmatch(given.get("model_name", "any")):
            raise calls.bad_request(f"Invalid model name: {quoted(given['model_name'])}")
        if not await asyncio.to_thread(os.path.exists, path):
            raise _not_found(f"Model not found at: {given['url']}")
        archive = await asyncio.to_thread(read_archive, path)
        if obstacle := native.obstacle_in(archive):
            raise calls.bad_request(f"the native server cannot run this archive: {obstacle}")
        chosen = {name: given.get(name) for name in ("model_name", "handler")}
        numbers = {name: _number(given, name) for name in _TIMES}
        sizes = {"batch_size": _count(given, "batch_size", _MAX_BATCH_SIZE)}
        return archive, {k: v for k, v in {**chosen, **numbers, **sizes}.items() if v}

    async def _load(self, version: Version, workers: int, timeout: float | None) -> None:
        try:
            await self._resize(version, workers, timeout)
        except BaseException:
            self._models.unload(version, 0)
            raise

    async def _scale(self, version: Version, workers: int, timeout: float | None) -> None:
        """If a new worker fails, the old number stays."""
        before = version.wanted
        try:
            await self._resize(version, workers, timeout)
        except BaseException:
            if workers > before:
                self._models.resize(version, before, None)
            raise

    async def _resize(self, version: Version, workers: int, timeout: float | None) -> None:
        self._models.resize(version, workers, None)
        try:
            await asyncio.wait_for(version.warm(), timeout)
        except asyncio.TimeoutError:
            which = f'model "{version.model.name}" (version {version.model.version})'
            text = f"{which} was not ready within {timeout:g} s"
            raise Failure(text, 408, "RequestTimeoutException", "DEADLINE_EXCEEDED") from None

    def _loaded(self, name: str, number: str) -> Version | None:
        model = self._models.by_name.get(name)
        return model.versions.get(number) if model else None

    def _check_model_api(self) -> None:
        if not self._config.has_model_api:
            text = "Requested method is not allowed, as enable_model_api is false"
            raise Failure(text, 405, "MethodNotAllowedException", "PERMISSION_DENIED")

    def _described(self, version: Version) -> dict[str, Any]:
        model = version.model
        entry = self._models.by_name[version.model.name]
        ready = [worker.facts for worker in version.workers if worker.is_ready]
        devices = sorted({facts["device"] for facts in ready})
        return {
            "modelName": model.name,
            "modelVersion": model.version,
            "modelUrl": version.url,
            "runtime": "python",
            "minWorkers": version.wanted,
            "maxWorkers": version.max_workers,
            "batchSize": model.batch_size,
            "maxBatchDelay": round(model.batch_delay * 1000),
            "responseTimeout": math.ceil(model.response_timeout),
            "startupTimeout": math.ceil(model.startup_timeout),
            "loadedAtStartup": model.name in self._config.defaults,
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
                "direct": self._config.direct,
                "error": version.error,
                "recent": version.tally.recent(),
                "earlier_defaults": entry.history,
                "workers_chosen": {**self._config.sizes, **entry.sizes}.get("workers"),
            },
        }


def as_failure(error: Error) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, LoadFailed):
        return Failure(str(error), 500, "InternalServerException", "INTERNAL")
    return Failure(str(error), 400, "InvalidModelException", "INTERNAL")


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


def _json_object(body: bytes) -> dict[str, Any]:
    """Empty if the body holds anything else, as on TorchServe."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body, parse_constant=str), dict):
            return document
    return {}


def _names(given: Parameters) -> tuple[str, str]:
    return given.get("model_name", ""), given.get("model_version", "")


def _is_set(given: Parameters, name: str, *, by_default: bool = False) -> bool:
    return given.get(name, str(by_default)).lower() == "true"


def _number(given: Parameters, name: str) -> float | None:
    """None if it is absent or negative, which TorchServe's callers write for its default."""
    try:
        number = float(given.get(name, -1))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise calls.bad_request(f"expected {name} to be a number, got {quoted(given[name])}")
    return number if number >= 0 else None


def _count(given: Parameters, name: str, most: int = _MAX_WORKERS) -> int | None:
    if (number := _number(given, name)) is None:
        return None
    if number > most or number % 1:
        raise calls.bad_request(f"expected {name} to be a whole number up to {most:,}")
    return int(number)


def _not_found(text: str) -> Failure:
    return Failure(text, 404, "ModelNotFoundException", "NOT_FOUND")


def _conflict(text: str) -> Failure:
    return Failure(text, 409, "ConflictStatusException", "ALREADY_EXISTS")


def _cut(was_cut: bool) -> dict[str, bool]:
    return {"callsWereCut": True} if was_cut else {}
