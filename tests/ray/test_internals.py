"""Each private name of Ray's that ray_internals.py uses. A failure names the one that has gone."""

import inspect

import pytest

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def test_a_replicas_context_has_its_deployment_config():
    from ray.serve._private.config import DeploymentConfig
    from ray.serve.context import ReplicaContext

    assert ReplicaContext.__annotations__["_deployment_config"] is DeploymentConfig
    assert {"max_ongoing_requests", "autoscaling_config"} <= DeploymentConfig.model_fields.keys()


def test_a_replica_opens_its_port_with_add_port_to_grpc_server():
    from ray.serve._private import replica

    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)


def test_the_dashboard_starts_with_start_api_server():
    from ray._private.node import Node

    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)


def test_the_global_client_reads_and_deploys_a_config():
    from ray.serve._private.client import ServeControllerClient
    from ray.serve.context import _get_global_client

    assert callable(_get_global_client)
    assert callable(ServeControllerClient.get_serve_details)
    assert callable(ServeControllerClient.deploy_apps)
