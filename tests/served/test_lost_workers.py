"""The ways in which stock TorchServe loses a worker for good, and how we keep clear of them."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tensorferry.wire.encoder import Message
from tests.handler.asking import outcome
from tests.paths import PROBE, TEST_HANDLERS
from tests.served.helpers import eventually, health, http, key_of, spied, worker_pid

pytestmark = [pytest.mark.torchserve, pytest.mark.engines("torchserve")]


def test_a_unary_call_never_gets_an_intermediate_reply(stock_call, same_worker):
    for request in [("yield", [1, 2]), ("zeros", 9_000_000)]:
        for options in ({}, {"values": True}, {"values": True, "accept": 2**30}):
            data = Message(request, options).to_bytes()
            assert not isinstance(
                outcome(stock_call("Predictions", "probe", data=data).prediction), Exception
            )


@pytest.mark.parametrize(
    "data", [tensorferry.encode(("yield", [1])), tensorferry.encode(("raise", "x")), b"?"]
)
def test_a_stream_behind_a_unary_call_gets_its_final_header(client, stock_call, data):
    with ThreadPoolExecutor(4) as pool:
        unary = pool.submit(client.predict, "batched", ("status",))
        time.sleep(0.2)
        streams = [
            pool.submit(lambda: list(stock_call("StreamPredictions", "batched", data=data)))
            for _ in range(3)
        ]
        assert [len(stream.result()) for stream in streams] == [1, 1, 1]
        assert set(pool.map(worker_pid, [client] * 4, ["batched"] * 4)) == {unary.result()["pid"]}


def test_the_client_uses_neither_describe_nor_stream_predictions_2(server, monkeypatch):
    methods = set()
    make_channel = grpc.insecure_channel

    class Noting:
        def __init__(self, *arguments):
            self.channel = make_channel(*arguments)

        def __getattr__(self, kind):
            return lambda *name: (methods.update(name), getattr(self.channel, kind)(*name))[1]

    monkeypatch.setattr(grpc, "insecure_channel", Noting)
    with server.client() as client:
        client.wait_ready("probe")
        client.signature("probe")
        list(client.stream("probe", ("yield", [1])))
    assert {name.rpartition("/")[2] for name in methods} == {"Predictions", "StreamPredictions"}


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A server whose workers the tests may ruin."""
    store = tmp_path_factory.mktemp("fragile")
    (store / "hasty.yaml").write_text("responseTimeout: 1\n")
    archives = [
        archive(store, "probe", PROBE, config_file=store / "hasty.yaml"),
        archive(store, "decoding", TEST_HANDLERS / "decoding.py"),
    ]
    with tensorferry.serve(
        *archives, engine="torchserve", settings={"max_response_size": 10**6}
    ) as running:
        yield running


def test_a_worker_that_runs_past_its_response_timeout(fragile):
    with fragile.client(retries=0) as client:
        with pytest.raises(tensorferry.Unavailable, match="responseTimeout"):
            client.predict("probe", ("sleep", 3))
        assert client.predict("probe", ("echo", 1)) == 1


def test_another_handlers_reply_over_the_limit(fragile):
    with fragile.client(retries=0) as client:
        with pytest.raises(tensorferry.Unavailable, match="max_response_size"):
            client.predict("decoding", torch.zeros(10**6))
        assert client.predict("decoding", 1)[0] == 1


def test_health_catches_a_dead_worker_that_torchserve_calls_ready(fragile, generated):
    messages, services = generated
    lie = Message(("zeros", 2_000_000), {"accept": 2**30, "stream": True}).to_bytes()
    with grpc.insecure_channel(fragile.address) as channel, contextlib.suppress(grpc.RpcError):
        services.InferenceAPIsServiceStub(channel).Predictions(
            messages.PredictionsRequest(model_name="probe", input={"data": lie}),
            metadata=[("authorization", f"Bearer {key_of(fragile)}")],
            timeout=5,
        )
    status, said = health("probe", "--address", fragile.address, "--timeout", "8")
    assert (status, "no worker" in said) == (1, True)
    describe = f"{fragile.management_address}/models/probe"
    assert b'"READY"' in http(describe, key_of(fragile, "management"))[2]
    assert b"Healthy" in http(f"{fragile.http_address}/ping", key_of(fragile))[2]


def test_a_model_with_no_workers_is_tried_again_until_it_has_one(fragile):
    scale = f"{fragile.management_address}/models/decoding?min_worker="
    key = key_of(fragile, "management")
    assert http(f"{scale}0&synchronous=true", key, method="PUT")[0] == 200
    with spied(fragile.client(retries=50)) as client, ThreadPoolExecutor(1) as pool:
        with pytest.raises(tensorferry.Unavailable, match=r"has no workers.*tried \d times"):
            client.predict("decoding", 1, timeout=1)
        client.rpcs.clear()
        call = pool.submit(client.predict, "decoding", 1)
        assert eventually(lambda: len(client.rpcs) > 1)
        http(f"{scale}1", key, method="PUT")
        assert call.result()[0] == 1
