"""The direct path, on real TorchServe."""

import pytest

from benchmarks.archiver import archive
from benchmarks.timing import DIRECT_PORTS
from tensorferry import serve
from tests.paths import PROBE, TEST_HANDLERS


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def probe_with(store):
    def make(name, config="{}", version="1.0"):
        (store / f"{name}.yaml").write_text(config)
        return archive(store, name, PROBE, version, config_file=store / f"{name}.yaml")

    return make


@pytest.fixture(scope="package")
def probe_archive(probe_with):
    return probe_with("probe")


@pytest.fixture(scope="package")
def server(store, probe_with, probe_archive):
    archives = [
        probe_archive,
        probe_with("strict", "{responseTimeout: 2, jobQueueSize: 2}"),
        probe_with("delayed", "{batchSize: 4, maxBatchDelay: 300}"),
        probe_with("pair", "{minWorkers: 2, maxWorkers: 2}"),
        probe_with("twice", version="1.0"),
        probe_with("twice", version="2.0"),
        archive(store, "wrapping", TEST_HANDLERS / "wrapping.py"),
    ]
    settings = {"max_request_size": 50 * 2**20}
    with serve(*archives, direct_ports=DIRECT_PORTS, settings=settings) as running:
        yield running


@pytest.fixture(params=[None, False], ids=["Unix socket", "TCP"])
def client(request, server):
    with server.client(direct=True, shared_memory=request.param, retries=0) as connected:
        yield connected
