"""The native front's models, with Ray's replicas in place of its workers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.models import Model, Models
from tensorferry.engines.native.versions import Version
from tensorferry.engines.native.zygote import Zygote
from tensorferry.engines.ray import link
from tensorferry.engines.ray.deployments import Deployment
from tensorferry.engines.ray.keys import DigestKeys
from tensorferry.engines.ray.settings import NAME
from tensorferry.engines.ray.table import Demand, Route, Sighting, Table
from tensorferry.protocol import calls

_POLL_S = 0.05


class RayVersion(Version):
    """It shares its deployment's queue. With `takes_any`, it is for calls that name no version."""

    workers: list[Any]

    def __init__(self, route: Route, deployment: Deployment, models: Models, takes_any: bool):
        model = route.plan.model
        tally = models.metrics.tally(model.name, model.version)
        absent = Path("/dev/null")  # only a replica has the archive
        super().__init__(route.plan, route.deployment, absent, absent, tally, 0, models)
        self.deployment = deployment
        self.queue = deployment.queue
        self.workers = deployment.replicas
        self._takes_any = takes_any

    @property
    def is_loading(self) -> bool:
        return not self.deployment.is_ready and not self.deployment.is_failing

    @property
    def takes_calls(self) -> bool:
        return self.deployment.is_ready

    def check_room(self, size: int) -> None:
        self.deployment.check_room(size)

    def submit(self, job: Job) -> None:
        takes_any = self._takes_any and job.state is None  # a session stays on its version
        self.deployment.submit(job, "" if takes_any else self.model.version, self.tally)


class RayModels(Models):
    """It learns everything from `update`."""

    name = NAME

    def __init__(self, table: Table) -> None:
        super().__init__(table.config, Zygote())  # which is never started
        self.keys = DigestKeys()
        self.is_listening = asyncio.Event()
        self._node = ray.get_runtime_context().get_node_id()
        self._tls = link.tls_context(is_server=False)
        self._deployments: dict[str, Deployment] = {}
        self._defaults: dict[str, RayVersion] = {}
        self._follow(table)

    @property
    def runs_here(self) -> bool:
        """Whether this node has one of the replicas."""
        return any(each.runs_here for each in self._deployments.values())

    @property
    def has_loaded(self) -> bool:
        return all(each.has_loaded for each in self._deployments.values())

    def update(self, table: Table, sightings: Mapping[str, Sighting]) -> dict[str, Demand]:
        if table.built_at > self.table.built_at:
            self._follow(table)
        known = self._deployments.keys() & sightings.keys()
        for name in known:
            self._deployments[name].see(sightings[name])
        return {name: self._deployments[name].take_demand() for name in known}

    def find(self, name: str, version: str = "") -> Version:
        return (not version and self._defaults.get(name)) or super().find(name, version)

    def is_published(self, version: Version) -> bool:
        return super().is_published(version) or self._defaults.get(version.model.name) is version

    def sole_model(self) -> str:
        return next(iter(self.by_name)) if len(self.by_name) == 1 else ""

    def is_ready(self, name: str = "", version: str = "") -> bool:
        is_failing = not name and any(v.deployment.is_failing for v in self._defaults.values())
        return super().is_ready(name, version) and not is_failing

    def check(self) -> None:
        now = time.monotonic()
        for tally in self.metrics.tallies.values():
            tally.remember(now)
        self.sessions.check(now)

    async def preload(self) -> None:
        self.is_listening.set()
        while not all(each.deployment.has_loaded for each in self._defaults.values()):
            await asyncio.sleep(_POLL_S)

    def _follow(self, table: Table) -> None:
        self.table = table
        self.keys.digest = table.key_digest
        earlier, self._deployments = self._deployments, {}
        versions = [each for model in self.by_name.values() for each in model.versions.values()]
        # An unchanged version keeps its object, and so its sessions.
        kept = {(each.url, each.plan.model, False): each for each in versions}
        kept |= {(each.url, each.plan.model, True): each for each in self._defaults.values()}
        self.by_name.clear()
        self._defaults.clear()
        for route in table.routes:
            deployment = earlier.pop(route.deployment, None) or Deployment(
                route.plan, self.metrics, self._node, self._tls
            )
            deployment.plan = route.plan
            self._deployments[route.deployment] = deployment
            self._publish(route, deployment, kept)
        for version in kept.values():
            self.sessions.end_all_of(version)
        for deployment in earlier.values():
            name = deployment.plan.model.name
            deployment.fail_queue(calls.no_worker(name, "its replicas are being updated"))

    def _publish(self, route: Route, deployment: Deployment, kept: dict[Any, Any]) -> None:
        def version(*, takes_any: bool) -> RayVersion:
            found = kept.pop((route.deployment, route.plan.model, takes_any), None)
            return found or RayVersion(route, deployment, self, takes_any)

        name, number, *_ = route.plan.model
        model = self.by_name.setdefault(name, Model())
        model.versions[number] = version(takes_any=False)
        if route.is_default:
            model.default = number
            self._defaults[name] = version(takes_any=True)
