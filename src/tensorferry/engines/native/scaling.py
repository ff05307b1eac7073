"""Moves each version's workers within its bounds, by its calls and by the memory that is left."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
import weakref
from collections.abc import Callable, Collection

import psutil

from tensorferry.engines import machine
from tensorferry.engines.native.versions import Version
from tensorferry.engines.native.zygote import Zygote
from tensorferry.errors import printable
from tensorferry.protocol import calls

_LONG_WAIT_S = 1.0  # of calls waiting without a break, after which a worker is added
_AFTER_FAILURE_S = 60.0  # in which none is added, as it would probably fail too
_LEAST_STAY_S = 2.0  # before a model makes room for another, so that those in use take turns
_WORKER_BYTES = 2**24  # of a worker's own, whatever its model
_POLL_S = 0.02
_MIB = 2**20
_log = logging.getLogger(__name__)


class Scaler:
    """Adding a worker takes a second of waiting calls, and ending one takes `idle_timeout`. That
    gap keeps the number from flapping.

    `versions` are all that may have workers, and `is_published` tells those that calls can find.
    """

    def __init__(
        self,
        versions: Collection[Version],
        is_published: Callable[[Version], bool],
        zygote: Zygote,
        idle_timeout: float,
    ) -> None:
        self._versions = versions
        self._is_published = is_published
        self._zygote = zygote
        self._idle_timeout = idle_timeout
        self._waiting_since: dict[Version, float] = {}
        self._measured: weakref.WeakKeyDictionary[Version, int] = weakref.WeakKeyDictionary()
        self._left_alone: weakref.WeakSet[Version] = weakref.WeakSet()  # as the log has said
        self._loads: dict[Version, asyncio.Future[None]] = {}  # waiting for memory, in order

    def check(self, now: float) -> None:
        """Called several times a second."""
        ranged = [each for each in self._versions if each.bounds.least < each.bounds.most]
        for version in ranged:
            if version.keeps_state and version not in self._left_alone:
                self._left_alone.add(version)
                _say(version, "keeps state between calls, so its workers do not follow the load")
        running = list(filter(self._may_change, ranged))
        short = [each for each in running if _could_use_a_worker(each, now)]
        self._waiting_since = {each: self._waiting_since.get(each, now) for each in short}
        for version in running:
            if now - self._waiting_since.get(version, now) >= _LONG_WAIT_S:
                self._add_worker(version)
            elif version.wanted > version.bounds.least:
                self._end_idle_worker(version, now)
        if running and machine.spare_memory() < 0:
            self._free_some(least_stay=0)

    def load(self, version: Version) -> None:
        """Start the first worker of a version that loads on demand, as soon as it fits."""
        if version in self._loads:
            return
        if self._fits_now(version):
            self._start(version)
            return
        self._loads[version] = asyncio.ensure_future(self._load_in_turn(version))

    async def make_room(self, version: Version, workers: int) -> None:
        """Unload idle models until that many more workers fit, or none is left to unload."""
        while workers > 0 and self._spare() < workers * self._peak(version) and self._free_some():
            await asyncio.sleep(_POLL_S)

    def _may_change(self, version: Version) -> bool:
        """A new worker would lack the state that the model keeps, and no caller would be told."""
        return version.wanted > 0 and self._is_published(version) and not version.keeps_state

    def _fits_now(self, version: Version) -> bool:
        """Whether one more worker fits, in memory that no other model is waiting for."""
        return not self._loads and self._spare() >= self._peak(version)

    def _add_worker(self, version: Version) -> None:
        """It never unloads another model, whose calls would wait far longer than these."""
        self._measure(version)
        if self._fits_now(version):
            _say(version, f"gets worker {version.wanted + 1}, as its calls are waiting")
            version.want(version.wanted + 1)

    def _end_idle_worker(self, version: Version, now: float) -> None:
        """Calls go to the worker that was busy last, so one that is not needed stays idle."""
        if version.queue or not version.is_warm:
            return
        idle = [w.active_at for w in version.workers if not w.jobs and not w.is_leaving]
        if now - min(idle, default=now) > self._idle_timeout:
            what = "ends a worker" if version.wanted > 1 else "unloads"
            _say(version, f"{what} after {self._idle_timeout:g} s without a call for it")
            self._measure(version)
            version.want(version.wanted - 1)

    async def _load_in_turn(self, version: Version) -> None:
        give_up_at = time.monotonic() + version.model.response_timeout
        try:
            while _awaits_load(version):
                # A waiting worker holds memory that those ahead in the line may be waiting for.
                if version is next(iter(self._loads)) or _holds_up_a_worker(version):
                    self._try_to_load(version, may_wait=time.monotonic() < give_up_at)
                if _awaits_load(version):
                    await asyncio.sleep(_POLL_S)
        finally:
            del self._loads[version]

    def _try_to_load(self, version: Version, *, may_wait: bool) -> None:
        spare = self._spare()
        need = self._need(version)
        if spare >= self._peak(version):
            self._start(version)
        elif self._is_freeing():  # a process that is ending shows no memory, though it holds some
            pass
        elif spare + self._held_for_now(version) < need:  # so unloading the others would be in vain
            _refuse(version, need, spare)
        elif self._free_some():
            pass
        elif spare >= need:
            self._start(version)
        elif not may_wait:
            _refuse(version, need, spare)

    def _start(self, version: Version) -> None:
        _say(version, "loads for a call")
        version.want(1)

    def _free_some(self, least_stay: float = _LEAST_STAY_S) -> bool:
        """Unload the idle model that was used least recently. False if no memory is on its way."""
        if self._is_freeing():
            return True
        on_demand = (each for each in self._versions if each.bounds.is_on_demand)
        idle = (v for v in on_demand if self._may_change(v) and v.is_idle and v.is_warm)
        if (version := min(idle, key=_last_used, default=None)) is None:
            return False
        if time.monotonic() - min(w.ready_at for w in version.workers) >= least_stay:
            _say(version, "unloads, as memory is short")
            self._measure(version)
            version.want(0)
        return True

    def _is_freeing(self) -> bool:
        return any(w.is_leaving and not w.jobs for each in self._versions for w in each.workers)

    def _spare(self) -> int:
        """Without what the workers that are still loading are about to take."""
        return machine.spare_memory() - sum(map(self._about_to_take, self._versions))

    def _about_to_take(self, version: Version) -> int:
        loading = sum(not w.is_ready and not w.is_leaving for w in version.workers)
        return loading and loading * self._peak(version)

    def _held_for_now(self, waiting: Version) -> int:
        """The most memory that could come free, once other models have loaded or fallen idle."""
        held = sum(map(self._about_to_take, self._versions))
        for version in self._versions:
            may_unload = version.bounds.is_on_demand and not version.keeps_state
            going = [w for w in version.workers if w.is_leaving or may_unload]
            if _holds_up_a_worker(waiting) and any(w.inner_call for w in going):
                continue  # it may fall idle only once `waiting` has loaded
            held += sum(self._taken_by(worker.pid) + _WORKER_BYTES for worker in going)
        return held

    def _need(self, version: Version) -> int:
        """A worker's memory: what one was seen to take, or else its archive's size."""
        return self._measured.get(version, version.plan.size) + _WORKER_BYTES

    def _peak(self, version: Version) -> int:
        """While it loads, a worker may hold its weights twice."""
        return self._need(version) + version.plan.size

    def _measure(self, version: Version) -> None:
        if taken := [self._taken_by(worker.pid) for worker in version.workers if worker.is_ready]:
            self._measured[version] = max(taken)

    def _taken_by(self, pid: int) -> int:
        """What a worker has allocated since it forked."""
        return max(_allocated(pid) - _allocated(self._zygote.pid), 0)


def _allocated(pid: int) -> int:
    """Without mapped files, which are page cache."""
    with contextlib.suppress(psutil.Error, ValueError):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def _could_use_a_worker(version: Version, now: float) -> bool:
    may_grow = version.wanted < version.bounds.most and now - version.failed_at > _AFTER_FAILURE_S
    return may_grow and version.lacks_workers and version.is_warm


def _awaits_load(version: Version) -> bool:
    return bool(version.queue) and version.bounds.is_on_demand and not version.wanted


def _holds_up_a_worker(version: Version) -> bool:
    return any(job.holds_up_a_worker for job in version.queue)


def _last_used(version: Version) -> float:
    return max((w.active_at for w in version.workers if not w.is_leaving), default=math.inf)


def _refuse(version: Version, need: int, spare: int) -> None:
    sizes = f"it needs about {need / _MIB:,.0f} MiB, and {max(spare, 0) / _MIB:,.0f} MiB are spare"
    why = f"there is not enough memory to load it: {sizes}"
    version.error = why
    _log.error("%s", printable(f"{version.title}: {why}"))
    version.fail_queue(calls.no_worker(version.model.name, why))


def _say(version: Version, what: str) -> None:
    _log.info("%s", printable(f"{version.title} {what}"))
