import json
from pathlib import Path

import pytest

from benchmarks.archiver import archive
from tests.following.collector import Collector
from tests.following.helpers import serve_with
from tests.paths import PROBE, TEST_HANDLERS


@pytest.fixture(scope="package")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("following") / "gate"


@pytest.fixture(scope="package")
def archives(gate):
    config = gate.with_name("config.yaml")
    config.write_text(json.dumps({"gate": str(gate), "batchSize": 4, "jobQueueSize": 4}))
    here = Path(__file__).parent
    handlers = {"named": here / "handler.py", "stock": here / "stock.py", "probe": PROBE}
    made = {
        name: archive(gate.parent, name, handler, config_file=config)
        for name, handler in handlers.items()
    }
    config.write_text("tensorferry: {uses: [probe]}")
    calling = archive(gate.parent, "calling", TEST_HANDLERS / "calling.py", config_file=config)
    return {**made, "calling": calling}


@pytest.fixture(scope="package")
def collector():
    made = Collector()
    yield made
    made.close()


@pytest.fixture(scope="package")
def server(archives, collector):
    """Makes traces and logs JSON. No call is slow, however loaded the machine."""
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_endpoint,
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "TENSORFERRY_SLOW_SECONDS": "inf",
        "no_proxy": "*",
    }
    with serve_with(variables, *archives.values(), log_format="json") as running:
        yield running


@pytest.fixture(params=["direct", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def client(server, protocol):
    with server.client(direct=protocol == "direct", retries=0) as connected:
        yield connected


@pytest.fixture
def own_id(request):
    return request.node.name
