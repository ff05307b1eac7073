"""A `Server` on Ray Serve."""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
import secrets
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from tensorferry import cgroups
from tensorferry.client.loopback import KEY_FILE
from tensorferry.engines import settings as server_settings
from tensorferry.engines.archives import prepare_environment
from tensorferry.engines.info import ServerInfo
from tensorferry.engines.manage.control import USE_RAY_COMMANDS
from tensorferry.engines.ray import driver
from tensorferry.engines.ray.application import Order, require_ray
from tensorferry.engines.ray.keys import digest_of
from tensorferry.engines.ray.settings import (
    GRPC_HOST,
    LISTENERS,
    NAME,
    Settings,
    by_name_and_version,
    plan,
)
from tensorferry.engines.server import Options, Server
from tensorferry.engines.tree import GRACE_S, ProcessTree, new_folder
from tensorferry.errors import Error, quoted
from tensorferry.files.mar import ArchiveFacts
from tensorferry.front.keys import read_key
from tensorferry.protocol.keys import VARIABLE

_MAX_FOLDER_CHARS = 36  # Ray's sockets are three folders down
_GIVEN_KEY_FILE = "key"
_DRIVER_GRACE_S = GRACE_S + 15  # Ray itself takes some seconds to end
# No usage reports, and log lines as they were written, so that logs.py can read them.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_COLOR_PREFIX": "0", "RAY_DEDUP_LOGS": "0"}


class RayServer(Server):
    engine = NAME
    _title = "Ray Serve"

    def __init__(self, archives: Sequence[ArchiveFacts], options: Options) -> None:
        cluster = options.ray_address
        own = Settings.of(options.settings)
        _check(options)
        key = options.inference_key()
        if isinstance(key, Path):
            read_key(key)
        elif own.has_keys:
            key = key or secrets.token_urlsafe(32)
        archives = [archive._replace(path=archive.path.absolute()) for archive in archives]
        deployments = plan(archives, own, options.sizes, options.default_versions)
        require_ray()
        prepare_environment(archives, {}, install=options.install)
        # A cluster's callers are on other hosts, and this one may not even get a front.
        listeners = own.listeners if cluster is None else {GRPC_HOST: "0.0.0.0", **own.listeners}
        chosen = server_settings.resolve(
            listeners, usual_ports=options.usual_ports, host=options.host
        )
        config = own._replace(listeners={name: chosen[name] for name in LISTENERS}).for_front()
        direct = config.direct and options.direct
        config = dataclasses.replace(config, direct=direct, aliases=options.aliases)
        order = Order(deployments, config, None, is_local=cluster is None)
        workers = sum(deployment.max_replicas for deployment in deployments)
        environment = _environment(workers) if cluster is None else dict(os.environ)
        environment.pop(VARIABLE, None)
        paths = by_name_and_version(deployments, lambda each: str(each.archive.path))

        folder = new_folder(_MAX_FOLDER_CHARS)
        try:
            ServerInfo(self.engine, chosen, {}, on_ray=paths).write(folder)
            task = driver.Task(_with_key(order, key, folder) if key else order, cluster)
            _write_secret(folder / driver.CONFIG_FILE, pickle.dumps(task))
            command = [sys.executable, "-u", "-m", driver.__name__]
            process = _Driver(command, folder, environment | _QUIET, options.on_line)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        process.is_local = cluster is None
        defaults = {d.model.name: d.model.version for d in deployments if d.is_default}
        super().__init__(archives, defaults, chosen, process)
        if process.is_local:
            self._publish_key()

    @property
    def management_address(self) -> str:
        raise Error(USE_RAY_COMMANDS)

    def _has_loaded(self) -> bool:
        is_running = self._process.is_running()
        path = self._folder / driver.OUTCOME_FILE
        if is_running and not path.exists():
            return False
        outcome = json.loads(path.read_bytes()) if path.exists() else {}
        if "error" in outcome or not is_running:
            raise self._start_failure(outcome.get("error"))
        if head := outcome["host"]:  # the one node that is sure to have a front
            head = f"[{head}]" if ":" in head else head
            self.address = f"{head}:{self.address.rpartition(':')[2]}"
            self.http_address = self.http_address.replace("//0.0.0.0:", f"//{head}:")
        elif not self._links:
            self._publish_key()
        return True

    def _banner_lines(self) -> list[str]:
        return [f"Metrics: {self.metrics_address}/metrics"]


class _Driver(ProcessTree):
    # An application on a cluster would stay up if its driver were just killed.
    _on_orphaned = (
        "exec 2>/dev/null; kill $$; n=0; "  # nobody reads its output any more
        f"while [ $((n += 1)) -le {_DRIVER_GRACE_S} ] && kill -0 $$; do sleep 1; done"
    )
    is_local = True

    def _stop_gracefully(self, tree: Sequence[psutil.Process], *, drain: bool) -> None:
        if drain or not self.is_local:
            self._launcher.terminate()
            self._launcher.wait(_DRIVER_GRACE_S)


def _with_key(order: Order, key: str | Path, folder: Path) -> Order:
    """Ray stores what it is given, so a local one gets the key's file, and a cluster its digest."""
    if order.is_local and isinstance(key, str):
        _write_secret(folder / _GIVEN_KEY_FILE, key.encode())
        key = folder / _GIVEN_KEY_FILE
    if isinstance(key, Path):
        config = dataclasses.replace(order.config, key=key, key_file=folder / KEY_FILE)
        return order._replace(config=config)
    _write_secret(folder / KEY_FILE, json.dumps({"inference": {"key": key}}).encode())
    return order._replace(key_digest=digest_of(key.encode()))


def _write_secret(path: Path, data: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(data)


def _environment(workers: int) -> dict[str, str]:
    """For a local Ray. Without the token, anyone who reached its ports could run code."""
    return {
        "OMP_NUM_THREADS": str(max(1, cgroups.usable_cores() // workers)),
        **os.environ,
        "RAY_worker_niceness": "0",  # by default, any other program would come before the models
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Despite its name, this keeps Ray on loopback, and stops it looking for a public address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _check(options: Options) -> None:
    cluster = options.ray_address
    if cluster is not None and isinstance(options.key, os.PathLike):
        raise Error(
            f"a cluster does not follow a key file; give the key itself, as key= or in {VARIABLE}"
        )
    if cluster is not None and (cluster in ("", "local") or "://" in cluster):
        raise Error(
            f"expected the HOST:PORT of a Ray head or auto, got {quoted(cluster)}. Run this on a "
            "node of the cluster; from elsewhere, use `serve deploy`"
        )
    if cluster is not None and options.install:
        raise Error(
            "requirements cannot be installed on a cluster from here; add them to its image"
        )
