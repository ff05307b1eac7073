"""One deployment as a front sees it: a queue, and the replicas that Ray runs just now."""

from __future__ import annotations

import collections
import random
import ssl
import time
from typing import NamedTuple

from tensorferry.engines.native.config import Plan
from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.reporting.metrics import Metrics, Tally
from tensorferry.engines.ray.remote import Remote
from tensorferry.engines.ray.table import Demand, Sighting
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Failure

_LEAST_QUEUE_BYTES = 2**30
_MOST_REFUSALS = 2
_MAX_RESENT_BYTES = 2**22


class _Wish(NamedTuple):
    version: str  # empty if any will do
    refused_by: list[Remote]


class Deployment:
    """During an update, its replicas may run different versions."""

    def __init__(self, plan: Plan, metrics: Metrics, node: str, tls: ssl.SSLContext | None):
        self.plan = plan
        self.most_unread = plan.model.limits.large_response
        self._metrics = metrics
        self._node = node
        self._tls = tls
        self.queue: collections.deque[Job] = collections.deque()
        self.replicas: list[Remote] = []
        self._wishes: dict[Job, _Wish] = {}  # of every call that has not ended
        self._status = ""
        self.has_loaded = False
        self._has_lost_a_replica = False
        self._call_seconds = 0.0
        self._counted_at = time.monotonic()

    @property
    def is_ready(self) -> bool:
        return any(replica.is_ready for replica in self.replicas)

    @property
    def is_failing(self) -> bool:
        return self._status == "DEPLOY_FAILED" and not self.replicas

    @property
    def runs_here(self) -> bool:
        return any(each.is_ready and each.place.node == self._node for each in self.replicas)

    def see(self, sighting: Sighting) -> None:
        """A replica that is missing stays, as each says itself when it ends."""
        self._status = sighting.status
        known = {replica.place.secrets: replica for replica in self.replicas}
        for place in sighting.places:
            if place.secrets in known:
                known[place.secrets].place = place
            else:
                tally = self._metrics.tally(self.plan.model.name, place.version)
                self.replicas.append(Remote(place, self, tally, self._tls))
        self.has_loaded |= sighting.status == "HEALTHY" and not sighting.places  # scaled to zero
        if self.is_failing:
            self.fail_queue(self._failed_to_load())
        self.dispatch()

    def take_demand(self) -> Demand:
        self._count_time()
        demand = Demand(self._call_seconds, self._has_lost_a_replica)
        self._call_seconds = 0
        self._has_lost_a_replica = False
        return demand

    def check_room(self, size: int) -> None:
        if self.is_failing:
            raise self._failed_to_load()
        if self.queue and (
            len(self.queue) >= self.plan.queue_size
            or size + sum(job.size for job in self.queue) > _LEAST_QUEUE_BYTES
        ):
            raise calls.no_worker(self.plan.model.name, "its queue is full")

    def submit(self, job: Job, version: str, tally: Tally) -> None:
        self._count_time()
        self._wishes[job] = _Wish(version, [])
        job.tally = tally
        job.holder = self
        self.queue.append(job)
        self.dispatch()

    def tell(self, job: Job, state: int) -> None:
        """Its caller has left."""
        self.queue.remove(job)
        self._drop(job).count_abandoned()

    def fail_queue(self, failure: Failure) -> None:
        while self.queue:
            self._fail_first(failure)

    # Its replicas call these.

    def dispatch(self) -> None:
        self.has_loaded = self.has_loaded or self.is_ready
        while self.queue and self.replicas:
            job = self.queue[0]
            version, refused_by = self._wishes[job]
            able = [each for each in self.replicas if version in ("", each.place.version)]
            if not able:
                name = self.plan.model.name
                self._fail_first(calls.no_worker(name, "its replicas are being updated"))
                continue
            if not (free := [each for each in able if each.has_room]):
                return
            self.queue.popleft()
            # Only a replica knows of other fronts' calls. If those fill it, it may send ours back.
            free = [each for each in free if each not in refused_by] or free
            has_choice = len(free) > 1 and len(refused_by) < _MOST_REFUSALS
            may_refuse = has_choice and job.size <= _MAX_RESENT_BYTES
            min(free, key=_rank).run(job, may_refuse=may_refuse)

    def has_ended(self, job: Job) -> None:
        self._count_time()
        del self._wishes[job]

    def take_back(self, job: Job, replica: Remote) -> None:
        job.started_at = 0
        if job.is_closed:
            self._drop(job).count_abandoned()
            job.report()
        else:
            self._wishes[job].refused_by.append(replica)
            job.holder = self
            self.queue.appendleft(job)
        self.dispatch()

    def has_lost(self, replica: Remote) -> None:
        self.replicas.remove(replica)
        self._has_lost_a_replica = True

    def _count_time(self) -> None:
        now = time.monotonic()
        self._call_seconds += len(self._wishes) * (now - self._counted_at)
        self._counted_at = now

    def _drop(self, job: Job) -> Job:
        self.has_ended(job)
        job.holder = None
        job.release_body()
        return job

    def _fail_first(self, failure: Failure) -> None:
        self._drop(self.queue.popleft()).fail(failure)

    def _failed_to_load(self) -> Failure:
        return calls.no_worker(self.plan.model.name, "it failed to load; `serve status` says why")


def _rank(replica: Remote) -> tuple[int, float]:
    """The least busy comes first. Among equals it is chance, so that the fronts choose apart."""
    return len(replica.jobs), random.random()
