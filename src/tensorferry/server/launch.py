"""`serve`: stock TorchServe as a Python object that is ready when you get it."""

from __future__ import annotations

import contextlib
import os
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Union

from tensorferry.client.blocking import Client
from tensorferry.client.grpc.auth import published_key_file
from tensorferry.client.health import Prober
from tensorferry.errors import Error, ModelNotFound, Timeout, TooLarge, add_note
from tensorferry.files.mar import ArchiveFacts, read_archive
from tensorferry.protocol import leases, segments
from tensorferry.server import host
from tensorferry.server import settings as server_settings
from tensorferry.server.environment import prepare_environment
from tensorferry.server.failures import load_failure
from tensorferry.server.lost_workers import WorkerWatch
from tensorferry.server.management import FAILURES, Management
from tensorferry.server.process import TorchServeProcess, new_folder

PathLike = Union[str, os.PathLike[str]]

_POLL_S = 0.1
_GRPC_WAIT_S = 2
_PROBE_S = 30
_FRONTEND_WARMUP_CALLS = 300
_FRONTEND_WARMUP_S = 2
_LOG_SETTLE_S = 0.5  # a traceback arrives line by line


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
) -> Server:
    """Start TorchServe on free loopback ports, and return once every worker has loaded.

    Each of `archives` is a .mar or a folder of them. `workers` is the number for each model,
    `port` the gRPC port, and `settings` override config.properties. If a model cannot load,
    this raises with the worker's own error.

    With `direct`, callers on this host go straight to the workers. For callers on other hosts to
    do so, give `direct_ports`, such as "7100-7115": each worker listens on one.

    The archives' requirements are checked first. With `install_requirements`, pip installs those
    that are unmet, in this environment.
    """
    found, chosen = find_archives(archives), overrides(workers, port, settings)
    prepare_environment(found, chosen, install=install_requirements)
    server = Server(
        found,
        chosen,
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
        if "OMP_NUM_THREADS" not in os.environ:
            # Each worker would otherwise start a thread for every core.
            threads = max(1, host.usable_cores() // self._count_workers())
            environment["OMP_NUM_THREADS"] = str(threads)

        folder = new_folder(self._settings, [archive.path for archive in archives])
        self._process = TorchServeProcess(folder, environment, on_line)
        bound, port = server_settings.endpoint(self._settings, server_settings.GRPC_PORT)
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
        self.address = f"[{reachable}]:{port}" if ":" in reachable else f"{reachable}:{port}"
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
        path = "/".join(urllib.parse.quote(part, "") for part in (archive.name, archive.version))
        try:
            found = self._management.request("GET", f"/models/{path}")
        except FAILURES:
            return False
        if not found:  # the frontend reads the whole store before it listens
            time.sleep(_LOG_SETTLE_S)
            self._raise_if_failed()
            raise ModelNotFound(f"TorchServe did not take {archive.path} as {archive.name}")
        statuses = [worker["status"] for worker in found[0]["workers"]]
        return statuses.count("READY") >= max(len(statuses), found[0]["minWorkers"])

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
            time.sleep(_LOG_SETTLE_S)
            lines = list(self._process.lines.copy())
            error = Error(load_failure(lines) or "\n".join(["TorchServe exited:", *lines[-15:]]))
            add_note(error, "\n".join(["The end of the server's log:", *lines[-80:]]))
            raise error

    def _count_workers(self) -> int:
        default = int(self._settings.get("default_workers_per_model", 0)) or os.cpu_count() or 1
        configs = (archive.config for archive in self._archives)
        return sum(config.get("minWorkers") or default for config in configs)


def overrides(
    workers: int | None, port: int | None, settings: Mapping[str, object] | None
) -> dict[str, object]:
    if workers is not None and workers < 1:
        raise Error(f"expected 1 or more workers, got {workers}")
    chosen = {"default_workers_per_model": workers, server_settings.GRPC_PORT: port}
    given = {key: value for key, value in chosen.items() if value is not None}
    return {**(settings or {}), **given, "load_models": "all"}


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
