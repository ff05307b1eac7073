"""State for each caller: in this process, and on a real server of each engine."""

import pytest

import tensorferry
from tests.sessions.helpers import archive_of


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def archives(store):
    declared = "{batchSize: 4, maxBatchDelay: 20, tensorferry: {state: {h: next}}}"
    return {
        "cell": archive_of(store, "cell", declared),
        "listener": archive_of(store, "listener"),
        "log": archive_of(store, "log", "{batchSize: 2, maxBatchDelay: 1}"),
    }


@pytest.fixture(scope="package")
def server(archives, engine):
    with tensorferry.serve(*archives.values(), engine=engine, workers=1) as running:
        yield running


@pytest.fixture
def client(server, direct):
    with server.client(direct=direct, timeout=120) as connected:
        yield connected
