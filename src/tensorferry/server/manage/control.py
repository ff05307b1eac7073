"""deploy, rollback, scale and remove, from any process on the server's host.

TorchServe cannot load the same version twice, and a model always has a default version. So to
replace or remove a version without dropping calls, a temporary version, the stand-in, becomes the
default for a while. If a change is interrupted, the model's next change removes its stand-in.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorferry.errors import Error, Unavailable, listed, printable
from tensorferry.files.mar import ArchiveFacts
from tensorferry.server import settings as server_settings
from tensorferry.server import store
from tensorferry.server.archives import prepare_environment
from tensorferry.server.manage.api import FAILURES, Management, Model
from tensorferry.server.manage.steps import DRAIN_S, LoadRequest, Steps, warn
from tensorferry.server.state import State, locked

USE_RAY_COMMANDS = (
    "this server runs on Ray, which has its own commands for that: `serve deploy CONFIG` adds a "
    "version, rolls back and scales, and `serve status` shows the replicas. They need a cluster "
    "from `ray start --head` or KubeRay, and a config such as deploy/ray.yaml; see docs/ray.md"
)


class Control:
    """Get one from `changing`. `tell` is called with a progress message for each slow step."""

    def __init__(self, folder: Path, state: State, tell: Callable[[str], object]) -> None:
        self._folder, self._state = folder, state
        self._api = Management(state.settings, folder)
        self._steps = Steps(folder, state, self._api, tell)

    def deploy(self, load: LoadRequest, *, install: bool = False) -> None:
        archive = load.archive
        if not self.is_loaded(archive) and self._api.find(archive.name, archive.version):
            raise Error(
                f"{archive.name} {archive.version} is being served already, and "
                f"{printable(str(archive.path))} differs from it. Pack it with a new --version, or "
                "remove that version first; or while you develop, use serve --reload"
            )
        self.load(load, install=install)
        self.make_default(archive.name, archive.version)

    def is_loaded(self, archive: ArchiveFacts) -> bool:
        """Whether the loaded version came from an archive with the same checksum."""
        model = self._api.find(archive.name, archive.version)
        source = self._state.sources.get(model["modelUrl"], {}) if model else {}
        return source.get("checksum") == archive.checksum

    def load(self, load: LoadRequest, *, install: bool = False) -> None:
        """Serve the archive's version from this archive, replacing it if it is loaded already."""
        archive, chosen = load.archive, load.sizes
        server_settings.check_model_api(self._state.settings)
        if self._state.python == sys.prefix:  # another environment cannot be checked from here
            prepare_environment([archive], self._state.settings, install=install)
        elif install:
            raise Error(f"the server runs in {self._state.python}; install the requirements there")
        sizes = self._state.chosen_for(archive.name) | dict(chosen)
        load, model = load._replace(sizes=sizes), self._api.find(archive.name, archive.version)
        if model is None:
            entry = store.add(self._folder, self._state, archive, sizes)
            self._steps.load(load, entry, archive.version)
        elif self.is_loaded(archive) and sizes.get("batch_size") in (None, model["batchSize"]):
            workers = sizes.get("workers") or model["minWorkers"] or 1
            self._steps.resize(model, workers, load.timeout, DRAIN_S)
        else:
            self._replace(load)
        self._state.choices.setdefault(archive.name, {}).update(chosen)

    def make_default(self, name: str, version: str) -> None:
        before = self._api.describe(name)
        if before["modelVersion"] != version:
            history = [each for each in self._state.history.get(name, []) if each != version]
            history += [] if self._state.is_stand_in(before) else [before["modelVersion"]]
            self._state.history[name] = history
            self._steps.switch(name, version)
        self._clear_stand_ins(name)

    def rollback(self, name: str, version: str | None = None) -> str:
        current, loaded = self._api.describe(name)["modelVersion"], self.versions(name)
        history = [v for v in self._state.history.get(name, []) if v in loaded and v != current]
        if version is None and not history:
            others = [each for each in loaded if each != current]
            raise Error(
                f"{name} has no version that came before {current}"
                + (f"; choose one of {listed(others)} by its version" if others else "")
            )
        model = self._api.describe(name, history[-1] if version is None else version)
        target: str = model["modelVersion"]
        if not any(worker["status"] == "READY" for worker in model["workers"]):
            self._steps.resize(model, max(len(model["workers"]), 1), None, DRAIN_S)
        if version is None:
            self._steps.switch(name, target)
            self._state.history[name] = history[:-1]
        self.make_default(name, target)
        # Scale up last, as the bad version may be using the memory that more workers need.
        model, wanted = self._api.describe(name), self._state.chosen_for(name).get("workers", 1)
        if wanted > len(model["workers"]):
            try:
                self._steps.resize(model, wanted, None, DRAIN_S)
            except Error as error:
                warn(f"{name} {target} could not be given {wanted} workers: {error}")
        return target

    def scale(self, name: str, workers: int, version: str | None, timeout: float) -> str:
        chosen = store.choices(workers, None)
        model = self._api.describe(name, version)
        self._steps.resize(model, chosen["workers"], None, timeout)
        if model["modelVersion"] == self._api.describe(name)["modelVersion"]:
            self._state.choices.setdefault(name, {}).update(chosen)
        return str(model["modelVersion"])

    def remove(self, name: str, version: str | None, timeout: float) -> None:
        server_settings.check_model_api(self._state.settings)
        default = self._api.describe(name)
        if version not in (None, default["modelVersion"]):
            self._steps.unload(self._api.describe(name, version), timeout)
            return
        others = [m for m in self._api.all_of(name) if m["modelUrl"] != default["modelUrl"]]
        if version is not None and others:
            raise Error(
                f"{name} {version} is the default version; roll back or deploy another first, "
                "or give no version to remove them all"
            )
        for model in others:
            self._steps.unload(model, timeout)
        self._remove_last(default, timeout)
        self._state.history.pop(name, None)
        self._state.choices.pop(name, None)

    def versions(self, name: str) -> list[str]:
        return [m["modelVersion"] for m in self._api.all_of(name) if not self._state.is_stand_in(m)]

    def finish(self) -> None:
        self._state.write(self._folder)
        self._steps.share_threads()

    def _replace(self, load: LoadRequest) -> None:
        """Replace a loaded version. A copy of the new archive stands in for it meanwhile."""
        name, version = load.archive.name, load.archive.version
        is_default = self._api.describe(name)["modelVersion"] == version
        stand_in = self._unused_version(name, version, "+next")
        entry = store.add(self._folder, self._state, load.archive, load.sizes)
        try:
            copy = store.add(self._folder, self._state, load.archive, load.sizes, stand_in)
            self._steps.load(load, copy, stand_in)
            if is_default:
                self._steps.switch(name, stand_in)
            self._steps.unload(self._api.describe(name, version), DRAIN_S)
            self._steps.load(load._replace(is_outdated=lambda: False), entry, version)
        except BaseException:
            store.delete(self._folder, self._state, entry)
            with contextlib.suppress(*FAILURES):
                if self._api.find(name, stand_in):
                    warn(f"{name} {version} is left as version {stand_in}; deploy it again")
            raise
        if is_default:
            self._steps.switch(name, version)
        self._clear_stand_ins(name)

    def _remove_last(self, model: Model, timeout: float) -> None:
        """Remove a model's last version, behind a stand-in that has no workers.

        The frontend then refuses new calls. Otherwise it would accept them until the last moment,
        and never answer them.
        """
        name, version = model["modelName"], model["modelVersion"]
        empty = self._unused_version(name, version, "+removing")
        try:
            self._steps.register(store.add_empty(self._folder, self._state, name, empty), 0)
            self._steps.unload(model, timeout, successor=self._api.describe(name, empty))
        finally:
            if self._api.find(name, version):
                self._api.make_default(model)
            if left := self._api.find(name, empty):
                self._steps.unload(left, 0)

    def _clear_stand_ins(self, name: str) -> None:
        default = self._api.describe(name)["modelUrl"]
        for model in self._api.all_of(name):
            if self._state.is_stand_in(model) and model["modelUrl"] != default:
                self._steps.unload(model, DRAIN_S)

    def _unused_version(self, name: str, version: str, suffix: str) -> str:
        while self._api.find(name, version := version + suffix):
            pass
        return version


@contextlib.contextmanager
def changing(folder: Path, tell: Callable[[str], object] = lambda _: None) -> Iterator[Control]:
    with managing(folder), locked(folder, lambda: tell("Waiting for another change to end ...")):
        control = Control(folder, State.read(folder), lambda text: tell(printable(text)))
        try:
            yield control
        finally:
            with contextlib.suppress(*FAILURES, Error):
                control.finish()


@contextlib.contextmanager
def managing(folder: Path) -> Iterator[None]:
    """Refuses a server on Ray, and turns a failed management call into `Unavailable`."""
    try:
        if State.read(folder).on_ray:
            raise Error(USE_RAY_COMMANDS)
        yield
    except Error:
        raise
    except FAILURES as error:
        if not folder.exists():
            raise Unavailable("the server has stopped") from None
        raise Unavailable(f"the server could not be managed: {printable(str(error))}") from error
