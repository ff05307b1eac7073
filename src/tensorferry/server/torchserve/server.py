"""A `Server` on stock TorchServe."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tensorferry.client.health import Prober
from tensorferry.errors import Error, ModelNotFound, Timeout, TooLarge
from tensorferry.files.mar import ArchiveFacts, in_version_order
from tensorferry.hosts.torchserve.reports import THREADS_VARIABLE
from tensorferry.protocol import leases, segments
from tensorferry.server import machine, store
from tensorferry.server import settings as server_settings
from tensorferry.server.base import PROBE_S, Server
from tensorferry.server.logs import LOG_SETTLE_S, load_failure
from tensorferry.server.manage.api import FAILURES, Management
from tensorferry.server.state import EVERY_MODEL, THREADS_FILE, State
from tensorferry.server.torchserve.lost_workers import WorkerWatch
from tensorferry.server.torchserve.process import TorchServeProcess, new_folder

_FRONTEND_WARMUP_CALLS = 300
_FRONTEND_WARMUP_S = 2


class TorchServeServer(Server):
    _engine = "TorchServe"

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
        chosen = server_settings.resolve(settings, usual_ports=usual_ports)
        self._tls = server_settings.tls_arguments(chosen)
        environment = {"JAVA_HOME": str(machine.java_home())}
        if not shared_memory:
            environment[segments.SWITCH] = "off"
        environment |= _direct_variables(direct, direct_ports)
        self._direct_ports = environment.get(leases.PORTS)
        defaults = store.default_versions(archives, default_versions or {}, chosen)

        folder = new_folder()
        try:
            environment |= _prepare_folder(folder, archives, chosen, defaults, sizes or {})
            process = TorchServeProcess(folder, chosen, environment, on_line)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        super().__init__(archives, defaults, chosen, process)
        self._publish_key()
        self.management_address = chosen["management_address"]
        self.metrics_address = chosen["metrics_address"]
        self._management = Management(chosen, folder)
        self._watch = WorkerWatch(process, self._management)
        self._loading = list(archives)

    def _has_loaded(self) -> bool:
        """Asks the frontend, as no one request suits every handler, and some would never reply."""
        while self._loading and self._has_workers(self._loading[-1]):
            self._loading.pop()
        self._raise_if_failed()
        return not self._loading

    def _warm_up(self) -> None:
        """A cold JVM takes several times as long over a call, especially a large one."""
        archive = next(filter(_answers_probes, self._archives), None)
        if archive is None:
            return
        prober = Prober(self.address, key_file=self.key_file, **self._tls)
        end = time.monotonic() + _FRONTEND_WARMUP_S  # each call waits for maxBatchDelay
        with contextlib.closing(prober), contextlib.suppress(TooLarge, Timeout):
            for count in range(_FRONTEND_WARMUP_CALLS):
                if time.monotonic() < end:
                    padding = 2**19 * (count % 10 == 9)
                    prober.ask(archive.name, archive.version, PROBE_S, padding)

    def _banner_lines(self) -> list[str]:
        grpc_management = server_settings.grpc_address(self._settings, "grpc_management_port")
        lines = [
            f"Management: HTTP on {self.management_address}, gRPC on {grpc_management}",
            f"Metrics: {self.metrics_address}/metrics",
        ]
        if self._direct_ports:
            lines.append(f"Direct calls from other hosts: ports {self._direct_ports}")
        return lines

    def _has_workers(self, archive: ArchiveFacts) -> bool:
        try:
            found = self._management.find(archive.name, archive.version)
        except FAILURES:
            return False
        if not found:  # the frontend reads the whole store before it listens
            time.sleep(LOG_SETTLE_S)
            self._raise_if_failed()
            raise ModelNotFound(f"TorchServe did not register {archive.path} as {archive.name}")
        statuses = [worker["status"] for worker in found["workers"]]
        return statuses.count("READY") >= max(len(statuses), found["minWorkers"])

    def _raise_if_failed(self) -> None:
        exited = not self._process.is_running()
        if exited or self._load_failure():
            time.sleep(LOG_SETTLE_S)
            raise self._start_failure(self._load_failure())

    def _load_failure(self) -> str | None:
        return load_failure(list(self._process.lines.copy()), self._folder)


def _prepare_folder(
    folder: Path,
    archives: Sequence[ArchiveFacts],
    settings: dict[str, str],
    defaults: Mapping[str, str],
    sizes: Mapping[str, int],
) -> dict[str, str]:
    """Write the store and the state. Returns the variables that set the workers' thread count."""
    log = folder / os.environ.get("LOG_LOCATION", "logs") / "ts_log.log"
    cores = None if "OMP_NUM_THREADS" in os.environ else machine.usable_cores()
    state = State(settings, os.getpid(), sys.prefix, str(log), cores)
    state.choices[EVERY_MODEL] = dict(sizes)
    entries: list[str] = []
    workers = 0
    past_default: set[str] = set()
    for archive in in_version_order(archives):
        entry, default = store.add(folder, state, archive, sizes), defaults[archive.name]
        if archive.version == default:
            entries.insert(0, entry)  # the version that loads first becomes the default
            past_default.add(archive.name)
            workers += store.workers_for(archive, sizes, state) or os.cpu_count() or 1
        else:
            entries.append(entry)
            if archive.name not in past_default:
                state.history.setdefault(archive.name, []).append(archive.version)
    settings["load_models"] = ",".join(entries)
    state.write(folder)
    if threads := state.share_threads(folder, workers):
        return {"OMP_NUM_THREADS": str(threads), THREADS_VARIABLE: str(folder / THREADS_FILE)}
    return {}


def _answers_probes(archive: ArchiveFacts) -> bool:
    """Only a TensorHandler has a signature. With sequence batching, a probe gets no reply."""
    return bool(archive.signature) and not archive.config.get("sequenceBatching")


def _direct_variables(direct: bool, ports: str | None) -> dict[str, str]:
    if not direct:
        if ports is not None:
            raise Error(
                "direct ports are of no use with the direct path off; give only one of them"
            )
        return {leases.SWITCH: "off"}
    text = os.environ.get(leases.PORTS) or None if ports is None else str(ports)
    if text is None:
        return {}
    try:
        leases.parse_ports(text)
    except ValueError as error:
        raise Error(str(error)) from None
    return {leases.PORTS: text}
