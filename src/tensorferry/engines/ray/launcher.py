"""A `Server` on Ray Serve."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import secrets
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from tensorferry.client.health import Prober
from tensorferry.client.loopback import KEY_FILE
from tensorferry.engines import machine
from tensorferry.engines import settings as server_settings
from tensorferry.engines.archives import prepare_environment
from tensorferry.engines.info import ServerInfo
from tensorferry.engines.manage.control import USE_RAY_COMMANDS
from tensorferry.engines.ray import driver
from tensorferry.engines.ray.application import require_ray
from tensorferry.engines.ray.settings import (
    KEYS_OFF,
    LISTENERS,
    Settings,
    by_name_and_version,
    plan,
)
from tensorferry.engines.server import PROBE_S, Options, Server
from tensorferry.engines.tree import GRACE_S, ProcessTree, new_folder
from tensorferry.errors import Error, Timeout, quoted
from tensorferry.files.mar import ArchiveFacts
from tensorferry.protocol.keys import VARIABLE

_MAX_FOLDER_CHARS = 36  # Ray's sockets are three folders down
_EVERY_INTERFACE = ("0.0.0.0", "::")
_ENVELOPE_BYTES = 2**16
_DRIVER_GRACE_S = GRACE_S + 15  # Ray itself takes some seconds to end
# No usage reports, and log lines as they were written, so that logs.py can read them.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_COLOR_PREFIX": "0", "RAY_DEDUP_LOGS": "0"}


class RayServer(Server):
    """Ray has no direct path and no shared memory."""

    engine = "ray"
    _title = "Ray Serve"

    def __init__(self, archives: Sequence[ArchiveFacts], options: Options) -> None:
        settings = options.settings
        cluster = options.ray_address
        install = options.install
        own = Settings.of({key: value for key, value in settings.items() if key not in LISTENERS})
        _check(options, own)
        key = options.inference_key()
        assert not isinstance(key, Path)
        archives = [archive._replace(path=archive.path.absolute()) for archive in archives]
        deployments = plan(archives, own, options.sizes, options.default_versions)
        require_ray()
        prepare_environment(archives, {}, install=install)
        listeners = {key: value for key, value in settings.items() if key in LISTENERS}
        # Ray binds every interface, so check them all.
        listeners["grpc_inference_address"] = "0.0.0.0"
        chosen = server_settings.resolve(
            listeners, usual_ports=options.usual_ports, host=options.host
        )
        config = driver.Config(
            deployments,
            (key or secrets.token_urlsafe(32)) if own.has_keys else None,
            cluster,
            server_settings.endpoint(chosen, server_settings.GRPC_PORT)[1],
            server_settings.endpoint(chosen, server_settings.HTTP_ADDRESS),
        )
        workers = sum(deployment.max_replicas for deployment in deployments)
        environment = _environment(own, workers) if cluster is None else dict(os.environ)
        paths = by_name_and_version(deployments, lambda each: str(each.archive.path))

        folder = new_folder(_MAX_FOLDER_CHARS)
        try:
            ServerInfo(self.engine, chosen, {}, on_ray=paths).write(folder)
            _write_secret(folder / driver.CONFIG_FILE, pickle.dumps(config))
            if config.key:
                keys = json.dumps({"inference": {"key": config.key}})
                _write_secret(folder / KEY_FILE, keys.encode())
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

    @property
    def metrics_address(self) -> str:
        raise Error("each node of a Ray cluster serves its own metrics; see --metrics-export-port")

    def _has_loaded(self) -> bool:
        is_running = self._process.is_running()
        path = self._folder / driver.OUTCOME_FILE
        if is_running and not path.exists():
            return False
        outcome = json.loads(path.read_bytes()) if path.exists() else {}
        if "error" in outcome or not is_running:
            raise self._start_failure(outcome.get("error"))
        if head := outcome["host"]:  # the one node that is sure to have a proxy
            head = f"[{head}]" if ":" in head else head
            self.address = f"{head}:{self.address.rpartition(':')[2]}"
            self.http_address = self.http_address.replace("//0.0.0.0:", f"//{head}:")
        elif not self._links:
            self._publish_key()
        return self._answers_grpc()

    def _warm_up(self) -> None:
        """A frontend looks up a model's replicas during its first call to that model."""
        prober = Prober(self.address, key_file=self.key_file)
        with contextlib.closing(prober), contextlib.suppress(Timeout):
            for archive in filter(lambda archive: archive.signature, self._archives):
                prober.ask(archive.name, archive.version, PROBE_S)

    def _banner_lines(self) -> list[str]:
        return ["Ray's gRPC port listens on every interface, and has no TLS."]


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


def _write_secret(path: Path, data: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(data)


def _environment(settings: Settings, workers: int) -> dict[str, str]:
    """For a local Ray. Without the token, anyone who reached its ports could run code."""
    return {
        "OMP_NUM_THREADS": str(max(1, machine.usable_cores() // workers)),
        **os.environ,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Despite its name, this keeps Ray on loopback, and stops it looking for a public address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray's proxy reads a whole request before its key is checked, so limit the size there.
        "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE": str(
            min(max(settings.limits) + _ENVELOPE_BYTES, 2**31 - 1)
        ),
    }


def _check(options: Options, own: Settings) -> None:
    settings = options.settings
    cluster = options.ray_address
    if isinstance(options.key, os.PathLike):
        raise Error(
            f"Ray does not follow a key file; give the key itself, as key= or in {VARIABLE}"
        )
    if (bound := options.host or settings.get("grpc_inference_address")) not in (
        None,
        *_EVERY_INTERFACE,
    ):
        raise Error(
            f"grpc_inference_address cannot be {quoted(bound)} on Ray, whose gRPC port listens on "
            "every interface; restrict it with a firewall"
        )
    if str(settings.get(server_settings.HTTP_ADDRESS)).startswith("https:"):
        raise Error(
            "an inference_address with TLS does not carry over to Ray; put a proxy in front of Ray"
        )
    if cluster is None and not own.has_keys:
        raise Error(
            f"{KEYS_OFF} does not carry over to a local Ray, whose gRPC port listens on every "
            "interface: anyone on the network could call the models"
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
