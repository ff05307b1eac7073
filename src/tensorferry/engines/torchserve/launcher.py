"""A `Server` on stock TorchServe."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorferry import cgroups
from tensorferry.client.health import Prober
from tensorferry.engines import settings as server_settings
from tensorferry.engines import snapshots, store
from tensorferry.engines.info import ServerInfo
from tensorferry.engines.manage.api import FAILURES, Management
from tensorferry.engines.server import PROBE_S, Options, Server
from tensorferry.engines.settings import MANAGEMENT_ADDRESS
from tensorferry.engines.torchserve.failures import load_failure
from tensorferry.engines.torchserve.process import TorchServeProcess
from tensorferry.engines.tree import LOG_SETTLE_S, new_folder
from tensorferry.errors import ModelNotFound, Timeout, TooLarge
from tensorferry.files.mar import ArchiveFacts, in_version_order
from tensorferry.protocol import segments

_LOG_OPTION = "-Dlog4j.configurationFile="
_FRONTEND_WARMUP_CALLS = 300
_FRONTEND_WARMUP_S = 2


class TorchServeServer(Server):
    engine = "torchserve"
    _title = "TorchServe"

    def __init__(self, archives: Sequence[ArchiveFacts], options: Options) -> None:
        chosen = _settings_for(options)
        self._tls = server_settings.tls_arguments(chosen)
        environment = {} if options.shared_memory else {segments.SWITCH: "off"}
        defaults = store.default_versions(archives, options.default_versions, chosen)

        folder = new_folder()
        try:
            environment |= _prepare_folder(folder, archives, chosen, defaults, options.sizes)
            process = TorchServeProcess(folder, chosen, environment, options.on_line)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        super().__init__(archives, defaults, chosen, process)
        self._publish_key()
        self._management = Management(chosen, folder)
        self._loading = [
            archive
            for archive in archives
            if self._management.sees_versions or archive.version == defaults[archive.name]
        ]

    def _has_loaded(self) -> bool:
        """Asks the frontend, as no one request suits every handler, and some would never reply."""
        while self._loading and self._has_workers(self._loading[-1]):
            self._loading.pop()
        self._raise_if_failed()
        return not self._loading and self._answers_grpc()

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

    def _has_workers(self, archive: ArchiveFacts) -> bool:
        version = archive.version if self._management.sees_versions else None
        try:
            found = self._management.find(archive.name, version)
        except FAILURES:
            return False
        if not found:  # the frontend reads the whole store before it listens
            time.sleep(LOG_SETTLE_S)
            self._raise_if_failed()
            raise ModelNotFound(f"TorchServe did not register {archive.path} as {archive.name}")
        statuses = [worker["status"] for worker in found["workers"]]
        return statuses.count("READY") >= max(len(statuses), found["minWorkers"])

    def _raise_if_failed(self) -> None:
        if not self._process.is_running() or load_failure(self.log()):
            time.sleep(LOG_SETTLE_S)
            raise self._start_failure(load_failure(self.log()))


def _settings_for(options: Options) -> dict[str, str]:
    """On one address, TorchServe wants both keys for management, so no request could pass."""
    chosen = options.resolved_settings()
    has_keys = chosen.get(server_settings.KEYS_OFF, "").lower() != "true"
    if not (has_keys and server_settings.shares_port(chosen)):
        return chosen
    others = {key: value for key, value in options.settings.items() if key != MANAGEMENT_ADDRESS}
    chosen = dataclasses.replace(options, settings=others).resolved_settings()
    print(
        "warning: with keys on, TorchServe cannot be managed on its inference_address, so the "
        f"{MANAGEMENT_ADDRESS} is {chosen[MANAGEMENT_ADDRESS]}",
        file=sys.stderr,
    )
    return chosen


def _prepare_folder(
    folder: Path,
    archives: Sequence[ArchiveFacts],
    settings: dict[str, str],
    defaults: Mapping[str, str],
    sizes: Mapping[str, int],
) -> dict[str, str]:
    """Write the store and server.json. Returns the variable that sets the workers' thread count."""
    (folder / "store").mkdir()
    info = ServerInfo(TorchServeServer.engine, settings, dict(sizes))
    entries: list[str] = []
    workers = 0
    for archive in in_version_order(archives):
        entry = store.add(folder, info, archive, sizes)
        if archive.version == defaults[archive.name]:
            entries.insert(0, entry)  # the version that loads first becomes the default
            workers += store.workers_for(archive, sizes, info) or os.cpu_count() or 1
        else:
            entries.append(entry)
    settings["load_models"] = ",".join(entries)
    settings.pop(snapshots.SETTING, None)  # it has been applied, and would replace load_models
    if _LOG_OPTION not in settings.get("vmargs", ""):  # a failure to load is read from our log
        settings["vmargs"] = f"{_LOG_OPTION}log4j2.xml {settings.get('vmargs', '')}".strip()
    info.write(folder)
    threads = max(1, cgroups.usable_cores() // max(workers, 1))
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}


def _answers_probes(archive: ArchiveFacts) -> bool:
    """Only a TensorHandler has a signature. With sequence batching, a probe gets no reply."""
    return bool(archive.signature) and not archive.config.get("sequenceBatching")
