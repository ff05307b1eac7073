"""TorchServe's gRPC service, through its generated stubs."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tensorferry import decode, encode
from tensorferry.protocol import service
from tensorferry.wire.encoder import Message
from tests.served.helpers import http

NO_KEY = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


@pytest.fixture
def metadata(token):
    return [("authorization", f"Bearer {token}")]


@pytest.mark.parametrize("method", ["Predictions", "StreamPredictions"])
@pytest.mark.parametrize(
    ("call", "code", "text"),
    [
        ({"model": "probe", "key": "wrong"}, "PERMISSION_DENIED", NO_KEY),
        ({"model": "absent", "key": None}, "PERMISSION_DENIED", NO_KEY),
        ({"model": "absent"}, "INTERNAL", "Model not found: absent"),
        ({"model": ""}, "INTERNAL", "Parameter model_name is required."),
        (
            {"model": "probe", "version": "3.0"},
            "INTERNAL",
            "Model version: 3.0 does not exist for model: probe",
        ),
    ],
    ids=["wrong key", "no key", "model", "no name", "version"],
)
def test_statuses(rpc, method, call, code, text):
    assert rpc(method, **call) == (code, text)


def test_ping(channel, generated, metadata):
    ping = generated[1].InferenceAPIsServiceStub(channel).Ping
    empty = generated[1].google_dot_protobuf_dot_empty__pb2.Empty()
    assert json.loads(ping(empty, metadata=metadata, timeout=30).health) == {"status": "Healthy"}
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        ping(empty, timeout=30)


def test_calls_of_every_protocol_share_a_batch(server, token, client, rpc):
    request = encode(("status",))
    url = f"{server.http_address}/predictions/batched"
    calls = [
        lambda: decode(rpc("Predictions", "batched", data=request)[0]),
        lambda: decode(rpc("StreamPredictions", "batched", data=request)[0]),
        lambda: decode(http(url, token, request)[2]),
        lambda: client.predict("batched", fields={"data": request}),
    ]
    if server.engine == "native":  # the direct protocol, which asks nothing first
        calls[-1] = lambda: client.predict("batched", ("status",))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: call()["batch"], calls)) == [4] * 4


@pytest.mark.engines("native", "ray")
def test_what_is_no_request_is_refused_by_name(channel, metadata, engine):
    predictions = channel.unary_unary(f"/{service.NAME}/Predictions")
    with pytest.raises(grpc.RpcError, match="not a PredictionsRequest") as caught:
        predictions(b"\x0a\x7f", metadata=metadata, timeout=30)
    assert ("tensorferry-engine", engine) in caught.value.trailing_metadata()


@pytest.mark.engines("native", "ray")  # TorchServe would lose the worker
def test_a_stream_that_is_asked_of_predictions_costs_no_worker(rpc, same_worker):
    options = {"accept": 2**20, "stream": True, "values": True}
    status = rpc("Predictions", "probe", data=Message(("endless", 0.02), options).to_bytes())
    assert status == ("INVALID_ARGUMENT", "this handler streams its reply; call StreamPredictions")


@pytest.mark.engines("native", "ray")
def test_stream_predictions_2_is_refused(channel, generated, metadata, engine, same_worker):
    messages, services = generated
    request = messages.PredictionsRequest(model_name="probe", input={"data": encode(("status",))})
    stub = services.InferenceAPIsServiceStub(channel)
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED") as caught:
        list(stub.StreamPredictions2(iter([request]), metadata=metadata, timeout=30))
    assert engine == "ray" or 'engine="torchserve"' in caught.value.details()
