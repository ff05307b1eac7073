"""The native server: its direct protocol, its queue, its workers and its guards."""

import pytest

from benchmarks.archiver import archive
from tensorferry import serve
from tests.native.helpers import MAX_REQUEST, Plain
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
def server(store, probe_with, probe_archive, tmp_path_factory):
    archives = [
        probe_archive,
        probe_with("strict", "{responseTimeout: 3}"),
        probe_with("short", "{jobQueueSize: 2}"),
        probe_with("batching", "{batchSize: 4}"),
        probe_with("delayed", "{batchSize: 4, maxBatchDelay: 300}"),
        probe_with("pair", "{minWorkers: 2, maxWorkers: 2}"),
        probe_with("twice", version="1.0"),
        probe_with("twice", version="2.0"),
        archive(store, "wrapping", TEST_HANDLERS / "wrapping.py"),
        Plain(tmp_path_factory.mktemp("plain"), "plain").archive,
    ]
    with serve(*archives, engine="native", settings={"max_request_size": MAX_REQUEST}) as running:
        yield running


@pytest.fixture(params=[None, False], ids=["shared memory", "socket"])
def client(request, server):
    with server.client(direct=True, shared_memory=request.param, retries=0) as connected:
        yield connected
