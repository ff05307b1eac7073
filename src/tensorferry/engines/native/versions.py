"""One version of a model: its queue, and the workers that it keeps running."""

from __future__ import annotations

import asyncio
import collections
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from tensorferry.engines.native.config import STOPPED, Bounds, Plan
from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.reporting.metrics import Tally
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


class Host(Protocol):
    """The server that a version belongs to."""

    threads: int  # each worker's share of the cores

    def start_worker(self, version: Version, turn: int) -> Worker: ...

    def load_on_demand(self, version: Version) -> None:
        """A call waits for the version, which has no workers."""

    def share_threads(self) -> None:
        """The number of workers has changed."""


class Version:
    """Its workers have turns from `first_turn` on, and so take different GPUs where they can."""

    error: str | None = None  # why its workers fail, until one works again
    failed_at = -math.inf  # when a worker last failed

    def __init__(
        self,
        plan: Plan,
        url: str,
        archive: Path,
        folder: Path,
        tally: Tally,
        first_turn: int,
        host: Host,
    ) -> None:
        self.plan = plan
        self.model = plan.model
        self.title = f'model "{plan.model.name}" (version {plan.model.version})'
        self.url = url  # as it was registered
        self.archive = archive  # only to show; it may be a path on the host that deployed it
        self.folder = folder
        self.tally = tally
        self._first_turn = first_turn
        self._failed_turns: set[int] = set()  # skipped until a worker loads, as a GPU may be gone
        self._host = host
        self.queue: collections.deque[Job] = collections.deque()
        self._queued_bytes = 0
        self._most_bytes = max(_LEAST_QUEUE_BYTES, plan.model.limits.request)
        self.workers: list[Worker] = []
        self._free: list[Worker] = []
        self.bounds = STOPPED
        self.wanted = 0  # within the bounds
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
        return not self.queue and not any(worker.jobs for worker in self.workers)

    @property
    def is_loading(self) -> bool:
        """Never true of one that loads on demand, whose calls are meant to wait."""
        return self.bounds.least > 0 and self._load_error is None and not self.is_ready

    @property
    def is_failing(self) -> bool:
        """One that loads on demand fails only until a call may try it again."""
        is_tried = self._backoff is not None if self.bounds.is_on_demand else self.wanted > 0
        return self._load_error is not None and is_tried and not self.is_ready

    @property
    def takes_calls(self) -> bool:
        return self.is_ready or (self.bounds.is_on_demand and not self.is_failing)

    @property
    def is_warm(self) -> bool:
        return self._count_ready() >= self.wanted

    @property
    def keeps_state(self) -> bool:
        """Whether its answers may depend on the calls that a worker has had before."""
        return any(w.facts.get("keeps_state") and not w.is_leaving for w in self.workers)

    @property
    def lacks_workers(self) -> bool:
        """Whether calls wait for a worker, and not just for their batch to fill."""
        return bool(self.queue) and not self._free

    def check_room(self, size: int) -> None:
        if self._free and not self.queue:
            return
        self.check_running()
        has_bytes = self._queued_bytes + size <= self._most_bytes
        if len(self.queue) >= max(self.plan.queue_size, self._batch_to_fill()) or not has_bytes:
            raise calls.no_worker(self.model.name, "its queue is full")

    def check_running(self) -> None:
        if not self.bounds.most:
            raise calls.no_worker(self.model.name, "it has no workers; scale it up")
        if self.is_failing:
            raise self._fails_to_load()

    def submit(self, job: Job) -> None:
        """Call `check_room` first."""
        job.holder = self
        job.tally = self.tally
        self.queue.append(job)
        self._queued_bytes += job.size
        self._dispatch()

    def tell(self, job: Job, state: int) -> None:
        assert state == link.LEFT
        self.queue.remove(job)
        self._queued_bytes -= job.size
        job.holder = None
        job.release_body()
        job.count_abandoned()
        if not self.wanted:
            self._adjust()

    def resize(self, bounds: Bounds, count: int) -> None:
        """Workers that are too many end once they have finished their calls."""
        self._kept_for_queue = self.wanted or min(self.bounds.most, 1) or self._kept_for_queue
        self.bounds = bounds
        self.wanted = count
        if count or not bounds.is_on_demand:  # unloading does not show that it can load
            self._note_recovery()
        self._load_error = None
        self._end_backoff()

    def want(self, count: int) -> None:
        """Change the number of workers, within the bounds."""
        self.wanted = count
        self._host.share_threads()  # first, as a new worker loads with its share
        self.resize(self.bounds, count)

    async def warm(self) -> None:
        """Wait until as many workers as wanted take calls. Raises `LoadFailed`."""
        await self._until(lambda: self.is_warm)

    async def settled(self) -> None:
        """As `warm`, but also until the workers that are too many have ended."""
        await self._until(lambda: len(self.workers) == self._count_ready() == self.wanted)

    def cut_calls(self) -> None:
        """Do not wait any longer for the workers that are too many."""
        if not self.bounds.most:
            self.fail_queue(calls.no_worker(self.model.name, "its workers have been stopped"))
            self._adjust()
        for worker in self.workers:
            if worker.is_leaving:
                worker.kill()

    def fail_queue(self, failure: calls.Failure) -> None:
        jobs, self.queue = self.queue, collections.deque()
        self._queued_bytes = 0
        for job in jobs:
            job.holder = None
            job.release_body()
            job.fail(failure)

    def check(self, now: float) -> None:
        """Called several times a second, to end what has taken too long."""
        for worker in self.workers:
            worker.release_segments()
            waited = now - worker.active_at
            is_running = any(not job.is_paused for job in worker.jobs.values())
            if worker.inner_call:
                pass  # the other model has timeouts of its own
            elif worker.is_held_up:
                self._cut_stalled_stream(worker, now)
            elif is_running and waited > (limit := self.model.response_timeout):
                worker.kill(f"a call ran past the responseTimeout of {limit:g} s")
            elif not worker.is_ready and waited > (limit := self.model.startup_timeout):
                worker.kill(f"loading took longer than its startupTimeout of {limit:g} s")

    # Its workers call these.

    def worker_is_free(self, worker: Worker) -> None:
        """It takes a batch, though it may have open streams."""
        if worker.is_leaving:
            if not worker.jobs:
                worker.kill()
            return
        if not worker.has_answered:
            self._failed_turns.clear()
            worker.active_at = time.monotonic()  # its time to load is no idle time
            worker.set_threads(self._host.threads)  # which may have changed as it started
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
        if worker.error:
            self.failed_at = time.monotonic()
        is_missed = sum(not other.is_leaving for other in self.workers) < self._target()
        if worker.error and (worker.is_ready or not is_missed):
            _log.error("%s", printable(f"a worker of {self.title} has ended: {worker.error}"))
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
            if self._free[-1].jobs:  # it has open streams, and another may have fewer
                self._free.sort(key=lambda worker: -len(worker.jobs))
            worker = self._free.pop()
            worker.run([batch, *self._ahead_for(worker)] if queue else [batch])
        if not self.wanted:
            self._adjust()
            if queue and self.bounds.is_on_demand:
                self._host.load_on_demand(self)

    def _ahead_for(self, worker: Worker) -> list[list[Job]]:
        """Further calls, so that a quick worker need not wait for the front after each.

        Only where no other worker could take them, and no later call could share their batch.
        """
        if self.model.batch_size > 1 or self.bounds.most > 1 or not worker.is_quick():
            return []
        # Its streams need their steps, and only a TensorHandler skips a call whose caller has left.
        if worker.jobs or worker.facts["shares_passes"] is None:
            return []
        jobs = [self.queue.popleft() for _ in range(min(len(self.queue), link.MAX_AHEAD))]
        self._queued_bytes -= sum(job.size for job in jobs)
        return [[job] for job in jobs]

    def _waits_for_batch(self) -> bool:
        if self._batch_timer:
            self._batch_timer.cancel()
        wait = self.queue[0].queued_at + self.model.batch_delay - time.monotonic()
        if wait <= 0 or not self.wanted:
            return False
        self._batch_timer = asyncio.get_running_loop().call_later(max(wait, 1e-3), self._dispatch)
        return True

    def _target(self) -> int:
        return self._kept_for_queue if self.queue and not self.bounds.most else self.wanted

    def _adjust(self) -> None:
        target = self._target()
        staying = [worker for worker in self.workers if not worker.is_leaving]
        staying.sort(key=lambda worker: (not worker.is_ready, not worker.jobs, -worker.active_at))
        for worker in staying[target:]:
            worker.is_leaving = True
            if worker in self._free:
                self._free.remove(worker)
            if not worker.jobs:
                worker.kill()
        # One that has failed counts until its process is gone, as it may fill a GPU.
        coming = len(staying) + sum(w.is_leaving and not w.jobs for w in self.workers)
        while coming < self._target() and not self._backoff:
            coming += 1
            taken = {worker.turn for worker in self.workers} | self._failed_turns
            turn = next(n for n in itertools.count(self._first_turn) if n not in taken)
            try:
                self.workers.append(self._host.start_worker(self, turn))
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
            self._failed_turns.add(worker.turn)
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
        self.error = self._load_error = f"{self.title} failed to load: {why}"
        _log.error("%s", printable(self.error))
        self._count_failure()
        self._changed.set()
        if not self.is_ready:
            self.fail_queue(self._fails_to_load())
        if self.wanted > self.bounds.least:  # only more calls lead to another try
            self.wanted -= 1
            self._host.share_threads()

    def _fails_to_load(self) -> calls.Failure:
        return calls.no_worker(self.model.name, "it fails to load; tensorferry status says why")

    def _cut_stalled_stream(self, worker: Worker, now: float) -> None:
        """A stream may wait for its reader, but not while other calls wait for its worker."""
        waiting = [job for job in worker.jobs.values() if not job.has_ended and not job.is_closed]
        if not self.queue and all(job.is_paused for job in waiting):
            return
        for job in waiting:
            if job.is_paused and job.unread and now - job.unread.moved_at > PAUSE_S:
                job.cut(calls.unread_stream(self.model.limits.large_response))
                return
