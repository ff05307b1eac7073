"""Triton's and KServe's own clients, unmodified, on the plain addresses."""

from pathlib import Path

import grpc
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2_grpc

from benchmarks.archiver import archive
from tensorferry import serve
from tests.paths import PROBE, TEST_HANDLERS
from tests.triton.helpers import KEY, MAX_REQUEST, Keyed, connect

HANDLERS = Path(__file__).with_name("handlers")


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    (store / "batched.yaml").write_text("batchSize: 4\n")
    return {
        "pair": archive(store, "pair", HANDLERS / "pair.py", config_file=store / "batched.yaml"),
        "count": archive(store, "count", HANDLERS / "count.py"),
        "total": archive(store, "total", HANDLERS / "total.py"),
        "probe": archive(store, "probe", PROBE, "1.0"),
        "newer": archive(store, "probe", PROBE, "2.0"),
        "picky": archive(store, "picky", TEST_HANDLERS / "picky.py"),
        "wrapping": archive(store, "wrapping", TEST_HANDLERS / "wrapping.py"),
        "stock": archive(store, "stock", TEST_HANDLERS / "counting.py"),
    }


@pytest.fixture(scope="package")
def server(archives):
    settings = {"max_request_size": MAX_REQUEST}
    with serve(*archives.values(), engine="native", key=KEY, settings=settings) as running:
        yield running


@pytest.fixture(params=[tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def triton(request):
    return request.param


@pytest.fixture
def client(server, triton):
    with connect(server, triton) as connected:
        yield connected


@pytest.fixture
def stub(server):
    """Triton's generated stubs, which can send what its client never does."""
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as plain:
        yield service_pb2_grpc.GRPCInferenceServiceStub(grpc.intercept_channel(plain, Keyed()))
