"""The native server's front, as an actor on each node that takes calls."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorferry import __version__
from tensorferry.engines.native.reporting import log, reports
from tensorferry.engines.native.server import Front
from tensorferry.engines.ray.models import RayModels
from tensorferry.engines.ray.table import APPLICATION, Demand, Sighting, Table
from tensorferry.engines.tree import GRACE_S
from tensorferry.front.keys import Keys
from tensorferry.wire.memory import keep_freed_memory

_UNWANTED_S = 15.0


def start_on(node: str, table: Table) -> Any:
    """That node's front. It outlives its starter, so that an update closes no port."""
    actor: Any = ray.remote(NodeFront).options(
        name=_name(node),
        namespace=APPLICATION,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
    )
    return actor.remote(table)


def find(node: str) -> Any:
    """Raises ValueError if the node has no front."""
    return ray.get_actor(_name(node), APPLICATION)


def running() -> list[Any]:
    fronts = []
    for node in ray.nodes():
        with contextlib.suppress(ValueError):
            fronts.append(find(node["NodeID"]))
    return fronts


def _name(node: str) -> str:
    """After an upgrade, the earlier release's front finds itself unwanted, and ends."""
    return f"front-{__version__}-{node}"


class NodeFront:
    async def __init__(self, table: Table) -> None:  # type: ignore[misc]
        keep_freed_memory(in_one_heap=True)
        self._folder = tempfile.mkdtemp(prefix="front-")  # for gRPC's private socket
        os.chdir(self._folder)
        self._log = contextlib.ExitStack()
        self._log.enter_context(log.to_stdout("text"))
        reports.start()
        self._models = RayModels(table)
        config = table.config
        # A local Ray follows the key's file, as the native server does.
        keys = Keys(config.key_file, math.inf, config.key) if config.key else self._models.keys
        self._front = Front(self._models, keys, is_managed=False)
        self._serving = asyncio.ensure_future(self._front.serve())
        self._kept_at = time.monotonic()
        self._ending = asyncio.ensure_future(self._end_when_unwanted())

    async def keep(self, table: Table, sightings: Mapping[str, Sighting]) -> dict[str, Demand]:
        """`_frontend` calls this every second. Raises if the front cannot listen."""
        while not self._models.is_listening.is_set():
            if self._serving.done():
                self._serving.result()
            await asyncio.sleep(0.01)
        self._kept_at = time.monotonic()
        return self._models.update(table, sightings)

    async def has_loaded(self) -> bool:
        return self._models.has_started and self._models.has_loaded

    async def drain(self) -> None:
        await self._front.drain(GRACE_S)
        reports.stop()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _end_when_unwanted(self) -> None:
        """If its ports or limits have changed, `_frontend` then starts a new one."""
        models = self._models
        while models.table.config == models.config and models.table.has_ports:
            await asyncio.sleep(1)
            # Replicas show that the node is still wanted, and that `_frontend` is just restarting.
            is_unwanted = time.monotonic() - self._kept_at > _UNWANTED_S and not models.runs_here
            if is_unwanted or self._serving.done():
                break
        try:
            await self.drain()
        finally:
            ray.kill(ray.get_runtime_context().current_actor)
