"""Builds the Ray Serve application: one frontend, and a deployment for each archive."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorferry import packages
from tensorferry.engines import store
from tensorferry.engines.archives import find_archives, prepare_environment
from tensorferry.engines.ray.settings import (
    KEYS_OFF,
    Cluster,
    Deployment,
    Settings,
    by_name_and_version,
    options_for,
    plan,
)
from tensorferry.errors import Error, listed, quoted, suggestion
from tensorferry.front.keys import read_key

FRONTEND = "_frontend"  # no model's name can start like this

_ARGUMENTS = ("archives", "key_file", "workers", "batch_size", "default_versions", "settings")
_MAX_CALLS = 10_000  # per frontend. In practice, each model's own queue is the limit


def require_ray() -> None:
    if not packages.is_installed("ray"):
        advice = 'run `pip install ".[ray]"` in the repository, with Python 3.10 or later'
        raise packages.missing("ray", 'engine="ray"', advice)


def ray_application(args: Mapping[str, Any]) -> Any:
    """The application builder for `serve deploy` and KubeRay: `tensorferry:ray_application`.

    `args` has `archives` and `key_file`, as paths on the head node. It may have `workers`,
    `batch_size`, `default_versions` and `settings`, which mean what they do for `serve`.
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
    return bind(*on_head(_read_arguments, args), is_local=False)


def bind(deployments: Sequence[Deployment], key_digest: bytes | None, *, is_local: bool) -> Any:
    """The application, for archives that the head node already has."""
    import ray
    from ray import serve

    from tensorferry.engines.ray.frontend import Frontend
    from tensorferry.engines.ray.replica import Replica

    cluster = Cluster(int(ray.cluster_resources().get("GPU", 0)), is_local)
    quiet = {"logging_config": {"enable_access_log": False}}

    def replicas_of(each: Deployment) -> Any:
        options = options_for(each, deployments, cluster) | quiet
        return serve.deployment(Replica, **options).bind(each.model)

    models = by_name_and_version(deployments, replicas_of)
    options = {
        "name": FRONTEND,
        "num_replicas": 1 if is_local else 2,
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": _MAX_CALLS,
        "max_surge_percent": 50,
        "graceful_shutdown_timeout_s": max(each.model.response_timeout for each in deployments),
        **quiet,
    }
    frontend: Any = serve.deployment(Frontend, **options)
    return frontend.bind(models, key_digest, deployments[0].model.limits)


def _read_arguments(args: Mapping[str, Any]) -> tuple[list[Deployment], bytes | None]:
    """Runs on the head node, where the user's files are."""
    from tensorferry.engines.ray.archives import send
    from tensorferry.engines.ray.frontend import digest_of

    for name in ("settings", "default_versions"):
        if not isinstance(args.get(name) or {}, Mapping):
            raise Error(f"expected {name} to be a mapping, got {quoted(args[name])}")
    settings = Settings.of(args.get("settings") or {})
    key_file = args.get("key_file")
    if bool(key_file) != settings.has_keys:
        raise Error(f"give either key_file, or {KEYS_OFF}: true under settings")
    places = args.get("archives") or []
    archives = find_archives([places] if isinstance(places, (str, os.PathLike)) else places)
    sizes = store.choices(args.get("workers"), args.get("batch_size"))
    deployments = plan(archives, settings, sizes, args.get("default_versions") or {})
    prepare_environment(archives, {}, install=False)
    key_digest = digest_of(read_key(Path(key_file)).encode()) if key_file else None
    for archive in archives:
        send(archive)
    return deployments, key_digest
