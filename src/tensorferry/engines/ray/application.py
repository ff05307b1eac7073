"""Builds the Ray Serve application: `_frontend`, and a deployment for each archive."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry import packages
from tensorferry.engines import store
from tensorferry.engines.archives import find_archives, prepare_environment
from tensorferry.engines.native import config as native
from tensorferry.engines.ray.keys import digest_of
from tensorferry.engines.ray.settings import (
    KEYS_OFF,
    Cluster,
    Deployment,
    Settings,
    options_for,
    plan,
    wants_more_gpus,
)
from tensorferry.engines.ray.table import FRONTEND, Route, Table
from tensorferry.errors import Error, listed, quoted, suggestion
from tensorferry.front.keys import read_key
from tensorferry.protocol import keys

_ARGUMENTS = (
    "archives",
    "key_file",
    "workers",
    "batch_size",
    "default_versions",
    "settings",
    "gpus",
)
_MAX_CALLS = 10_000  # per frontend. In practice, each model's own queue is the limit


class Order(NamedTuple):
    """What to serve."""

    deployments: list[Deployment]
    config: native.Config  # of the fronts
    key_digest: bytes | None
    has_ports: bool = True
    is_local: bool = False
    is_from_head: bool = False  # the archives' paths are the head node's
    gpus: int = 0  # to plan for, if the cluster has fewer just now


def require_ray() -> None:
    if not packages.is_installed("ray"):
        advice = 'run `pip install ".[ray]"` in the repository, with Python 3.10 or later'
        raise packages.missing("ray", 'engine="ray"', advice)


def ray_application(args: Mapping[str, Any]) -> Any:
    """The application builder for `serve deploy` and KubeRay: `tensorferry:ray_application`.

    `args` has `archives` and `key_file`, as paths on the head node. It may have `workers`,
    `batch_size`, `default_versions` and `settings`, which mean what they do for `serve`. It plans
    for `gpus` GPUs, if the cluster has fewer.
    """
    require_ray()
    import ray

    from tensorferry.engines.ray.archives import on_head

    for name in args:
        if name not in _ARGUMENTS:
            hint = suggestion(name, _ARGUMENTS)
            raise Error(f"there is no argument {quoted(name)}{hint}, only {listed(_ARGUMENTS)}")
    if not ray.is_initialized():
        raise Error(
            "ray_application needs a connection to Ray, to send the archives to the cluster; "
            "use `serve deploy`, or call ray.init first"
        )
    return bind(on_head(_read_arguments, args))[0]


def bind(order: Order) -> tuple[Any, Table]:
    """The application, for archives that the head node already has."""
    from ray import serve

    from tensorferry.engines.ray import gpus
    from tensorferry.engines.ray.frontend import Frontend
    from tensorferry.engines.ray.replica import Replica

    deployments = order.deployments
    cluster = Cluster(max(gpus.count(), order.gpus), order.is_local)
    quiet = {"logging_config": {"enable_access_log": False}}

    def replicas_of(each: Deployment) -> Any:
        options = options_for(each, deployments, cluster) | quiet
        source = str(each.archive.path.absolute()) if order.is_from_head else ""
        return serve.deployment(Replica, **options).bind(each.model, source, order.is_local)

    table = Table(
        time.time(),
        [_route_to(each, order.config) for each in deployments],
        order.config,
        order.key_digest,
        order.has_ports,
        order.is_local,
        cluster.gpus if wants_more_gpus(deployments, cluster) else None,
    )
    options = {
        "name": FRONTEND,
        "num_replicas": 1 if order.is_local else 2,
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": _MAX_CALLS,
        "max_surge_percent": 50,
        "max_constructor_retry_count": 1 if order.is_local else 3,
        "graceful_shutdown_timeout_s": max(each.model.response_timeout for each in deployments),
        **quiet,
    }
    frontend: Any = serve.deployment(Frontend, **options)
    return frontend.bind(table, {each.name: replicas_of(each) for each in deployments}), table


def _route_to(each: Deployment, config: native.Config) -> Route:
    usual = native.plan(each.archive, config, {})
    return Route(each.name, usual._replace(model=each.model), each.is_default)


def _read_arguments(args: Mapping[str, Any]) -> Order:
    """Runs on the head node, where the user's files are."""
    from tensorferry.engines.ray.archives import send

    for name in ("settings", "default_versions"):
        if not isinstance(args.get(name) or {}, Mapping):
            raise Error(f"expected {name} to be a mapping, got {quoted(args[name])}")
    settings = Settings.of(args.get("settings") or {})
    key = _key_for(settings, args.get("key_file"))
    if type(gpus := args.get("gpus", 0)) is not int or gpus < 0:
        raise Error(f"expected gpus to be 0 or more, got {quoted(gpus)}")
    places = args.get("archives") or []
    archives = find_archives([places] if isinstance(places, (str, os.PathLike)) else places)
    sizes = store.choices(args.get("workers"), args.get("batch_size"))
    deployments = plan(archives, settings, sizes, args.get("default_versions") or {})
    prepare_environment(archives, {}, install=False)
    config = settings.for_front()
    for archive in archives:
        send(archive)
    key_digest = digest_of(key.encode()) if key else None
    has_ports = bool(settings.listeners)
    return Order(deployments, config, key_digest, has_ports, is_from_head=True, gpus=gpus)


def _key_for(settings: Settings, key_file: str | None) -> str | None:
    if not settings.has_keys and not key_file:
        return None
    if settings.has_keys and key_file:
        return read_key(Path(key_file))
    if settings.has_keys and os.environ.get(keys.VARIABLE):
        return keys.checked_key(os.environ[keys.VARIABLE])
    raise Error(
        f"give either key_file, or {KEYS_OFF}: true under settings, or set {keys.VARIABLE} on the "
        "head node"
    )
