"""TorchServe's management API, the same for HTTP and gRPC.

Each method takes a request's parameters as text, and returns an HTTP status and a JSON document.
Our own commands add a few parameters and read a few fields that TorchServe does not have.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

from tensorferry.engines import store
from tensorferry.engines.archives import MODEL_NAME, prepare_environment, read_servable
from tensorferry.engines.native import config as native
from tensorferry.engines.native.config import Bounds
from tensorferry.engines.native.management import uploads
from tensorferry.engines.native.management.describing import described
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.state.file import MAX_BATCH_SIZE, MAX_WORKERS, TIMES
from tensorferry.engines.native.versions import LoadFailed, Version
from tensorferry.errors import Error, printable, quoted
from tensorferry.files.mar import ArchiveFacts, version_order
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Call, Failure

Parameters = Mapping[str, str]
Answer = tuple[int, Any]
Method = Callable[["Management", Parameters], Coroutine[Any, Any, Answer]]

_PAGE = 100
_DRAIN_S = 60.0
_SIZES = ("workers", "max_workers", "batch_size")
_OUT_OF_MEMORY = re.compile(r"failed to load: [\w.]*MemoryError\b")
# The gRPC status for each of HTTP's. They differ from those of the inference API.
_CODES = {
    400: "INVALID_ARGUMENT",
    403: "FAILED_PRECONDITION",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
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
        self._keeper = models.keeper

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
            return 200, [
                described(versions[v], self._models) for v in sorted(versions, key=version_order)
            ]
        found = described(self._models.find(name, number), self._models)
        if _is_set(given, "customized"):
            call = Call(name, number, calls.DESCRIBE, headers={"describe": "True"})
            parts = [bytes(response.body) async for response in self._models.run(call)]
            if body := b"".join(parts):
                found["customizedMetadata"] = _json_object(body)
        return 200, [found]

    @_request
    async def register(self, given: Parameters) -> Answer:
        path = self._in_store(self._url_in(given))
        if not await asyncio.to_thread(os.path.exists, path):
            raise _not_found(f"Model not found at: {given['url']}")
        archive, chosen = await self._read(path, given)
        if not native.plan(archive, self._config, chosen).has_own_workers:
            asked = _count(given, "initial_workers")
            chosen["workers"] = self._config.initial_workers if asked is None else asked
        plan = native.plan(archive, self._config, chosen)
        name = archive.name
        number = archive.version
        waits = _is_set(given, "synchronous", by_default=True)
        async with self._models.locks[name]:
            if self._loaded(name, number):
                raise _conflict(f"Model version {number} is already registered for model {name}")
            version = await self._models.unpacked(archive, plan, given["url"], path)
            if waits:
                await self._load(version, None)
            self._models.publish(version)
            if not waits:
                self._models.resize(version, plan.workers, None)
            workers = version.wanted
            self._keeper.added(plan.model, chosen)
            self._keep_default(name)
            warnings = await self._save(name, archive)
        if workers and not waits:
            return 202, {"status": "Processing worker updates...", **warnings}
        text = f'Model "{name}" Version: {number} registered with {workers} initial workers'
        advice = (
            "" if plan.workers.most else ". Use scale workers API to add workers for the model."
        )
        return 200, {"status": text + advice, **warnings}

    async def deploy(self, upload: Path, given: Parameters) -> Answer:
        """Load a version, and make it the default in the same step. Cancelling changes nothing.

        With `replace`, a version may be loaded again from a changed archive, and the default stays.
        """
        origin = Path(given.get("origin") or "upload.mar")  # never opened
        shown = printable(str(origin))
        try:
            document = await self._deploy(upload, origin, given)
        except Error as error:
            failure = as_failure(error)
            text = failure.text.replace(str(upload), shown)
            raise Failure(text, failure.status, failure.kind, failure.code) from None
        warnings = [text.replace(str(upload), shown) for text in document["warnings"]]
        return 200, {**document, "warnings": warnings}

    @_request
    async def scale(self, given: Parameters) -> Answer:
        name, number = _names(given)
        bounds = _bounds(given, "min_worker", 1)
        self._models.find(name, number)
        async with self._models.locks[name]:
            version = self._models.find(name, number)
            grace = _number(given, "timeout")
            waits = _is_set(given, "synchronous")
            if waits and bounds.least > version.wanted:  # which is taken back if a new worker fails
                await self._scale(version, bounds, None)
            settling = self._models.resize(version, bounds, grace)
            self._keeper.resized(version.model, bounds.as_choice())
            if bounds.most and version is self._models.find(name):
                self._keep_for_later(name, bounds.as_choice())
            warnings = await self._save(name)
        if not waits:
            return 202, {"status": "Processing worker updates...", **warnings}
        was_cut = await settling  # without the lock, as a stream may go on for hours
        which = f"{name}, version: {number}" if number else name
        text = f"Workers scaled to {bounds.least} for model: {which}"
        return 200, {"status": text, **_cut(was_cut), **warnings}

    @_request
    async def set_default(self, given: Parameters) -> Answer:
        """With `rollback`, the version that was the default is not one to return to.

        With `load`, a version that loads on demand has to load first.
        """
        name, number = _names(given)
        version = self._models.find(name, number)
        if _is_set(given, "load") and version.bounds.is_on_demand and not version.is_ready:
            async with self._models.locks[name]:
                version = self._models.find(name, number)
                await self._resize(version, version.bounds, None)
        self._models.make_default(version, goes_back=_is_set(given, "rollback"))
        self._keep_default(name)
        text = f'Default version successfully updated for model "{name}" to "{number}"'
        return 200, {"status": text, **await self._save(name)}

    @_request
    async def unregister(self, given: Parameters) -> Answer:
        """With `all`, every version goes at once."""
        self.check_model_api()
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
            if len(leaving) == len(loaded):
                self._models.check_unused(name)
            for each in leaving:
                self._models.withdraw(each)
                self._keeper.removed(each.model, was_last=name not in self._models.by_name)
            grace = _DRAIN_S if grace is None else grace
            unloading = [self._models.unload(each, grace) for each in leaving]
            warnings = await self._save(name)
        was_cut = any(await asyncio.gather(*unloading))
        return 200, {"status": f'Model "{name}" unregistered', **_cut(was_cut), **warnings}

    def check_model_api(self) -> None:
        if not self._config.has_model_api:
            text = "Requested method is not allowed, as enable_model_api is false"
            raise Failure(text, 405, "MethodNotAllowedException", "PERMISSION_DENIED")

    async def _deploy(self, upload: Path, origin: Path, given: Parameters) -> dict[str, Any]:
        archive, chosen = await self._read(upload, given)
        if given.get("checksum", archive.checksum) != archive.checksum:
            raise calls.bad_request(f"{upload} changed while it was sent; try again")
        if "initial_workers" in given and (bounds := _bounds(given, "initial_workers", 0)).most:
            chosen |= bounds.as_choice()
        timeout = _number(given, "timeout")
        replaces = _is_set(given, "replace")
        name = archive.name
        warnings = await _check_requirements(archive, install=_is_set(given, "install"))
        async with self._models.locks[name]:
            old = self._loaded(name, archive.version)
            if old and old.model.checksum != archive.checksum and not replaces:
                raise _conflict(
                    f"{name} {archive.version} is being served already, and {upload} differs "
                    "from it. Pack it with a new --version, or remove that version first; or while "
                    "you develop, use serve --reload"
                )
            was_stopped = old is not None and not old.bounds.most
            version = await self._bring_up(archive, origin, chosen, timeout)
            self._keep_for_later(name, {key: chosen[key] for key in _SIZES if key in chosen})
            facts = next((worker.facts for worker in version.workers if worker.is_ready), {})
            if not replaces:  # which only follows the server's own archives
                self._models.make_default(version)
                revived = version.bounds.as_choice() if was_stopped else {}
                kept = store.overridden(revived, self._keeper.sizes_of(name), chosen)
                self._keeper.added(version.model, kept, was_loaded=version is old)
                self._keep_default(name)
                warnings += await self._keeper.save(name, archive)
        return {
            "status": f'Model "{name}" Version: {archive.version} deployed',
            "notes": [] if version is old else facts.get("notes", []),
            "warnings": warnings,
        }

    async def _bring_up(
        self, archive: ArchiveFacts, origin: Path, chosen: Mapping[str, Any], timeout: float | None
    ) -> Version:
        """The archive's version, warm and published. One that is loaded stays if it can."""
        model = self._models.by_name.get(archive.name)
        sizes = store.overridden(self._config.sizes, model.sizes if model else {}, chosen)
        plan = native.plan(archive, self._config, sizes)
        old = self._loaded(archive.name, archive.version)
        is_same = old is not None and old.model.checksum == archive.checksum
        if old and is_same and old.model.batch_size == plan.model.batch_size:
            bounds = plan.workers if "workers" in sizes or not old.bounds.most else old.bounds
            if bounds.most < old.wanted and old.is_ready:  # which could not be taken back
                self._models.resize(old, bounds, None)
            else:
                await self._scale(old, bounds, timeout)
            return old
        version = await self._models.unpacked(archive, plan, origin.name, origin)
        await self._load(version, timeout)
        if replaced := self._models.publish(version):
            self._models.unload(replaced, None)
        return version

    def _keep_default(self, name: str) -> None:
        model = self._models.by_name[name]
        loaded = (version.model for version in model.versions.values())
        self._keeper.switched(name, model.default, model.history, loaded)

    def _keep_for_later(self, name: str, sizes: Mapping[str, int]) -> None:
        model = self._models.by_name[name]
        model.sizes = store.overridden(model.sizes, sizes)
        if sizes:
            self._keeper.keep_for_later(name, sizes)

    async def _save(self, name: str, added: ArchiveFacts | None = None) -> dict[str, list[str]]:
        """What to add to the answer."""
        warnings = await self._keeper.save(name, added)
        return {"warnings": warnings} if warnings else {}

    def _url_in(self, given: Parameters) -> str:
        self.check_model_api()
        if (url := given.get("url")) is None:
            raise calls.bad_request("Parameter url is required.")
        if not url:
            raise _not_found("empty url")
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
        if not MODEL_NAME.fullmatch(given.get("model_name", "any")):
            raise calls.bad_request(f"Invalid model name: {quoted(given['model_name'])}")
        archive = await asyncio.to_thread(read_servable, path)
        archive = archive._replace(name=given.get("model_name") or archive.name)
        if obstacle := native.obstacle_in(archive):
            raise calls.bad_request(f"the native server cannot run this archive: {obstacle}")
        uploads.check_room(sum(archive.files.values()))  # unpacked, it may be far larger
        chosen = {"handler": given.get("handler")}
        numbers = {name: _number(given, name) for name in TIMES}
        sizes = {"batch_size": _count(given, "batch_size", MAX_BATCH_SIZE)}
        return archive, {k: v for k, v in {**chosen, **numbers, **sizes}.items() if v}

    async def _load(self, version: Version, timeout: float | None) -> None:
        try:
            await self._resize(version, version.plan.workers, timeout)
        except BaseException:
            self._models.unload(version, 0)
            raise

    async def _scale(self, version: Version, bounds: Bounds, timeout: float | None) -> None:
        """If a new worker fails, the old bounds stay."""
        before = version.bounds
        try:
            await self._resize(version, bounds, timeout)
        except BaseException:
            if bounds != before:
                self._models.resize(version, before, None)
            raise

    async def _resize(self, version: Version, bounds: Bounds, timeout: float | None) -> None:
        """Even a version that loads on demand gets a worker, which shows that it can load."""
        count = bounds.least or min(bounds.most, 1)
        await self._models.scaler.make_room(version, count - version.wanted)
        self._models.resize(version, bounds, None, at_least=1)
        try:
            await asyncio.wait_for(version.warm(), timeout)
        except asyncio.TimeoutError:
            text = f"{version.title} was not ready within {timeout:g} s"
            raise Failure(text, 408, "RequestTimeoutException", "DEADLINE_EXCEEDED") from None

    def _loaded(self, name: str, number: str) -> Version | None:
        model = self._models.by_name.get(name)
        return model.versions.get(number) if model else None


