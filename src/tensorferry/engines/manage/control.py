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
from typing import Any, BinaryIO

from tensorferry.engines import settings as server_settings
from tensorferry.engines import store
from tensorferry.engines.archives import MODEL_NAME, check_python, prepare_environment
from tensorferry.engines.info import ServerInfo
from tensorferry.engines.manage.api import FAILURES, Management, Model, Refused, own_facts, path_of
from tensorferry.engines.manage.remote import Remote
from tensorferry.errors import Error, Timeout, Unavailable, listed, printable
from tensorferry.files.mar import ArchiveFacts, open_as_mar

DRAIN_S = 60.0
USE_RAY_COMMANDS = (
    "this server runs on Ray, which has its own commands for that: `serve deploy CONFIG` adds a "
    "version, rolls back and scales, and `serve status` shows the replicas. They need a cluster "
    "from `ray start --head` or KubeRay, and a config such as deploy/ray.yaml; see docs/ray.md"
)


class Control:
    """Get one from `managing`. `tell` is called with a progress message for each slow step."""

    def __init__(self, place: Path | Remote, tell: Callable[[str], object]) -> None:
        self._place = place
        self._tell = tell
        if isinstance(place, Remote):
            self.api, self.info = place.connect()
            return
        self.info = ServerInfo.read(place)
        if self.info.engine == "ray":
            raise Error(USE_RAY_COMMANDS)
        self.api = Management(self.info.settings, place)

    def deploy(
        self, archive: ArchiveFacts, sizes: Mapping[str, int], timeout: float | None, install: bool
    ) -> None:
        server_settings.check_model_api(self.info.settings)
        if self.info.engine == "torchserve":
            self._deploy_on_torchserve(archive, sizes, timeout, install)
            return
        query = {
            "initial_workers": sizes.get("workers"),
            "max_worker": sizes.get("max_workers"),
            "batch_size": sizes.get("batch_size"),
            "timeout": timeout,
            "install": install,
        }
        self._upload(archive, query)

    def reload(self, archive: ArchiveFacts, has_changed: Callable[[], bool], install: bool) -> None:
        """Serve the archive's version from this archive, even if that version is loaded."""

        def check() -> None:
            if has_changed():
                raise Error(f"the archive of {archive.name} changed again while it was loading")

        server_settings.check_model_api(self.info.settings)
        self._upload(archive, {"replace": True, "install": install}, check)

    def is_loaded(self, archive: ArchiveFacts) -> bool:
        """Whether the loaded version came from an archive with the same checksum."""
        model = self.api.find(archive.name, archive.version)
        return model is not None and (
            own_facts(model).get("checksum") == archive.checksum
            or store.is_from(model["modelUrl"], archive)
        )

    def make_default(self, name: str, version: str, *, goes_back: bool = False) -> None:
        path = f"{path_of(self.api.describe(name, version))}/set-default"
        _show_warnings(self.api.request("PUT", path, {"rollback": goes_back, "load": True}, None))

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
        if not _has_workers(model) and not _loads_on_demand(model):
            self._resize(model, model["minWorkers"] or 1, model["maxWorkers"], DRAIN_S)
        self.make_default(name, target, goes_back=version is None)
        # Scale up last, as the bad version may be using the memory that more workers need.
        least = own_facts(default).get("workers_chosen") or 0
        most = own_facts(default).get("max_workers_chosen") or least
        if least > max(model["minWorkers"], 1) or most > max(model["maxWorkers"], 1):
            try:
                self._resize(model, least, most, DRAIN_S)
            except Error as error:
                _warn(f"{name} {target} could not be given {most} workers: {error}")
        return target

    def scale(
        self, name: str, workers: int | tuple[int, int], version: str | None, timeout: float
    ) -> str:
        sizes = store.choices(workers, None)
        self._check_range(sizes)
        model = self.api.describe(name, version)
        self._resize(model, sizes["workers"], sizes.get("max_workers", 0), timeout)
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

    @property
    def _folder(self) -> Path:
        """Only a native server can be remote."""
        assert isinstance(self._place, Path)
        return self._place

    def _check_range(self, sizes: Mapping[str, int]) -> None:
        if "max_workers" in sizes and self.info.engine == "torchserve":
            raise Error("only the native engine takes a range of workers. TorchServe does not")

    def _upload(
        self,
        archive: ArchiveFacts,
        query: Mapping[str, object],
        while_waiting: Callable[[], object] | None = None,
    ) -> None:
        self._tell(f"Loading {archive.name} {archive.version} ...")
        query = {"origin": archive.path.absolute(), "checksum": archive.checksum, **query}
        if MODEL_NAME.fullmatch(archive.name):  # it may differ from the manifest's
            query["model_name"] = archive.name
        with _opened(archive) as file:
            path = "/tensorferry/deploy"
            answer = self.api.request("POST", path, query, None, while_waiting, file)
        for note in answer["notes"]:
            self._tell(f"{archive.name}: {note}")
        _show_warnings(answer)

    def _deploy_on_torchserve(
        self, archive: ArchiveFacts, sizes: Mapping[str, int], timeout: float | None, install: bool
    ) -> None:
        self._check_range(sizes)
        if self.info.python == sys.prefix:  # another environment cannot be checked from here
            check_python([archive])
            prepare_environment([archive], self.info.settings, install=install)
        elif install:
            raise Error(f"the server runs in {self.info.python}; install the requirements there")
        self._tell(f"Loading {archive.name} {archive.version} ...")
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
            self._resize(loaded, sizes["workers"], 0, DRAIN_S)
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

    def _resize(self, model: Model, least: int, most: int, timeout: float) -> None:
        """`most` counts only if it is the greater."""
        if least > model["minWorkers"]:
            self._tell(f"Scaling {_title(model)} up to {least} workers ...")
        bounds = {"min_worker": least, "max_worker": most if most > least else None}
        self._change("PUT", model, {**bounds, "synchronous": True}, timeout)

    def _change(
        self, method: str, model: Model, query: Mapping[str, object], timeout: float
    ) -> None:
        answer = self.api.request(method, path_of(model), {**query, "timeout": timeout}, None)
        if answer.get("callsWereCut"):
            busy = f"{_title(model)} was still busy after {timeout:g} s"
            _warn(f"{busy}; its remaining calls were aborted")
        _show_warnings(answer)

    def _unload(self, model: Model, timeout: float, *, every_version: bool = False) -> None:
        self._tell(f"Waiting for the calls of {_title(model)} ...")
        self._change("DELETE", model, {"all": every_version}, timeout)
        if self.info.engine == "torchserve":
            store.delete(self._folder, model["modelUrl"])


