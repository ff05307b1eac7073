"""`serve`, which starts a server on either engine and waits until it is ready."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorferry.errors import Error, quoted
from tensorferry.files.mar import ArchiveFacts
from tensorferry.server import settings as server_settings
from tensorferry.server import store
from tensorferry.server.archives import find_archives, prepare_environment
from tensorferry.server.base import PathLike, Server
from tensorferry.server.ray.server import RayServer
from tensorferry.server.torchserve.server import TorchServeServer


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
    engine: str = "torchserve",
    ray_address: str | None = None,
) -> Server:
    """Start a server on free ports, and return once every worker has loaded.

    Each of `archives` is a .mar or a folder of them. `workers` and `batch_size` override
    every archive's own. `port` is the gRPC port, and `settings` override config.properties. If a
    model cannot load, this raises with the worker's own error.

    A call that names no version gets a model's highest, or the one in `default_versions`.

    With `direct`, callers on this host go straight to the workers. For callers on other hosts to
    do so, give `direct_ports`, such as "7100-7115": each worker listens on one.

    The archives' requirements are checked first. With `install_requirements`, pip installs those
    that are unmet, in this environment.

    The `engine` is "torchserve" or "ray". The latter starts a local Ray, or joins the cluster at
    `ray_address`.
    """
    server = start(
        find_archives(archives),
        overrides(port, settings),
        engine=engine,
        ray_address=ray_address,
        install=install_requirements,
        sizes=store.choices(workers, batch_size),
        default_versions=default_versions,
        shared_memory=shared_memory,
        direct=direct,
        direct_ports=direct_ports,
    )
    server._await_models(timeout)
    return server


def start(
    archives: Sequence[ArchiveFacts],
    settings: Mapping[str, object],
    *,
    engine: str,
    ray_address: str | None,
    install: bool,
    **options: Any,
) -> Server:
    """Start a server, without waiting for its models to load."""
    if engine == "ray":
        return RayServer(archives, settings, cluster=ray_address, install=install, **options)
    if engine != "torchserve":
        raise Error(f'expected the engine to be "torchserve" or "ray", got {quoted(engine)}')
    if ray_address is not None:
        raise Error('the address of a Ray cluster can be used only with engine="ray"')
    prepare_environment(archives, settings, install=install)
    return TorchServeServer(archives, settings, **options)


def overrides(port: int | None, settings: Mapping[str, object] | None) -> dict[str, object]:
    return {**(settings or {}), **({} if port is None else {server_settings.GRPC_PORT: port})}
