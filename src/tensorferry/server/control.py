"""Changes a running server through TorchServe's management API, from any process on its host."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tensorferry.client.health import Prober
from tensorferry.errors import Error, Unavailable, listed, printable
from tensorferry.files.mar import ArchiveFacts
from tensorferry.hosts.torchserve import gate
from tensorferry.protocol import leases
from tensorferry.server import draining, store
from tensorferry.server import settings as server_settings
from tensorferry.server.environment import prepare_environment
from tensorferry.server.management import FAILURES, Management, Model, path_of
from tensorferry.server.new_workers import NewWorkers
from tensorferry.server.state import State, locked

DRAIN_S = 60.0

_STAND_IN = "+next"


class Control:
    """Use it inside `changing`. `tell` hears of each step that takes time."""

    def __init__(self, folder: Path, state: State, tell: Callable[[str], object]) -> None:
        self._folder, self._state, self._tell = folder, state, tell
        self._key_file = folder / "key_file.json"
        self._api = Management(state.settings, self._key_file)

    def deploy(
        self,
        archive: ArchiveFacts,
        chosen: Mapping[str, int],
        timeout: float | None = None,
        *,
        install: bool = False,
    ) -> None:
        if not self.holds(archive) and self._api.find(archive.name, archive.version):
            raise Error(
                f"{archive.name} {archive.version} is being served already, and "
                f"{printable(str(archive.path))} differs from it. Pack it with a new --version, so "
                "that you can roll back; or while you develop, use serve --reload"
            )
        self.load(archive, chosen, timeout, install=install)
        self.make_default(archive.name, archive.version)

    def holds(self, archive: ArchiveFacts) -> bool:
        """Whether these very contents are loaded."""
        model = self._api.find(archive.name, archive.version)
        source = self._state.sources.get(model["modelUrl"], {}) if model else {}
        return source.get("checksum") == archive.checksum

    def load(
        self,
        archive: ArchiveFacts,
        chosen: Mapping[str, int],
        timeout: float | None = None,
        *,
        install: bool = False,
    ) -> None:
        """Have that version served from this archive, in place of any other."""
        server_settings.check_model_api(self._state.settings)
        if self._state.python == sys.prefix:  # or else the workers' own error will tell
            prepare_environment([archive], self._state.settings, install=install)
        elif install:
            raise Error(f"the server runs in {self._state.python}; install the requirements there")
        name, sizes = archive.name, self._state.chosen_for(archive.name) | dict(chosen)
        model = self._api.find(name, archive.version)
        if model is None:
            self._add(archive, sizes, timeout)
        elif self.holds(archive) and sizes.get("batch_size") in (None, model["batchSize"]):
            self._resize(model, sizes.get("workers") or model["minWorkers"], timeout, DRAIN_S)
        else:
            self._replace(archive, sizes, timeout)
        self._state.choices.setdefault(name, {}).update(chosen)

    def make_default(self, name: str, version: str) -> None:
        if (before := self._api.describe(name)["modelVersion"]) != version:
            self._switch(name, version)
            earlier = [each for each in self._state.history.get(name, []) if each != version]
            self._state.history[name] = [*earlier, before]

    def rollback(self, name: str, version: str | None = None) -> str:
        current = self._api.describe(name)["modelVersion"]
        loaded, history = self._api.versions(name), self._state.history.get(name, [])
        history = [each for each in history if each in loaded and each != current]
        if version is None and not history:
            others = [each for each in loaded if each != current]
            raise Error(
                f"{name} has no version that came before {current}"
                + (f"; choose one of {listed(others)} by its version" if others else "")
            )
        model = self._api.describe(name, history[-1] if version is None else version)
        wanted = self._state.chosen_for(name).get("workers", 1)
        self._resize(model, max(wanted, model["minWorkers"]), None, DRAIN_S)
        if version is None:
            self._switch(name, history[-1])
            self._state.history[name] = history[:-1]
        else:
            self.make_default(name, version)
        return str(model["modelVersion"])

    def scale(self, name: str, workers: int, version: str | None, timeout: float) -> str:
        chosen = store.choices(workers, None)
        model = self._api.describe(name, version)
        self._resize(model, chosen["workers"], None, timeout)
        if model["modelVersion"] == self._api.describe(name)["modelVersion"]:
            self._state.choices.setdefault(name, {}).update(chosen)
        return str(model["modelVersion"])

    def remove(self, name: str, version: str | None, timeout: float) -> None:
        server_settings.check_model_api(self._state.settings)
        default = self._api.describe(name)["modelVersion"]
        others = [each for each in self._api.versions(name) if each != default]
        if version == default and others:
            raise Error(
                f"{name} {version} is the default version; roll back or deploy another first, "
                "or give no version to remove them all"
            )
        for each in [*others, default] if version is None else [version]:
            self._unload(self._api.describe(name, each), timeout)
        if version in (None, default):
            self._state.history.pop(name, None)
            self._state.choices.pop(name, None)

    def versions(self, name: str) -> list[str]:
        return self._api.versions(name)

    def share_threads(self, name: str | None = None, workers: int = 0) -> None:
        """Among the default versions, as the others are mostly idle. `name` gets `workers`."""
        others = (self._api.describe(each) for each in self._api.names() if each != name)
        self._state.share_threads(self._folder, workers + sum(m["minWorkers"] for m in others))

    def _add(
        self,
        archive: ArchiveFacts,
        sizes: Mapping[str, int],
        timeout: float | None,
        version: str | None = None,
    ) -> None:
        entry = store.add(self._folder, self._state, archive, sizes, version)
        self._register(archive, sizes, entry, version or archive.version, timeout)

    def _register(
        self,
        archive: ArchiveFacts,
        sizes: Mapping[str, int],
        entry: str,
        version: str,
        timeout: float | None,
    ) -> None:
        workers = store.workers_for(archive, sizes, self._state) or 1
        new = NewWorkers(self._api, Path(self._state.log), archive.name, version)
        self._tell(f"Loading {archive.name} {archive.version} ...")
        try:
            self._state.write(self._folder)
            self.share_threads(archive.name, workers)
            query = f"url={entry}&initial_workers={workers}&synchronous=false"
            self._api.request("POST", f"/models?{query}", timeout=None)  # it may run pip
            new.wait(timeout, self._tell, shown_as=archive.version)
        except BaseException:
            with contextlib.suppress(*FAILURES):
                if (model := self._api.find(archive.name, version)) and model["modelUrl"] == entry:
                    self._api.request("DELETE", path_of(model))
            store.delete(self._folder, self._state, entry)
            raise

    def _replace(
        self, archive: ArchiveFacts, sizes: Mapping[str, int], timeout: float | None
    ) -> None:
        """TorchServe holds a version only once, so a copy under another stands in meanwhile."""
        name, version = archive.name, archive.version
        is_default = self._api.describe(name)["modelVersion"] == version
        stand_in = version + _STAND_IN
        while self._api.find(name, stand_in):  # from a command that was killed
            stand_in += _STAND_IN
        entry = store.add(self._folder, self._state, archive, sizes)
        try:
            self._add(archive, sizes, timeout, stand_in)
            if is_default:
                self._switch(name, stand_in)
            self._unload(self._api.describe(name, version), DRAIN_S)
        except BaseException:
            store.delete(self._folder, self._state, entry)
            raise
        self._register(archive, sizes, entry, version, timeout)
        if is_default:
            self._switch(name, version)
        self._unload(self._api.describe(name, stand_in), DRAIN_S)

    def _switch(self, name: str, version: str) -> None:
        model = self._api.describe(name, version)
        if folder := self._workers_folder(model):  # a `remove` may have been killed half way
            gate.set_closed(folder, False)
        self._api.request("PUT", f"{path_of(model)}/set-default")
        time.sleep(leases.SECONDS)  # until no lease for the old version is live

    def _resize(self, model: Model, workers: int, timeout: float | None, drain: float) -> None:
        name, version = model["modelName"], model["modelVersion"]
        before = len(model["workers"])
        if workers >= before:
            new = NewWorkers(self._api, Path(self._state.log), name, version)
            try:
                if workers > before:
                    self._tell(f"Starting {workers - before} more for {name} {version} ...")
                    self.share_threads(name, workers)
                    self._api.set_workers(model, workers)
                new.wait(timeout, lambda _: None)
            except BaseException:
                with contextlib.suppress(*FAILURES):
                    self._api.set_workers(model, before)
                raise
        deadline, folder = time.monotonic() + drain, self._workers_folder(model)
        for count in reversed(range(workers, before)):  # TorchServe ends the last of its list
            pid = self._api.describe(name, version)["workers"][count]["pid"]
            with draining.worker_paused(folder, pid, deadline) as has_finished:
                self._api.set_workers(model, count)
            if not has_finished:
                _warn_of_cut_calls(model, drain)

    def _unload(self, model: Model, timeout: float) -> None:
        name, version, settings = model["modelName"], model["modelVersion"], self._state.settings
        self._tell(f"Waiting for the calls of {name} {version} ...")
        address, tls = (
            server_settings.grpc_address(settings),
            server_settings.tls_arguments(settings),
        )
        folder = self._workers_folder(model)
        try:
            with contextlib.closing(Prober(address, key_file=self._key_file, **tls)) as prober:
                has_finished = draining.drain_version(
                    folder,
                    lambda: self._api.describe(name, version),
                    lambda seconds: prober.ask(name, version, seconds),
                    time.monotonic() + timeout,
                )
        except BaseException:
            if folder:
                gate.set_closed(folder, False)
            raise
        if not has_finished:
            draining.cut_calls(lambda: self._api.describe(name, version))
        self._api.request("DELETE", path_of(model), timeout=None)
        store.delete(self._folder, self._state, model["modelUrl"])
        if not has_finished:
            _warn_of_cut_calls(model, timeout)

    def _workers_folder(self, model: Model) -> Path | None:
        return store.workers_folder(self._folder, model["modelUrl"])


@contextlib.contextmanager
def changing(folder: Path, tell: Callable[[str], object] = lambda _: None) -> Iterator[Control]:
    with reaching(folder), locked(folder):
        state = State.read(folder)
        control = Control(folder, state, lambda text: tell(printable(text)))
        try:
            yield control
        finally:
            with contextlib.suppress(*FAILURES, Error):
                state.write(folder)
                control.share_threads()


@contextlib.contextmanager
def reaching(folder: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except FAILURES as error:
        if not folder.exists():
            raise Unavailable("the server has stopped") from None
        raise Unavailable(f"the server could not be managed: {printable(str(error))}") from error


def _warn_of_cut_calls(model: Model, seconds: float) -> None:
    which = printable(f"{model['modelName']} {model['modelVersion']}")
    print(f"warning: {which} was still busy after {seconds:g} s; calls were cut", file=sys.stderr)
