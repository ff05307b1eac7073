"""The server's models: where a call goes, and the changes that the management API asks for."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from pathlib import Path
from typing import Any

from tensorferry.engines.native import config as native
from tensorferry.engines.native.config import STOPPED, Bounds, Config, Plan
from tensorferry.engines.native.reporting.metrics import Metrics
from tensorferry.engines.native.scaling import Scaler
from tensorferry.engines.native.sessions import Sessions
from tensorferry.engines.native.state.keeper import Keeper
from tensorferry.engines.native.submitting import run_call
from tensorferry.engines.native.versions import Version
from tensorferry.engines.native.workers import Worker
from tensorferry.engines.native.zygote import Zygote
from tensorferry.errors import Error
from tensorferry.files.mar import ArchiveFacts, unpack, without_tensorferry
from tensorferry.files.uses import check_uses
from tensorferry.front.transfers import Transfers
from tensorferry.protocol import calls, link
from tensorferry.protocol.calls import Call, Failure, Response
from tensorferry.protocol.segments import Segment


class Model:
    def __init__(self) -> None:
        self.versions: dict[str, Version] = {}
        self.default = ""
        self.history: list[str] = []  # the versions that `rollback` returns to, the latest last
        self.sizes: dict[str, int] = {}  # the workers and batch size that later versions keep


class Models:
    name = native.NAME
    has_started = False
    is_draining = False
    takes_sequences = True

    def __init__(self, config: Config, zygote: Zygote) -> None:
        self.config = config
        self.max_request = config.limits.request
        self.transfers = Transfers(max(config.limits))
        self.metrics = Metrics()
        self.by_name: dict[str, Model] = {}
        # Held during a change. Other models can change meanwhile.
        self.locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._loaded: set[Version] = set()  # also those that are still loading, or draining
        self._zygote = zygote
        self.threads = 0
        self.keeper = Keeper(config.start)
        self.scaler = Scaler(self._loaded, self.is_published, zygote, config.idle_timeout)
        self.sessions = Sessions(config.sessions, self)
        self._turns = itertools.count()
        self._endings: set[asyncio.Future[bool]] = set()
        self._segment: Segment | None = None  # for a worker to try whether it can share memory
        with contextlib.suppress(OSError):
            self._segment = Segment(1)

    # Calls

    def find(self, name: str, version: str = "") -> Version:
        if (model := self.by_name.get(name)) is None:
            raise calls.no_model(name)
        if (found := model.versions.get(version or model.default)) is None:
            raise calls.no_version(name, version)
        return found

    def admit(self, name: str, version: str, size: int) -> Version:
        """The version, if its queue has room for a call of that size."""
        found = self.find(name, version)
        try:
            found.check_room(size)
        except Failure as failure:
            found.tally.count_refusal(failure)
            failure.version = found.model.version
            raise
        return found

    def is_published(self, version: Version) -> bool:
        model = self.by_name.get(version.model.name)
        return model is not None and model.versions.get(version.model.version) is version

    def sole_model(self) -> str:
        first = self.config.start.models
        return next(iter(first)) if len(first) == 1 else ""

    def model_names(self) -> Collection[str]:
        return self.by_name.keys()

    def versions_of(self, name: str) -> Collection[str]:
        if name not in self.by_name:
            raise calls.no_model(name)
        return self.by_name[name].versions.keys()

    def run(self, call: Call) -> AsyncGenerator[Response, None]:
        return run_call(call, self.admit, self.sessions, self.transfers)

    def is_ready(self, name: str = "", version: str = "") -> bool:
        """Whether the model, or else the server, should be sent calls."""
        if name:
            return self.find(name, version).takes_calls and not self.is_draining
        defaults = map(self.find, self.by_name)
        is_failing = any(each.is_failing and each.bounds.least for each in defaults)
        return self.has_started and not self.is_draining and not is_failing

    def check(self) -> None:
        now = time.monotonic()
        for version in list(self._loaded):
            version.check(now)
            version.tally.remember(now)
        self.sessions.check(now)
        if self.has_started:
            self.scaler.check(now)

    # Changes

    async def load_first(self) -> list[Version]:
        """Start to load the archives that the server was given. Calls to them wait from now on."""
        versions = []
        for name, start in self.config.start.models.items():
            for archive in start.archives:
                plan = native.plan(archive, self.config, start.chosen[archive.version])
                versions.append(await self.unpacked(archive, plan, archive.path.name, archive.path))
                self.publish(versions[-1])
            model = self.by_name[name]
            model.default = start.default
            model.history = list(start.earlier_defaults)
            model.sizes = dict(start.sizes)
        check_uses((each.model.name, each.plan.uses) for each in versions)
        self.share_threads({name: self.find(name).plan.workers.least for name in self.by_name})
        for version in versions:
            version.resize(version.plan.workers, version.plan.workers.least)
        return versions

    async def preload(self) -> None:
        """Wait for the zygote's imports, or a first call would have to."""
        imports = {self._preload_for(version) for version in self._loaded}
        if not all(await asyncio.gather(*map(asyncio.shield, imports))):
            raise Error("the process that workers fork from has ended; the server's log says why")

    async def unpacked(self, archive: ArchiveFacts, plan: Plan, url: str, origin: Path) -> Version:
        """A version with no workers, which gets no calls until `publish`."""
        folder = Path(tempfile.mkdtemp(dir=Path.cwd() / "store"))
        names = without_tensorferry(archive.files)
        unpacking = asyncio.ensure_future(asyncio.to_thread(unpack, archive, folder, names))
        try:
            await asyncio.shield(unpacking)
            if self.has_started:
                plans = [plan, *(each.plan for each in self._loaded)]
                check_uses((each.model.name, each.uses) for each in plans)
        except BaseException:
            unpacking.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))
            raise
        tally = self.metrics.tally(plan.model.name, plan.model.version)
        turn = next(self._turns)
        version = Version(plan, url, origin, folder, tally, turn, self)
        self._loaded.add(version)
        return version

    def publish(self, version: Version) -> Version | None:
        """Let calls find the version. Returns the one of the same number that it replaces."""
        model = self.by_name.setdefault(version.model.name, Model())
        number = version.model.version
        replaced = model.versions.get(number)
        model.versions[number] = version
        model.default = model.default or number
        self.share_threads()
        return replaced

    def make_default(self, version: Version, *, goes_back: bool = False) -> None:
        model = self.by_name[version.model.name]
        number = version.model.version
        if number != model.default:
            model.history = [each for each in model.history if each != number]
            model.history += [] if goes_back else [model.default]
            model.default = number
        self.share_threads()

    def check_unused(self, name: str) -> None:
        """Call before a model's last version goes."""
        if user := next((each for each in self._loaded if name in each.plan.uses), None):
            raise Error(f'{user.title} uses the model "{name}"; remove that one first')

    def withdraw(self, version: Version) -> None:
        name = version.model.name
        number = version.model.version
        model = self.by_name[name]
        del model.versions[number]
        model.history = [each for each in model.history if each != number]
        if not model.versions:
            del self.by_name[name]

    def resize(
        self, version: Version, bounds: Bounds, grace: float | None, at_least: int = 0
    ) -> asyncio.Future[bool]:
        """The version keeps its workers if their number is within the bounds, and `at_least`.

        The future says whether calls were cut after `grace` seconds. It need not be awaited.
        """
        count = min(max(version.wanted, bounds.least, at_least), bounds.most)
        shrinks = count < max(len(version.workers), version.wanted)
        is_spare = self.is_published(version) and version is not self.find(version.model.name)
        self.share_threads({version.model.name: count} if count and not is_spare else {})
        version.resize(bounds, count)
        return self._in_background(_settle(version, count, grace if shrinks else None))

    def unload(self, version: Version, grace: float | None) -> asyncio.Future[bool]:
        """As `resize`, for a version that calls no longer find."""

        async def unload(stopping: asyncio.Future[bool]) -> bool:
            try:
                return await stopping
            finally:
                self._loaded.discard(version)
                await asyncio.to_thread(shutil.rmtree, version.folder, ignore_errors=True)

        self.sessions.end_all_of(version)
        return self._in_background(unload(self.resize(version, STOPPED, grace)))

    # Its versions call these.

    def load_on_demand(self, version: Version) -> None:
        self.scaler.load(version)

    def start_worker(self, version: Version, turn: int) -> Worker:
        self._preload_for(version)
        load = {
            "model": version.model._asdict() | {"limits": tuple(version.model.limits)},
            "folder": str(version.folder),
            "gpus": (turn, *version.plan.gpus),
            "threads": self.threads,
            "hidden_variables": self.config.hidden_variables,
            "no_sharing": self.config.no_sharing,
            "segment": self._segment and tuple(self._segment.reference),
        }
        return Worker(version, self, self._zygote, turn, load)

    def share_threads(self, coming: Mapping[str, int] = {}) -> None:
        """Divide the cores among the workers of default versions, as the rest are mostly idle.

        `coming` has the numbers of workers that models are about to have.
        """
        if self.config.cores is None:
            return
        counts = {**{name: self.find(name).wanted for name in self.by_name}, **coming}
        threads = max(1, self.config.cores // max(sum(counts.values()), 1))
        if threads != self.threads:
            self.threads = threads
            for worker in self._workers():
                worker.set_threads(threads)

    def _preload_for(self, version: Version) -> asyncio.Future[bool]:
        """Workers that come and go should not each import what their model needs."""
        shares = version.plan.is_exported and version.bounds.least < version.bounds.most
        return self._zygote.preload(link.IMPORT_EXPORT if shares else link.IMPORT_USUAL)

    def _workers(self) -> list[Worker]:
        return [worker for version in self._loaded for worker in version.workers]

    def _in_background(self, work: Any) -> asyncio.Future[bool]:
        """Goes on even if the command that asked for it is killed."""
        task = asyncio.ensure_future(work)
        self._endings.add(task)
        task.add_done_callback(self._endings.discard)
        waiting = asyncio.shield(task)
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        return waiting


async def _settle(version: Version, count: int, grace: float | None) -> bool:
    try:
        await asyncio.wait_for(version.settled(), grace)
    except asyncio.TimeoutError:
        if version.wanted != count:  # a later change has taken over, with a grace of its own
            return False
        has_calls = any(worker.is_leaving and worker.jobs for worker in version.workers)
        has_calls |= not version.bounds.most and not version.is_idle
        version.cut_calls()
        await version.settled()
        return has_calls
    return False
