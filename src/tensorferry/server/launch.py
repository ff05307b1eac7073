"""`serve`: stock TorchServe as a Python object that is ready when you get it."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Union

from tensorferry.client.blocking import Client
from tensorferry.client.grpc.auth import published_key_file
from tensorferry.client.health import Prober
from tensorferry.errors import Error, ModelNotFound, Timeout, TooLarge, add_note
from tensorferry.files.mar import ArchiveFacts, read_archive, version_order
from tensorferry.hosts.torchserve.reports import THREADS_VARIABLE
from tensorferry.protocol import leases, segments
from tensorferry.server import host, store
from tensorferry.server import settings as server_settings
from tensorferry.server.control import changing
from tensorferry.server.environment import prepare_environment
from tensorferry.server.failures import LOG_SETTLE_S, load_failure
from tensorferry.server.lost_workers import WorkerWatch
from tensorferry.server.management import FAILURES, Management
from tensorferry.server.process import TorchServeProcess, new_folder
from tensorferry.server.state import EVERY_MODEL, THREADS_FILE, State
from tensorferry.server.status import status
from tensorferry.server.steps import DRAIN_S, Load

PathLike = Union[str, os.PathLike[str]]

_POLL_S = 0.1
_GRPC_WAIT_S = 2
_PROBE_S = 30
_FRONTEND_WARMUP_CALLS = 300
_FRONTEND_WARMUP_S = 2


def serve(
    *archives: PathLike,
    workers: int | None = None,
    port: int | None = None,
    settings: Mapping[str, object] | None = None,
    shared_memory: bool = True,
    timeout: float | None = None,
    direct: bool = True,
    direct_ports: str | None = None,
    install_requirements: bool = False,
    batch_size: int | None = None,
    default_versions: Mapping[str, str] | None = None,
) -> Server:
    """Start TorchServe on free loopback ports, and return once every worker has loaded.

    Each of `archives` is a .mar or a folder of them. `workers` and `batch_size` override
    every archive's own. `port` is the gRPC port, and `settings` override config.properties. If a
    model cannot load, this raises with the worker's own error.

    A call that names no version gets a model's highest, or the one in `default_versions`.

    With `direct`, callers on this host go straight to the workers. For callers on other hosts to
    do so, give `direct_ports`, such as "7100-7115": each worker listens on one.

    The archives' requirements are checked first. With `install_requirements`, pip installs those
    that are unmet, in this environment.
    """
    sizes = store.choices(workers, batch_size)
    found, chosen = find_archives(archives), overrides(port, settings)
    prepare_environment(found, chosen, install=install_requirements)
    server = Server(
        found,
        chosen,
        sizes=sizes,
        default_versions=default_versions,
        shared_memory=shared_memory,
        direct=direct,
        direct_ports=direct_ports,
    )
    server._await_models(timeout)
    return server


class Server:
    """A running TorchServe. It ends with `stop`, the `with` block, or this process."""

    def __init__(
        self,
        archives: Sequence[ArchiveFacts],
        settings: Mapping[str, object],
        *,
        sizes: Mapping[str, int] | None = None,
        default_versions: Mapping[str, str] | None = None,
        shared_memory: bool = True,
        direct: bool = True,
        direct_ports: str | None = None,
        usual_ports: bool = False,
        on_line: Callable[[str], object] | None = None,
    ) -> None:
        self._archives = archives
        self._settings = server_settings.resolve(settings, usual_ports=usual_ports)
        self._tls = server_settings.tls_arguments(self._settings)
        environment = {"JAVA_HOME": str(host.java_home())}
        if not shared_memory:
            environment[segments.SWITCH] = "off"
        environment |= _direct_variables(direct, direct_ports)
        asked = {name: str(version) for name, version in (default_versions or {}).items()}
        defaults = store.default_versions(archives, asked, self._settings)

        folder = self._folder = new_folder()
        try:
            environment |= self._fill(folder, defaults, sizes or {})
            self._process = TorchServeProcess(folder, self._settings, environment, on_line)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        _, port = server_settings.endpoint(self._settings, server_settings.GRPC_PORT)
        self.address = server_settings.grpc_address(self._settings)
        self.management_address = self._settings["management_address"]
        self.metrics_address = self._settings["metrics_address"]
        self.http_address = self._settings[server_settings.HTTP_ADDRESS]
        self.key_file = folder / "key_file.json"
        self._management = Management(self._settings, self.key_file)
        self._watch = WorkerWatch(self._process, self._management)
        link = _publish(self.key_file, port)
        self._finalizer = weakref.finalize(self, _stop, self._process, link, os.getpid())

    def client(self, **options: Any) -> Client:
        """A `Client` for this server, with its key."""
        if "token" not in options:
            options.setdefault("key_file", self.key_file)
        if self._tls and "credentials" not in options:
            channel = self._tls["options"] | dict(options.get("options", ()))
            options |= {**self._tls, "options": channel}
        client = Client(self.address, **options)
        vars(client)["_server"] = self  # serve(...).client() must not lose its server
        return client

    def deploy(
        self,
        archive: PathLike,
        *,
        workers: int | None = None,
        batch_size: int | None = None,
        timeout: float | None = None,
        install_requirements: bool = False,
    ) -> None:
        """Add a model or a version, and return once every new call gets it.

        It becomes the default only after all of its workers have loaded and warmed up. If one
        fails, or `timeout` seconds pass, this raises and the old version goes on serving. Either
        way, the old version stays loaded until `remove`.
        """
        facts, sizes = read_archive(Path(archive)), store.choices(workers, batch_size)
        with changing(self._folder) as control:
            control.deploy(Load(facts, sizes, timeout), install=install_requirements)

    def rollback(self, name: str, version: str | None = None) -> str:
        """Make the previous default version the default again, or else `version`. Returns it."""
        with changing(self._folder) as control:
            return control.rollback(name, _text(version))

    def scale(
        self, name: str, workers: int, version: str | None = None, *, timeout: float = DRAIN_S
    ) -> None:
        """Return once the model has that many workers. Their calls get `timeout` seconds to end."""
        with changing(self._folder) as control:
            control.scale(name, workers, _text(version), timeout)

    def remove(self, name: str, version: str | None = None, *, timeout: float = DRAIN_S) -> None:
        """Unload one version, or all of them. Their calls get `timeout` seconds to end."""
        with changing(self._folder) as control:
            control.remove(name, _text(version), timeout)

    def status(self) -> dict[str, Any]:
        """By model: its `default` version, and for each of its `versions`, the workers and load."""
        return status(self._folder)

    def log(self) -> str:
        """The most recent part of the server's log."""
        return "\n".join(self._process.lines.copy())

    def stop(self) -> None:
        """Let calls in flight finish, for some seconds, and end every process."""
        self._finalizer()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _fill(
        self, folder: Path, defaults: Mapping[str, str], sizes: Mapping[str, int]
    ) -> dict[str, str]:
        """Write the store and the state. Returns the variables that share out the threads."""
        log = folder / os.environ.get("LOG_LOCATION", "logs") / "ts_log.log"
        cores = None if "OMP_NUM_THREADS" in os.environ else host.usable_cores()
        state = State(self._settings, os.getpid(), sys.prefix, str(log), cores)
        state.choices[EVERY_MODEL] = dict(sizes)
        entries: list[str] = []
        workers = 0
        for archive in sorted(self._archives, key=lambda archive: version_order(archive.version)):
            entry, default = store.add(folder, state, archive, sizes), defaults[archive.name]
            if archive.version == default:
                entries.insert(0, entry)  # a model's first version is its default from the start
                workers += store.workers_for(archive, sizes, state) or os.cpu_count() or 1
            else:
                entries.append(entry)
                if version_order(archive.version) < version_order(default):
                    state.history.setdefault(archive.name, []).append(archive.version)
        self._settings["load_models"] = ",".join(entries)
        state.write(folder)
        if threads := state.share_threads(folder, workers):
            return {"OMP_NUM_THREADS": str(threads), THREADS_VARIABLE: str(folder / THREADS_FILE)}
        return {}

    def _await_models(self, timeout: float | None) -> None:
        """Asks the frontend, as no request suits every handler, and some never answer a stray."""
        deadline = time.monotonic() + (timeout or float("inf"))
        try:
            loading = list(self._archives)
            while loading or not self._answers_grpc():
                if loading and self._has_loaded(loading[-1]):
                    loading.pop()
                    continue
                self._raise_if_failed()
                if time.monotonic() > deadline:
                    raise Timeout(f"the models were not ready within {timeout:g} s")
                time.sleep(_POLL_S)
            self._raise_if_failed()
            if ours := next(filter(_answers_probes, self._archives), None):
                self._warm_frontend(ours)
        except BaseException:
            self._process.stop(drain=False)
            self.stop()
            raise

    def _has_loaded(self, archive: ArchiveFacts) -> bool:
        try:
            found = self._management.find(archive.name, archive.version)
        except FAILURES:
            return False
        if not found:  # the frontend reads the whole store before it listens
            time.sleep(LOG_SETTLE_S)
            self._raise_if_failed()
            raise ModelNotFound(f"TorchServe did not take {archive.path} as {archive.name}")
        statuses = [worker["status"] for worker in found["workers"]]
        return statuses.count("READY") >= max(len(statuses), found["minWorkers"])

    def _answers_grpc(self) -> bool:
        """That port opens last. A call that names no model reaches no handler."""
        with self.client() as client, contextlib.suppress(Timeout):
            with contextlib.suppress(ModelNotFound):
                client.wait_ready("", _GRPC_WAIT_S)
            return True
        return False

    def _warm_frontend(self, archive: ArchiveFacts) -> None:
        """Cold, the JVM takes several times as long over a call, above all a large one."""
        prober = Prober(self.address, key_file=self.key_file, **self._tls)
        end = time.monotonic() + _FRONTEND_WARMUP_S  # each call waits out maxBatchDelay
        with contextlib.closing(prober), contextlib.suppress(TooLarge, Timeout):
            for count in range(_FRONTEND_WARMUP_CALLS):
                if time.monotonic() < end:
                    padding = 2**19 * (count % 10 == 9)
                    prober.ask(archive.name, archive.version, _PROBE_S, padding)

    def _raise_if_failed(self) -> None:
        exited = not self._process.is_running()
        if exited or load_failure(list(self._process.lines.copy())):
            time.sleep(LOG_SETTLE_S)
            lines = list(self._process.lines.copy())
            error = Error(load_failure(lines) or "\n".join(["TorchServe exited:", *lines[-15:]]))
            add_note(error, "\n".join(["The end of the server's log:", *lines[-80:]]))
            raise error


