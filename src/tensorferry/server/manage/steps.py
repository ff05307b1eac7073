"""The steps that every change of a server is made of: load, switch, resize and unload."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from tensorferry.client.health import Prober
from tensorferry.client.loopback import KEY_FILE
from tensorferry.errors import printable
from tensorferry.files.mar import ArchiveFacts
from tensorferry.hosts.direct.registry import LEAVING
from tensorferry.protocol import leases
from tensorferry.server import settings as server_settings
from tensorferry.server import store
from tensorferry.server.manage import draining
from tensorferry.server.manage.api import FAILURES, Management, Model, path_of
from tensorferry.server.manage.new_workers import NewWorkers
from tensorferry.server.state import State

DRAIN_S = 60.0


class LoadRequest(NamedTuple):
    archive: ArchiveFacts
    sizes: Mapping[str, int]  # the workers and the batch size, where the user has chosen them
    timeout: float | None = None
    is_outdated: Callable[[], bool] = lambda: False  # true once the archive has changed again


class Steps:
    def __init__(
        self, folder: Path, state: State, api: Management, tell: Callable[[str], object]
    ) -> None:
        self._folder, self._state, self._api, self._tell = folder, state, api, tell

    def load(self, load: LoadRequest, entry: str, version: str) -> None:
        """Serve that folder of the store. If a worker fails, the version and folder are removed."""
        archive = load.archive
        workers = store.workers_for(archive, load.sizes, self._state) or 1
        new = NewWorkers(self._api, self._folder, Path(self._state.log), archive.name, version)
        try:
            chosen = ", ".join(f"--{key.replace('_', '-')} {n}" for key, n in load.sizes.items())
            self._tell(f"Loading {archive.name} {version}{f' with {chosen}' if chosen else ''} ...")
            self.share_threads(archive.name, workers)
            self.register(entry, workers)
            new.wait(load.timeout, self._tell, archive.version, load.is_outdated)
        except BaseException:
            with contextlib.suppress(*FAILURES):
                if (model := self._api.find(archive.name, version)) and model["modelUrl"] == entry:
                    self._api.request("DELETE", path_of(model))
            store.delete(self._folder, self._state, entry)
            raise

    def register(self, entry: str, workers: int) -> None:
        self._state.write(self._folder)
        query = f"url={entry}&initial_workers={workers}&synchronous=false"
        self._api.request("POST", f"/models?{query}", timeout=None)  # TorchServe may run pip

    def switch(self, name: str, version: str) -> None:
        """Change the default version, and wait for direct callers' leases on the old one to end."""
        old, new = self._api.describe(name), self._api.describe(name, version)
        self._state.write(self._folder)
        self._api.make_default(new)
        if not self._state.is_stand_in(new):
            self._tell(f"Switched {name} to {version}; direct callers follow within a second ...")
        if self._workers_folder(old) and not self._workers_folder(new):
            warn(f"{name} {version} has another kind of handler; some calls may need a retry")
        time.sleep(leases.SECONDS)

    def resize(self, model: Model, workers: int, timeout: float | None, drain: float) -> None:
        name, version = model["modelName"], model["modelVersion"]
        before = len(model["workers"])
        if workers >= before:
            new = NewWorkers(self._api, self._folder, Path(self._state.log), name, version)
            try:
                if workers > before:
                    self._tell(f"Scaling {name} {version} up to {workers} workers ...")
                    self.share_threads(name, workers)
                    self._api.set_workers(model, workers)
                new.wait(timeout, lambda _: None)
            except BaseException:
                with contextlib.suppress(*FAILURES):
                    self._api.set_workers(model, before)
                raise
        deadline, folder = time.monotonic() + drain, self._workers_folder(model)
        # TorchServe ends the last worker in its list.
        for count in reversed(range(workers, before)):
            pid = self._api.describe(name, version)["workers"][count]["pid"]
            with draining.worker_paused(folder, pid, deadline) as has_finished:
                self._api.set_workers(model, count)
            if not has_finished:
                _warn_of_cut_calls(model, drain)

    def unload(self, model: Model, timeout: float, successor: Model | None = None) -> None:
        """Unload a version once its calls finish. A `successor` becomes the default first."""

        def describe() -> Model:
            return self._api.describe(name, version)

        def probe(seconds: float) -> None:
            settings, key_file = self._state.settings, self._folder / KEY_FILE
            tls = server_settings.tls_arguments(settings)
            prober = Prober(server_settings.grpc_address(settings), key_file=key_file, **tls)
            with contextlib.closing(prober):
                prober.ask(name, version, seconds)

        name, version = model["modelName"], model["modelVersion"]
        if model["workers"]:
            self._tell(f"Waiting for the calls of {name} {version} ...")
        folder, deadline = self._workers_folder(model), time.monotonic() + timeout
        with contextlib.ExitStack() as held:
            if successor:
                # A declined direct call is retried through the frontend, and must still find this
                # version.
                if folder:
                    held.enter_context(draining.direct_calls_finished([folder], LEAVING, deadline))
                    time.sleep(draining.SETTLE_S)
                self._api.make_default(successor)
            drained = draining.version_drained(folder, describe, probe, deadline)
            if not (has_finished := held.enter_context(drained)):
                draining.kill_workers(describe)
            self._api.request("DELETE", path_of(model), timeout=None)
        store.delete(self._folder, self._state, model["modelUrl"])
        if not has_finished:
            _warn_of_cut_calls(model, timeout)

    def share_threads(self, name: str | None = None, workers: int = 0) -> None:
        """Divide the cores among the workers of default versions, as the rest are mostly idle.

        The model `name` is counted as having `workers` workers.
        """
        others = (self._api.describe(each) for each in self._api.names() if each != name)
        self._state.share_threads(self._folder, workers + sum(m["minWorkers"] for m in others))

    def _workers_folder(self, model: Model) -> Path | None:
        return store.workers_folder(self._folder, model["modelUrl"])


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def _warn_of_cut_calls(model: Model, seconds: float) -> None:
    which = f"{model['modelName']} {model['modelVersion']}"
    warn(f"{which} was still busy after {seconds:g} s; its remaining calls were aborted")
