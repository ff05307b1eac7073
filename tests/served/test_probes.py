"""Probes of a handler that is not a TensorHandler, and keys, with and without `serve`."""

import contextlib
import shutil

import psutil
import pytest

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Client
from tests.paths import PROBE, ROOT
from tests.probing import assert_probes_fail_no_call, count, counting_archive, probe_in_every_way
from tests.served.helpers import health
from tests.stock_server import stock_server
from tests.strangers import port_of, stranger


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    store = tmp_path_factory.mktemp("stock")
    archives = [
        counting_archive(store),
        counting_archive(store, "picky"),
        archive(store, "probe", PROBE, config_file=store / "counting.yaml"),
        store / "net.mar",
    ]
    shutil.copy(ROOT / "tests" / "data" / "release-0.1" / "net.mar", store)
    with stock_server(*archives) as running:
        yield running


@pytest.fixture
def address(stock):
    return stock[0]


@contextlib.contextmanager
def suspended(pid):
    worker = psutil.Process(pid)
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def assert_a_hung_worker_is_noticed(address):
    with Client(address) as client:
        with suspended(count(client, 1)["pid"]):
            assert "no worker" in health("counting", "--address", address, "--timeout", "0.5")[1]
            with pytest.raises(tensorferry.Timeout, match="not ready within"):
                client.wait_ready("counting", 0.5)
        assert count(client, 2)["double"] == 4


@pytest.mark.parametrize("model", ["counting", "picky"])
def test_a_probe_fails_no_call_under_serve(server, model, engine):
    assert_probes_fail_no_call(server.address, model, engine)


@pytest.mark.engines("native", "ray")  # TorchServe's management API asks the handler itself
def test_a_probe_does_not_reach_the_handler_under_serve(server, client, engine):
    before = count(client, 1)["batches"]
    probe_in_every_way(server.address, "counting", engine)
    assert count(client, 1)["batches"] == before + 1


@pytest.mark.engines("torchserve")  # the native front's readiness waits for no worker
def test_a_hung_worker_is_noticed_under_serve(server):
    assert_a_hung_worker_is_noticed(server.address)


@pytest.mark.parametrize("model", ["counting", "picky"])
def test_a_probe_fails_no_call_on_stock_torchserve(address, model):
    assert_probes_fail_no_call(address, model)


def test_a_hung_worker_is_noticed_on_stock_torchserve(address):
    assert_a_hung_worker_is_noticed(address)


def test_a_tensor_handler_answers_on_stock_torchserve(address):
    with Client(address) as client:
        assert list(client.signature("probe").inputs) == ["action", "argument"]
        assert list(client.stream("probe", ("yield", [1, 2]))) == [1, 2]
        assert client.signature("net").inputs
        with pytest.raises(tensorferry.InferenceError, match="failed on a probe"):
            client.signature("picky")
        for model, version in [("absent", None), ("counting", "9"), ("a/b", None), ("", None)]:
            with pytest.raises(tensorferry.ModelNotFound):
                client.wait_ready(model, version=version)


@pytest.mark.parametrize("is_found", [True, False], ids=["on this host", "as on another"])
def test_requiring_the_direct_protocol_of_stock_torchserve_says_what_to_do(
    address, monkeypatch, is_found
):
    if not is_found:
        monkeypatch.setattr("tensorferry.client.direct.dialer.torchserve_at", lambda _: None)
    advice = "is not a native server.*tensorferry serve --ts-config config.properties"
    with (
        Client(address, direct=True) as client,
        pytest.raises(tensorferry.Unavailable, match=advice),
    ):
        client.predict("probe", ("echo", 1))
    with Client(address, retries=0) as client:
        assert client.predict("probe", ("echo", 1)) == 1


def test_stock_torchserves_key_goes_only_where_it_listens(address):
    port = port_of(address)
    with stranger("[::1]", port) as (beside, keys), stranger("127.0.0.1") as (elsewhere, more):
        with Client(f"localhost:{port}") as client:
            assert count(client, 2)["double"] == 4
        assert keys == []
        for other in (beside, elsewhere):
            with Client(other) as client, pytest.raises(tensorferry.Unauthorized):
                count(client, 2)
    assert set(keys) == set(more) == {None}
