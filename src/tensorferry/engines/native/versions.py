"""One version of a model: its queue, and the workers that it keeps running."""

from __future__ import annotations

import asyncio
import collections
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorferry.engines.native.config import Plan
from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.metrics import Tally
from tensorferry.engines.native.workers import Worker
from tensorferry.errors import Error, printable
from tensorferry.front.transfers import PAUSE_S
from tensorferry.protocol import calls, link

_LEAST_QUEUE_BYTES = 2**30
_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 30.0
_log = logging.getLogger(__name__)


class LoadFailed(Error):
    pass


class Version:
    """Its workers have turns from `first_turn` on, and so take different GPUs where they can."""

    error: str | None = None  # why its workers fail, until one works again

    def __init__(
        self,
        plan: Plan,
        url: str,
        archive: Path,
        folder: Path,
        tally: Tally,
        first_turn: int,
        start_worker: Callable[[Version, int], Worker],
    ) -> None:
        self.plan = plan
        self.model = plan.model
        self.url = url  # as it was registered
        self.archive = archive
        self.folder = folder
        self.tally = tally
        self._first_turn = first_turn
        self._start_worker = start_worker
        self.queue: collections.deque[Job] = collections.deque()
        self._queued_bytes = 0
        self._most_bytes = max(_LEAST_QUEUE_BYTES, plan.model.limits.request)
        self.workers: list[Worker] = []
        self._free: list[Worker] = []
        self.wanted = 0
        self.max_workers = 0  # only reported, as on TorchServe
        self._kept_for_queue = 0  # workers that stay until the queue is empty, if none is wanted
        self._failures = 0  # in a row
        self._deaths = 0  # in a row, of workers that loaded but never answered
        self._load_error: str | None = None
        self._backoff: asyncio.TimerHandle | None = None
        self._batch_timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self._count_ready() > 0

    @property
    def is_idle(self) -> bool:
        return not self.queue and not any(worker.batch for worker in self.workers)

    @property
    def is_loading(self) -> bool:
        return self.wanted > 0 and self._load_error is None and not self.is_ready

    @property
    def is_failing(self) -> bool:
        return self._load_error is not None and self.wanted > 0 and not self.is_ready

    def check_room(self, size: int) -> None:
        if self._free and not self.queue:
            return
        if not self.wanted:
            raise calls.no_worker(self.model.name, "it has no workers; scale it up")
        if self.is_failing:
            raise self._fails_to_load()
        has_bytes = self._queued_bytes + size <= self._most_bytes
        if len(self.queue) >= max(self.plan.queue_size, self._batch_to_fill()) or not has_bytes:
            raise calls.no_worker(self.model.name, "its queue is full")

    def submit(self, job: Job) -> None:
        """Call `check_room` first."""
        job.holder = self
        self.queue.append(job)
        self._queued_bytes += job.size
        self._dispatch()

    def tell(self, job: Job, state: int) -> None:
        assert state == link.LEFT
        self.queue.remove(job)
        self._queued_bytes -= job.size
        job.holder = None
        job.release_body()
        self.tally.count_abandoned(job)
        if not self.wanted:
            self._adjust()

    def resize(self, count: int) -> None:
        """Workers that are too many end once they have finished their calls."""
        self._kept_for_queue = self.wanted or self._kept_for_queue
        self.wanted = self.max_workers = count
        self._note_recovery()
        self._load_error = None
        self._end_backoff()

    async def warm(self) -> None:
        """Wait until as many workers as wanted take calls. Raises `LoadFailed`."""
        await self._until(lambda: self._count_ready() >= self.wanted)

    async def settled(self) -> None:
        """As `warm`, but also until the workers that are too many have ended."""
        await self._until(lambda: len(self.workers) == self._count_ready() == self.wanted)

    def cut_calls(self) -> None:
        """Do not wait any longer for the workers that are too many."""
        if not self.wanted:
            self._fail_queue(calls.no_worker(self.model.name, "its workers have been stopped"))
            self._adjust()
        for worker in self.workers:
            if worker.is_leaving:
                worker.kill()

    def check(self, now: float) -> None:
        """Called several times a second, to end what has taken too long."""
        for worker in self.workers:
            worker.release_segments()
            waited = now - worker.active_at
            paused = [job for job in worker.batch.values() if job.is_paused and not job.has_ended]
            if paused:
                self._cut_stalled_streams(worker, paused, now)
            elif worker.batch and waited > (limit := self.model.response_timeout):
                worker.kill(f"a call ran past the responseTimeout of {limit:g} s")
            elif not worker.is_ready and waited > (limit := self.model.startup_timeout):
                worker.kill(f"loading took longer than its startupTimeout of {limit:g} s")

    # Its workers call these.

    def worker_is_free(self, worker: Worker) -> None:
        if worker.is_leaving:
            worker.kill()
            return
        if not worker.has_answered:
            self._changed.set()
        if self.error or self._failures or self._deaths:
            self._note_recovery(has_answered=worker.has_answered)
        self._free.append(worker)
        if self.queue or not self.wanted:
            self._dispatch()

    def worker_has_failed(self, worker: Worker, unstarted: Sequence[Job]) -> None:
        if worker in self._free:
            self._free.remove(worker)
        self.queue.extendleft(reversed(unstarted))
        for job in unstarted:
            job.holder = self
            self._queued_bytes += job.size
        for job in unstarted:
            if job.is_closed:
                self.tell(job, link.LEFT)
        self._dispatch()

    def worker_has_ended(self, worker: Worker) -> None:
        self.workers.remove(worker)
        is_missed = sum(not other.is_leaving for other in self.workers) < self._target()
        if worker.error and (worker.is_ready or not is_missed):
            _log.error("%s", printable(f"a worker of {self._title()} has ended: {worker.error}"))
        if worker.error and is_missed:
            self._note_failure(worker, worker.error)
        self._adjust()
        self._changed.set()

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not self._load_error:
            if holds():
                return
            self._changed.clear()
            await self._changed.wait()
        raise LoadFailed(self._load_error)

    def _count_ready(self) -> int:
        return sum(worker.is_ready and not worker.is_leaving for worker in self.workers)

    def _batch_to_fill(self) -> int:
        return self.model.batch_size if self._free else 0

    def _dispatch(self) -> None:
        queue = self.queue
        model = self.model
        while queue and self._free:
            if model.batch_delay and len(queue) < model.batch_size and self._waits_for_batch():
                return
            batch = [queue.popleft()]
            while queue and len(batch) < model.batch_size:
                batch.append(queue.popleft())
            for job in batch:
                self._queued_bytes -= job.size
            self._free.pop().run(batch)
        if not self.wanted:
            self._adjust()

    def _waits_for_batch(self) -> bool:
        if self._batch_timer:
            self._batch_timer.cancel()
        wait = self.queue[0].queued_at + self.model.batch_delay - time.monotonic()
        if wait <= 0 or not self.wanted:
            return False
        self._batch_timer = asyncio.get_running_loop().call_later(max(wait, 1e-3), self._dispatch)
        return True

    def _target(self) -> int:
        return self.wanted or (self._kept_for_queue if self.queue else 0)

    def _adjust(self) -> None:
        target = self._target()
        staying = [worker for worker in self.workers if not worker.is_leaving]
        staying.sort(key=lambda worker: (not worker.is_ready, not worker.batch))
        for worker in staying[target:]:
            worker.is_leaving = True
            if worker in self._free:
                self._free.remove(worker)
            if not worker.batch:
                worker.kill()
        # One that has failed counts until its process is gone, as it may fill a GPU.
        coming = len(staying) + sum(w.is_leaving and not w.batch for w in self.workers)
        while coming < target and not self._backoff:
            coming += 1
            taken = {worker.turn for worker in self.workers}
            turn = next(n for n in itertools.count(self._first_turn) if n not in taken)
            try:
                self.workers.append(self._start_worker(self, turn))
            except OSError as error:
                self._failures += 1  # so that the next try waits
                self._failed_to_load(f"no process could be started: {error}")

    def _end_backoff(self) -> None:
        if self._backoff:
            self._backoff.cancel()
            self._backoff = None
        self._dispatch()
        self._adjust()
        self._changed.set()

    def _note_failure(self, worker: Worker, why: str) -> None:
        if not worker.is_ready:
            self._failed_to_load(why)
            return
        self._deaths += not worker.has_answered
        self.error = f"a worker ended: {why}"
        if worker.has_begun_a_call:  # a request that kills its worker must not keep others waiting
            self._failures = 0
            self._end_backoff()
        else:
            self._count_failure()

    def _note_recovery(self, *, has_answered: bool = False) -> None:
        """One worker that is well says nothing about another that keeps failing."""
        if self._count_ready() < self.wanted:
            return
        if has_answered:
            self._failures = self._deaths = 0
        # If workers keep ending after they have loaded, one more that has loaded proves nothing.
        if self._deaths <= 1:
            self.error = None
        self._load_error = None

    def _count_failure(self) -> None:
        """The first failure is repaired at once."""
        self._failures += 1
        if self._failures > 1 and not self._backoff:
            pause = min(_FIRST_BACKOFF_S * 2 ** min(self._failures - 2, 16), _LONGEST_BACKOFF_S)
            self._backoff = asyncio.get_running_loop().call_later(pause, self._end_backoff)

    def _failed_to_load(self, why: str) -> None:
        self.error = self._load_error = f"{self._title()} failed to load: {why}"
        _log.error("%s", printable(self.error))
        self._count_failure()
        self._changed.set()
        if not self.is_ready:
            self._fail_queue(self._fails_to_load())

    def _fails_to_load(self) -> calls.Failure:
        return calls.no_worker(self.model.name, "it fails to load; tensorferry status says why")

    def _fail_queue(self, failure: calls.Failure) -> None:
        jobs, self.queue = self.queue, collections.deque()
        self._queued_bytes = 0
        for job in jobs:
            job.holder = None
            job.release_body()
            self.tally.count_failure(job, failure)
            job.put(failure)

    def _cut_stalled_streams(self, worker: Worker, paused: Sequence[Job], now: float) -> None:
        """A stream may wait for its reader, but not while other calls wait for its worker."""
        others = [job for job in worker.batch.values() if not job.has_ended and not job.is_paused]
        for job in paused:
            if (self.queue or others) and job.unread and now - job.unread.moved_at > PAUSE_S:
                failure = calls.unread_stream(self.model.limits.large_response)
                self.tally.count_failure(job, failure)
                job.cut(failure)

    def _title(self) -> str:
        return f'model "{self.model.name}" (version {self.model.version})'