@contextlib.contextmanager
def managing(
    place: Path | Remote, tell: Callable[[str], object] = lambda _: None
) -> Iterator[Control]:
    """`place` is the folder of a server on this host, or else says how to reach one.

    Refuses a server on Ray, and turns a failed management call into one of our errors.
    """
    try:
        yield Control(place, lambda text: tell(printable(text)))
    except Refused as refusal:
        kind = Timeout if refusal.status == http.HTTPStatus.REQUEST_TIMEOUT else Error
        raise kind(str(refusal)) from None
    except Error:
        raise
    except FAILURES as error:
        if isinstance(place, Path) and not place.exists():
            raise Unavailable("the server has stopped") from None
        raise Unavailable(f"the server could not be managed: {printable(str(error))}") from error


def _title(model: Model) -> str:
    return f"{model['modelName']} {model['modelVersion']}"


def _has_workers(model: Model) -> bool:
    return any(worker["status"] == "READY" for worker in model["workers"])


def _loads_on_demand(model: Model) -> bool:
    return bool(own_facts(model)) and model["minWorkers"] == 0 < model["maxWorkers"]


def _opened(archive: ArchiveFacts) -> BinaryIO:
    try:
        return open_as_mar(archive)
    except OSError as error:
        raise Error(printable(f"cannot read {archive.path}: {error.strerror}")) from None


def _show_warnings(answer: Mapping[str, Any]) -> None:
    for text in answer.get("warnings", ()):
        _warn(text)


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)
