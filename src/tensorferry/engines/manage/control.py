"""deploy, rollback, scale and remove, as clients of the management API.

The native server makes each change whole or not at all, and lets calls finish. TorchServe ignores
the parameters that ask for this, and does as well as it can.
"""

from __future__ import annotations

import contextlib
import http
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorferry.engines import settings as server_settings
from tensorferry.engines import store
from tensorferry.engines.archives import check_python, prepare_environment
from tensorferry.engines.info import ServerInfo
from tensorferry.engines.manage.api import FAILURES, Management, Model, Refused, own_facts, path_of
from tensorferry.errors import Error, Timeout, Unavailable, listed, printable
from tensorferry.files.mar import ArchiveFacts

DRAIN_S = 60.0
USE_RAY_COMMANDS = (
    "this server runs on Ray, which has its own commands for that: `serve deploy CONFIG` adds a "
    "version, rolls back and scales, and `serve status` shows the replicas. They need a cluster "
    "from `ray start --head` or KubeRay, and a config such as deploy/ray.yaml; see docs/ray.md"
)


class Control:
    """Get one from `managing`. `tell` is called with a progress message for each slow step."""

    def __init__(self, folder: Path, info: ServerInfo, tell: Callable[[str], object]) -> None:
        self._folder = folder
        self.info = info
        self._tell = tell
        self.api = Management(info.settings, folder)

    def deploy(
        self, archive: ArchiveFacts, sizes: Mapping[str, int], timeout: float | None, install: bool
    ) -> None:
        self._prepare(archive, install)
        if self.info.engine == "torchserve":
            self._deploy_on_torchserve(archive, sizes, timeout)
        else:
            chosen = {
                "initial_workers": sizes.get("workers"),
                "batch_size": sizes.get("batch_size"),
            }
            self._load(archive, {**chosen, "timeout": timeout})

    def reload(self, archive: ArchiveFacts, has_changed: Callable[[], bool], install: bool) -> None:
        """Serve the archive's version from this archive, even if that version is loaded."""

        def check() -> None:
            if has_changed():
                raise Error(f"the archive of {archive.name} changed again while it was loading")

        self._prepare(archive, install)
        self._load(archive, {"replace": True}, check)

    def is_loaded(self, archive: ArchiveFacts) -> bool:
        """Whether the loaded version came from an archive with the same checksum."""
        model = self.api.find(archive.name, archive.version)
        return model is not None and (
            own_facts(model).get("checksum") == archive.checksum
            or store.is_from(model["modelUrl"], archive)
        )

    def make_default(self, name: str, version: str, *, goes_back: bool = False) -> None:
        path = f"{path_of(self.api.describe(name, version))}/set-default"
        self.api.request("PUT", path, {"rollback": goes_back})

    def rollback(self, name: str, version: str | None = None) -> str:
        default = self.api.describe(name)
        loaded = self.versions(name)
        current = default["modelVersion"]
        earlier = own_facts(default).get("earlier_defaults", loaded[: loaded.index(current)])
        if version is None and not earlier:
            others = [each for each in loaded if each != current]
            raise Error(
                f"{name} has no version that came before {current}"
                + (f"; choose one of {listed(others)} by its version" if others else "")
            )
        model = self.api.describe(name, earlier[-1] if version is None else version)
        target: str = model["modelVersion"]
        wanted = own_facts(default).get("workers_chosen") or 1
        if not any(worker["status"] == "READY" for worker in model["workers"]):
            self._resize(model, model["minWorkers"] or 1, DRAIN_S)
        self.make_default(name, target, goes_back=version is None)
        # Scale up last, as the bad version may be using the memory that more workers need.
        if wanted > max(model["minWorkers"], 1):
            try:
                self._resize(model, wanted, DRAIN_S)
            except Error as error:
                _warn(f"{name} {target} could not be given {wanted} workers: {error}")
        return target

    def scale(self, name: str, workers: int, version: str | None, timeout: float) -> str:
        store.choices(workers, None)
        model = self.api.describe(name, version)
        self._resize(model, workers, timeout)
        return str(model["modelVersion"])

    def remove(self, name: str, version: str | None, timeout: float) -> None:
        server_settings.check_model_api(self.info.settings)
        default = self.api.describe(name)
        loaded = self.api.all_of(name)
        if version == default["modelVersion"] and len(loaded) > 1:
            raise Error(
                f"{name} {version} is the default version; roll back or deploy another first, "
                "or give no version to remove them all"
            )
        if version is not None:
            self._unload(self.api.describe(name, version), timeout)
        elif self.info.engine == "torchserve":  # which refuses the default while there are others
            for model in sorted(loaded, key=lambda m: m["modelUrl"] == default["modelUrl"]):
                self._unload(model, timeout)
        else:
            self._unload(default, timeout, every_version=True)

    def versions(self, name: str) -> list[str]:
        return self.api.versions(name)

    def _prepare(self, archive: ArchiveFacts, install: bool) -> None:
        server_settings.check_model_api(self.info.settings)
        if self.info.python == sys.prefix:  # another environment cannot be checked from here
            if self.info.engine == "torchserve":
                check_python([archive])
            prepare_environment([archive], self.info.settings, install=install)
        elif install:
            raise Error(f"the server runs in {self.info.python}; install the requirements there")
        self._tell(f"Loading {archive.name} {archive.version} ...")

    def _load(
        self,
        archive: ArchiveFacts,
        query: Mapping[str, object],
        while_waiting: Callable[[], object] | None = None,
    ) -> None:
        query = {"url": archive.path.absolute(), **query}
        answer = self.api.request("POST", "/tensorferry/deploy", query, None, while_waiting)
        for note in answer["notes"]:
            self._tell(f"{archive.name}: {note}")

    def _deploy_on_torchserve(
        self, archive: ArchiveFacts, sizes: Mapping[str, int], timeout: float | None
    ) -> None:
        loaded = self.api.find(archive.name, archive.version)
        if loaded is None:
            self._register(archive, {**self.info.sizes, **sizes}, timeout)
        elif not self.is_loaded(archive) or sizes.get("batch_size") not in (
            None,
            loaded["batchSize"],
        ):
            raise Error(
                f"{archive.name} {archive.version} is being served already, from another archive "
                "or with another batch size, and TorchServe cannot load a version twice. Pack it "
                "with a new --version, or remove that version first"
            )
        elif "workers" in sizes:
            self._resize(loaded, sizes["workers"], DRAIN_S)
        self.make_default(archive.name, archive.version)

    def _register(
        self, archive: ArchiveFacts, sizes: Mapping[str, int], timeout: float | None
    ) -> None:
        entry = store.add(self._folder, self.info, archive, sizes)
        workers = store.workers_for(archive, sizes, self.info) or 1
        which = f'model "{archive.name}" (version {archive.version})'
        try:
            query = {"url": entry, "initial_workers": workers, "synchronous": True}
            self.api.request("POST", "/models", query, timeout)
        except BaseException as error:
            with contextlib.suppress(*FAILURES):
                if model := self.api.find(archive.name, archive.version):
                    self.api.request("DELETE", path_of(model))
            store.delete(self._folder, entry)
            if isinstance(error, socket.timeout):
                raise Timeout(f"{which} was not ready within {timeout:g} s") from None
            if isinstance(error, Refused):
                raise Error(f"{which} failed to load; see the server's log. {error}") from None
            raise

    def _resize(self, model: Model, workers: int, timeout: float) -> None:
        if workers > model["minWorkers"]:
            self._tell(f"Scaling {_title(model)} up to {workers} workers ...")
        query = {"min_worker": workers, "synchronous": True, "timeout": timeout}
        _note_cut_calls(self.api.request("PUT", path_of(model), query, None), model, timeout)

    def _unload(self, model: Model, timeout: float, *, every_version: bool = False) -> None:
        self._tell(f"Waiting for the calls of {_title(model)} ...")
        query = {"timeout": timeout, "all": every_version}
        _note_cut_calls(self.api.request("DELETE", path_of(model), query, None), model, timeout)
        if self.info.engine == "torchserve":
            store.delete(self._folder, model["modelUrl"])


@contextlib.contextmanager
def managing(folder: Path, tell: Callable[[str], object] = lambda _: None) -> Iterator[Control]:
    """Refuses a server on Ray, and turns a failed management call into one of our errors."""
    try:
        if (info := ServerInfo.read(folder)).engine == "ray":
            raise Error(USE_RAY_COMMANDS)
        yield Control(folder, info, lambda text: tell(printable(text)))
    except Refused as refusal:
        kind = Timeout if refusal.status == http.HTTPStatus.REQUEST_TIMEOUT else Error
        raise kind(str(refusal)) from None
    except Error:
        raise
    except FAILURES as error:
        if not folder.exists():
            raise Unavailable("the server has stopped") from None
        raise Unavailable(f"the server could not be managed: {printable(str(error))}") from error


def _title(model: Model) -> str:
    return f"{model['modelName']} {model['modelVersion']}"


def _note_cut_calls(answer: Mapping[str, Any], model: Model, seconds: float) -> None:
    if answer.get("callsWereCut"):
        _warn(
            f"{_title(model)} was still busy after {seconds:g} s; its remaining calls were aborted"
        )


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)