def as_failure(error: Error) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, LoadFailed) and _OUT_OF_MEMORY.search(str(error)):
        return Failure(str(error), 507, "InternalServerException", "RESOURCE_EXHAUSTED")
    if isinstance(error, LoadFailed):
        return Failure(str(error), 500, "InternalServerException", "INTERNAL")
    return Failure(str(error), 400, "InvalidModelException", "INTERNAL")


async def _check_requirements(archive: ArchiveFacts, *, install: bool) -> list[str]:
    """Returns the warnings."""
    said: list[str] = []
    await asyncio.to_thread(prepare_environment, [archive], {}, install=install, tell=said.append)
    return [text.removeprefix("warning: ") for text in said if text.startswith("warning: ")]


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
    """None if it is absent, empty or negative, which TorchServe's callers write for its default."""
    try:
        number = float(given.get(name) or -1)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise calls.bad_request(f"expected {name} to be a number, got {quoted(given[name])}")
    return number if number >= 0 else None


def _count(given: Parameters, name: str, most: int = MAX_WORKERS) -> int | None:
    if (number := _number(given, name)) is None:
        return None
    if number > most or number % 1:
        raise calls.bad_request(f"expected {name} to be a whole number up to {most:,}")
    return int(number)


def _bounds(given: Parameters, least_name: str, default: int) -> Bounds:
    least = _count(given, least_name)
    least = default if least is None else least
    most = _count(given, "max_worker")
    if most is not None and most < least:
        raise calls.bad_request(f"max_worker cannot be less than {least_name}.")
    return Bounds(least, most or least)


def _not_found(text: str) -> Failure:
    return Failure(text, 404, "ModelNotFoundException", "NOT_FOUND")


def _conflict(text: str) -> Failure:
    return Failure(text, 409, "ConflictStatusException", "ALREADY_EXISTS")


def _cut(was_cut: bool) -> dict[str, bool]:
    return {"callsWereCut": True} if was_cut else {}
