"""Ray's private names, for what it has no setting. tests/ray/test_internals.py checks each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import ray._private.node
import ray.serve._private.replica
import ray.serve.context
from ray import serve
from ray.serve.schema import ServeDeploySchema


class Options(NamedTuple):
    """A deployment's, with the overrides in the user's Serve config."""

    max_ongoing_requests: int
    follows_load: bool


def own_options() -> Options:
    """Call it in a replica."""
    config = serve.get_replica_context()._deployment_config
    return Options(config.max_ongoing_requests, config.autoscaling_config is not None)


def rebuild_with(application: str, args: Mapping[str, Any]) -> None:
    """Do what `serve deploy` would, with these added to the `args` in the user's Serve config.

    Does nothing to an application that came from no such config.
    """
    client = ray.serve.context._get_global_client()
    details = client.get_serve_details()
    applications = details["applications"]
    configs = {name: each.get("deployed_app_config") for name, each in applications.items()}
    if not (own := configs.get(application)) or args.items() <= own["args"].items():
        return
    own["args"] |= args
    config = ServeDeploySchema(
        applications=list(filter(None, configs.values())),
        target_capacity=details.get("target_capacity"),
    )
    client.deploy_apps(config)


def keep_replica_on_loopback() -> None:
    """Call it in a replica's constructor. Ray next opens a gRPC port there, on every interface."""
    add_port = ray.serve._private.replica.add_port_to_grpc_server

    def add_port_on_loopback(server: Any, address: str) -> Any:
        return add_port(server, address.replace("[::]", "127.0.0.1"))

    ray.serve._private.replica.add_port_to_grpc_server = add_port_on_loopback


def start_no_dashboard() -> None:
    """Call it before `ray.init`.

    Even with the dashboard and usage reports off, Ray starts the dashboard's process, whose one
    job is then to ask the clouds' metadata addresses which cloud this is.
    """
    node = ray._private.node.Node
    assert callable(node.start_api_server)
    node.start_api_server = lambda *_, **__: None
