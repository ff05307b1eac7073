"""A local Ray keeps to itself, and has the native server's metrics, health routes and ids."""

import ipaddress
import json
import socket

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http

import tensorferry
from tensorferry.engines.ray import link
from tensorferry.protocol import frames
from tests.ray.conftest import KEY, attempts_to_leave
from tests.served.helpers import busy, counters, eventually, health, http, samples, worker_pid

pytestmark = pytest.mark.ray


def listeners(server):
    tree = psutil.Process(server._process.pid).children(recursive=True)
    found = {}
    for process in filter(psutil.Process.is_running, tree):
        for each in process.net_connections():
            if each.status == "LISTEN":
                found[each.laddr.port] = ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
    return found


def test_it_listens_only_on_loopback(ray):
    hosts = listeners(ray)
    assert int(ray.address.rpartition(":")[2]) in hosts
    assert {port: host for port, host in hosts.items() if not host.is_loopback} == {}


def test_it_contacts_nobody(attempts_before_ray, ray, client):
    assert client.predict("probe", ("echo", 1)) == 1
    assert attempts_to_leave() == attempts_before_ray


def test_a_replica_takes_no_call_without_its_secret(client):
    worker = worker_pid(client)
    own = [c for c in psutil.Process(worker).net_connections() if c.status == "LISTEN"]
    [address] = [each.laddr for each in own if each.family == socket.AF_INET]
    for start in (frames.head(link.CALL, 32) + bytes(32), frames.head(link.CALL, 2**40)):
        with socket.create_connection(address, 20) as connection:
            connection.sendall(start)
            assert connection.recv(1) == b""
    assert worker_pid(client) == worker


def test_metrics_count_each_protocol(ray, client):
    def timed():
        found = samples(ray, "tensorferry_request_seconds_count")
        return {s.labels["Path"]: s.value for s in found if s.labels["ModelName"] == "probe"}

    before, timed_before = counters(ray, "probe"), timed()
    client.predict("probe", ("echo", 1))
    with ray.client(direct=False) as by_grpc, pytest.raises(tensorferry.InvalidInput):
        by_grpc.predict("probe", ("refuse", "no luck"))
    http(f"{ray.http_address}/predictions/probe", KEY, tensorferry.encode(("echo", 1)))
    added = counters(ray, "probe") - before
    assert (added["requests", "answered"], added["errors", "InvalidInput"]) == (2, 1)
    assert added["seconds", "forward"] > 0
    paths = ("direct", "grpc", "http")
    assert [timed()[path] - timed_before.get(path, 0) for path in paths] == [1, 1, 1]
    assert samples(ray, "PredictionTime")  # which the handler records


def test_gauges_show_the_load(ray, client, tmp_path):
    def gauge(name, **labels):
        wanted = {"ModelName": "probe", **labels}.items()
        return [s.value for s in samples(ray, f"tensorferry_{name}") if wanted <= s.labels.items()]

    with busy(client, tmp_path):
        assert (gauge("workers", State="busy"), gauge("running_requests")) == ([1], [1])
    assert (gauge("workers", State="idle"), gauge("running_requests")) == ([1], [0])


def test_health_routes_need_no_key(ray):
    paths = "health/live", "health/ready", "models/probe/ready", "models/absent/ready"
    assert [http(f"{ray.http_address}/v2/{path}", "")[0] for path in paths] == [200, 200, 200, 404]
    assert health("--address", ray.address)[0] == 0


def test_a_request_id_reaches_the_reply_and_the_log(ray, client):
    with pytest.raises(tensorferry.InvalidInput) as failure:
        client.predict("probe", ("refuse", "no luck"), request_id="order-771")
    assert failure.value.request_id == "order-771"
    assert eventually(lambda: "failed call request_id=order-771 model=probe" in ray.log())
    url = f"{ray.http_address}/predictions/absent"
    _, headers, body = http(url, KEY, b"x", **{"X-Request-Id": "order-772"})
    assert headers.get_all("x-request-id") == [json.loads(body)["request_id"]] == ["order-772"]


def test_tritons_clients_get_the_same_answer_as_ours(ray, client):
    headers = {"authorization": f"Bearer {KEY}"}
    texts = np.array(["The ferry leaves at seven."], object)
    expected = client.predict("embed", texts.tolist())
    places = {tritonclient.grpc: ray.address, tritonclient.http: ray.http_address[len("http://") :]}
    for library, address in places.items():
        with library.InferenceServerClient(address) as triton:
            given = library.InferInput("texts", [1], "BYTES").set_data_from_numpy(texts)
            assert triton.is_model_ready("embed")
            reply = triton.infer("embed", [given], headers=headers)
            np.testing.assert_allclose(reply.as_numpy("tensor"), expected, atol=1e-6)


def test_the_openapi_document_has_a_models_signature(ray):
    document = json.loads(http(f"{ray.http_address}/openapi.json", KEY)[2])
    assert "truncate" in json.dumps(document["paths"]["/predictions/embed"])


def test_it_follows_the_operators_key_file(ray, key_file):
    def takes(key):
        return http(f"{ray.http_address}/ping", key)[0] == 200

    assert takes(KEY)
    try:
        key_file.write_text("another-key")
        assert (takes("another-key"), takes(KEY)) == (True, False)
    finally:
        key_file.write_text(KEY)
        assert takes(KEY)
