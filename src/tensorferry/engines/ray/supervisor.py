"""Keeps a front on each node, tells the fronts where the replicas are, and tells Ray their load."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayActorError

from tensorferry.engines.ray import archives, gpus, node, ray_internals
from tensorferry.engines.ray.models import RayModels
from tensorferry.engines.ray.table import APPLICATION, Demand, Sighting, Table
from tensorferry.engines.ray.watch import Watch

_PERIOD_S = 1.0
_STARTING_PERIOD_S = 0.25
_STEADY_STATUS_S = 3.5  # reading it costs Ray milliseconds for each deployment
_log = logging.getLogger("ray.serve")


class Supervisor:
    """Each replica of `_frontend` has one. They need not agree, as every step can be repeated."""

    def __init__(self, table: Table, handles: Mapping[str, Any], own: RayModels) -> None:
        self._table = table
        self._own = own
        self._watches = {name: Watch(handle) for name, handle in handles.items()}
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
        self._start_step("periods", self._run)

    def stop(self) -> None:
        for task in self._steps.values():
            task.cancel()
        for watch in self._watches.values():
            watch.stop()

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
                self._start_step(watch, watch.find_replicas)
                watch.show_load()
            await asyncio.sleep(_PERIOD_S if self._own.has_loaded else _STARTING_PERIOD_S)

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
