"""What the native server tells a balancer. None of it needs a key."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

import tensorferry
from benchmarks.archiver import archive
from tests.served.helpers import busy, eventually, health, http, key_of

pytestmark = pytest.mark.engines("native")

SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3

# On the wire, these wrappers are the same as the health service's own messages.
CODECS = StringValue.SerializeToString, Int32Value.FromString

WAITS_TO_LOAD = """
import pathlib, time

def handle(data, context):
    while not pathlib.Path({go!r}).exists():
        time.sleep(0.02)
    return data and ["loaded"]
"""


def check(channel, name=""):
    method = channel.unary_unary("/grpc.health.v1.Health/Check", *CODECS)
    return method(StringValue(value=name), timeout=30).value


def watch(channel, name=""):
    method = channel.unary_stream("/grpc.health.v1.Health/Watch", *CODECS)
    return (reply.value for reply in method(StringValue(value=name), timeout=60))


def status_of(server, path):
    return http(f"{server.http_address}/v2/{path}", "")[0]


def test_it_answers_while_the_worker_is_busy(server, client, tmp_path):
    paths = "health/live", "health/ready", "models/probe/ready", "models/probe/versions/1.0/ready"
    with busy(client, tmp_path), grpc.insecure_channel(server.address) as channel:
        for address in (server.http_address, f"http://{server.address}", server.metrics_address):
            assert [http(f"{address}/v2/{path}", "")[0] for path in paths] == [200] * 4
        for name in ("", "probe", "org.pytorch.serve.grpc.inference.InferenceAPIsService"):
            assert check(channel, name) == next(watch(channel, name)) == SERVING
        assert health("probe", "--address", server.address) == (0, "probe is healthy\n")
        assert health("--address", server.address) == (0, "the server is healthy\n")


def test_an_unknown_model(server):
    assert status_of(server, "models/absent/ready") == 404
    assert status_of(server, "models/probe/versions/9/ready") == 404
    with grpc.insecure_channel(server.address) as channel:
        assert next(watch(channel, "absent")) == SERVICE_UNKNOWN
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(channel, "absent")


def test_only_so_many_watches_stay_open(server):
    with grpc.insecure_channel(server.address) as channel:
        watches = [watch(channel) for _ in range(256)]
        assert {next(each) for each in watches} == {SERVING}
        assert list(watch(channel)) == [SERVING]


def test_it_follows_a_model_and_the_server_to_their_ends(tmp_path, engine):
    go = tmp_path / "go"
    go.touch()
    (tmp_path / "slow.py").write_text(WAITS_TO_LOAD.format(go=str(go)))
    with (
        tensorferry.serve(archive(tmp_path, "slow", tmp_path / "slow.py"), engine=engine) as server,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        model, whole = watch(channel, "slow"), watch(channel)
        assert next(model) == next(whole) == SERVING
        # A server with one model needs no name, as SageMaker expects.
        assert http(f"{server.http_address}/invocations", key_of(server), b"")[2] == b"loaded"

        url = f"{server.management_address}/models/slow"
        key = key_of(server, "management")
        assert http(f"{url}?min_worker=0&synchronous=true", key, method="PUT")[0] == 200
        assert next(model) == NOT_SERVING
        go.unlink()
        try:
            scaling = pool.submit(server.scale, "slow", 1)
            assert eventually(lambda: json.loads(http(url, key)[2])[0]["workers"])
            assert status_of(server, "models/slow/ready") == 503
            assert check(channel, "slow") == NOT_SERVING
        finally:
            go.touch()
        scaling.result()
        assert (next(model), status_of(server, "models/slow/ready")) == (SERVING, 200)

        stopping = pool.submit(server.stop)
        assert list(whole) == list(model) == [NOT_SERVING]
        assert (status_of(server, "health/ready"), status_of(server, "health/live")) == (503, 200)
        stopping.result()