def overrides(port: int | None, settings: Mapping[str, object] | None) -> dict[str, object]:
    return {**(settings or {}), **({} if port is None else {server_settings.GRPC_PORT: port})}


def find_archives(places: Iterable[PathLike]) -> list[ArchiveFacts]:
    found: dict[tuple[str, str], ArchiveFacts] = {}
    for place in map(Path, places):
        paths = sorted(place.glob("*.mar")) if place.is_dir() else [place]
        if not paths:
            raise Error(f"{place} holds no .mar file; tensorferry pack makes one")
        for archive in map(read_archive, paths):
            other = found.setdefault((archive.name, archive.version), archive)
            if not other.path.samefile(archive.path):
                raise Error(
                    f"{other.path} and {archive.path} are both {archive.name} {archive.version}; "
                    "give one another name or version"
                )
    if not found:
        raise Error("there is nothing to serve; name a .mar file, or a folder of them")
    return list(found.values())


def _text(version: object) -> str | None:
    return None if version is None else str(version)


def _answers_probes(archive: ArchiveFacts) -> bool:
    """Only a TensorHandler has a signature. With sequences, a call outside one gets no reply."""
    return bool(archive.signature) and not archive.config.get("sequenceBatching")


def _direct_variables(direct: bool, ports: str | None) -> dict[str, str]:
    if not direct:
        if ports is not None:
            raise Error("direct ports are of no use with the direct path off; leave one out")
        return {leases.SWITCH: "off"}
    text = os.environ.get(leases.PORTS) or None if ports is None else str(ports)
    if text is None:
        return {}
    try:
        leases.parse_ports(text)
    except ValueError as error:
        raise Error(str(error)) from None
    return {leases.PORTS: text}


def _publish(key_file: Path, port: int) -> Path | None:
    """Link the key where this user's clients look for it, so that they need no key_file=."""
    with contextlib.suppress(OSError):
        link = published_key_file(port)
        link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(key_file)
        return link
    return None


def _stop(process: TorchServeProcess, link: Path | None, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits finalizers
        if link:
            link.unlink(missing_ok=True)
        process.stop()
