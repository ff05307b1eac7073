"""Keeps a front on each node, tells the fronts where the replicas are, and tells Ray their load."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from tensorferry.engines.ray import archives, gpus, node, ray_internals
from tensorferry.engines.ray.models import RayModels
from tensorferry.engines.ray.table import APPLICATION, Demand, Place, Sighting, Table

PERIOD_S = 1.0

_STARTING_PERIOD_S = 0.25
_STEADY_STATUS_S = 3.5  # reading it costs Ray milliseconds for each deployment
_ASK_ANYWAY_S = 30.0  # as a replica's options can change without a sign in the status
_ANSWER_S = 10.0
_MAX_STAND_INS = 512  # for one deployment
_log = logging.getLogger("ray.serve")


class Supervisor:
    """Each replica of `_frontend` has one. They need not agree, as every step can be repeated."""

    def __init__(self, table: Table, handles: Mapping[str, Any], own: RayModels) -> None:
        self._table = table
        self._own = own
        self._watches = {name: _Watch(handle) for name, handle in handles.items()}
        self._head = archives.head_node()["NodeID"]
        self._fronts: dict[str, Any] = {}  # by node
        self._proxies: set[str] = set()  # their nodes
        self._status_at = 0.0
        self._newcomers = gpus.Newcomers(table.gpus)
        self._steps: dict[object, asyncio.Future[None]] = {}

    async def start(self) -> None:
        """Raises if the head node's front cannot open its ports."""
        if self._table.has_ports:
            with contextlib.suppress(RayActorError):  # an earlier one was just ending
                await self._keep_front(self._head)
        self._running = asyncio.ensure_future(self._run())

    def stop(self) -> None:
        for task in (self._running, *self._steps.values()):
            task.cancel()

    async def _run(self) -> None:
        while True:
            is_steady = all(watch.is_steady for watch in self._watches.values())
            if not is_steady or time.monotonic() - self._status_at > _STEADY_STATUS_S:
                self._start_step("status", self._read_status)
            self._start_step("gpus", asyncio.to_thread, self._follow_gpus)
            self._note(self._own.update(self._table, self._sightings()))
            for each in self._nodes():
                self._start_step(each, self._keep_front, each)
            for watch in self._watches.values():
                self._start_step(watch, watch.step)
            await asyncio.sleep(PERIOD_S if self._own.has_loaded else _STARTING_PERIOD_S)

    def _start_step(self, key: object, step: Callable[..., Awaitable[None]], *args: Any) -> None:
        """Each runs by itself, so that one which waits for a dead node holds up no other."""

        async def run() -> None:
            try:
                await step(*args)
            except Exception as error:  # the next period tries again
                _log.warning("tensorferry: %s", getattr(error, "cause", None) or repr(error))
            finally:
                del self._steps[key]

        if key not in self._steps:
            self._steps[key] = asyncio.ensure_future(run())

    def _nodes(self) -> set[str]:
        """KubeRay sends calls to each node that has a proxy, even before its replica has loaded."""
        if not self._table.has_ports:
            return set()
        places = (place for watch in self._watches.values() for place in watch.places)
        return {self._head, *self._proxies, *(place.node for place in places)}

    def _sightings(self) -> dict[str, Sighting]:
        return {name: watch.sighting() for name, watch in self._watches.items()}

    def _note(self, demands: Mapping[str, Demand]) -> None:
        for name, demand in demands.items():
            self._watches[name].note(demand)

    def _follow_gpus(self) -> None:
        if count := self._newcomers.check():
            ray_internals.rebuild_with(APPLICATION, {"gpus": count})
            self._newcomers = gpus.Newcomers(None)  # the new plan has a supervisor of its own

    async def _read_status(self) -> None:
        self._status_at = time.monotonic()
        status = await asyncio.to_thread(serve.status)
        self._proxies = {each for each, state in status.proxies.items() if state == "HEALTHY"}
        application = status.applications.get(APPLICATION)
        for name, deployment in (application.deployments if application else {}).items():
            if watch := self._watches.get(name):
                watch.status = str(deployment.status.value)
                watch.running = deployment.replica_states.get("RUNNING", 0)

    async def _keep_front(self, where: str) -> None:
        if where not in self._fronts:
            self._fronts[where] = await asyncio.to_thread(node.start_on, where, self._table)
        try:
            self._note(await self._fronts[where].keep.remote(self._table, self._sightings()))
        except BaseException:
            del self._fronts[where]
            if where == self._head:  # which may have been replaced
                self._head = (await asyncio.to_thread(archives.head_node))["NodeID"]
            raise


class _Watch:
    """One model's deployment."""

    status = ""
    running = 0  # replicas, by Ray's count

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.places: list[Place] = []
        self._is_stale = True
        self._asked_at = self._counted_at = time.monotonic()
        self._call_seconds = 0.0
        self._stand_ins: list[Any] = []

    @property
    def is_steady(self) -> bool:
        return self.status == "HEALTHY" and self.running == len(self.places) and not self._is_stale

    def sighting(self) -> Sighting:
        is_current = self.places or not self.running
        return Sighting(self.places, self.status if is_current else "")

    def note(self, demand: Demand) -> None:
        self._call_seconds += demand.call_seconds
        self._is_stale |= demand.has_lost_a_replica

    async def step(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().cancel()
        if not self.is_steady or time.monotonic() - self._asked_at > _ASK_ANYWAY_S:
            await self._find_replicas()
        self._show_load()

    async def _find_replicas(self) -> None:
        self._is_stale = False
        self._asked_at = time.monotonic()
        answers = []
        if self.running or self.places:
            with contextlib.suppress(DeploymentUnavailableError):
                asking = self._handle.broadcast("place")
                answers = await asking.results_async(timeout_s=_ANSWER_S, return_exceptions=True)
        self.places = [each for each in answers if isinstance(each, Place)]

    def _show_load(self) -> None:
        """Ray scales by the calls that pass its handles, and ours do not. So as many calls as the
        fronts had on average stand in for them, and do nothing for a period.
        """
        now = time.monotonic()
        load = self._call_seconds / max(now - self._counted_at, PERIOD_S)
        self._call_seconds = 0
        self._counted_at = now
        if not self.places or self.places[0].follows_load:
            # Rounded by chance, as several supervisors each see a part of the load.
            count = math.floor(load + random.random()) if self.places else math.ceil(load)
            count = min(count, _MAX_STAND_INS)
            self._stand_ins = [self._handle.stand_in.remote(PERIOD_S) for _ in range(count)]
