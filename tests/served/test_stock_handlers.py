"""A handler that knows nothing of tensorferry gets on every engine what TorchServe gives it."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import pytest
import torch

import tensorferry
from demo.pose import network
from tests.served.helpers import curl, eventually, http, samples

JSON, BINARY = "application/json", "application/octet-stream"

# TorchServe would lose the worker, or garble the reply.
not_on_torchserve = pytest.mark.engines("native", "ray")


@pytest.fixture
def same_stock_worker(rpc):
    [before] = rpc("Predictions", "stock", action=b"pid")
    yield
    assert rpc("Predictions", "stock", action=b"pid") == [before]


def act(server, token, action):
    return http(f"{server.http_address}/predictions/stock", token, b"", **{"X-Action": action})


def by_curl(server, path, action, *arguments):
    status, _, body = curl(server, path, "-H", f"X-Action: {action}", *arguments)
    assert status == 200, body
    return json.loads(body)


def as_bytes(data, content_type=""):
    return [repr(bytearray(data)), {"content-type": content_type}]


def test_basehandler_loads_and_runs_the_model(rpc):
    x = torch.rand(1, 3, 32, 32)
    [reply] = rpc("Predictions", "stock", action=b"model", data=x.numpy().tobytes())
    torch.testing.assert_close(torch.tensor(json.loads(reply)), network()(x))


def test_a_returned_tensor_is_saved_by_torch(rpc):
    [reply] = rpc("Predictions", "stock", action=b"tensor")
    assert torch.load(io.BytesIO(reply), weights_only=True).tolist() == [0, 1, 2]


def test_the_fields_of_a_grpc_call(rpc):
    [reply] = rpc("Predictions", "stock", action=b"fields", a=b"{}", **{"": b"\xff"})
    assert json.loads(reply) == {"": as_bytes(b"\xff"), "a": as_bytes(b"{}")}


@pytest.mark.parametrize(
    ("path", "arguments", "expected"),
    [
        (
            "stock",
            ["-H", f"Content-Type: {JSON}", "-d", '{"a": [1]}'],
            {"body": ["{'a': [1]}", {"content-type": JSON}]},
        ),
        (
            "stock",
            ["-H", f"Content-Type: {JSON}", "-d", "{broken"],
            {"body": as_bytes(b"{broken", JSON)},
        ),
        (
            "stock",
            ["-H", "Content-Type: text/plain; charset=utf-8", "-d", "é"],
            {"body": ["'é'", {"content-type": "text/plain"}]},
        ),
        ("stock", ["-T", "file"], {"body": as_bytes(b"tea")}),
        (
            "stock",
            ["-d", "a=1+2&b=%C3%A9&c="],
            {"a": as_bytes(b"1 2"), "b": as_bytes("é".encode()), "c": as_bytes(b"")},
        ),
        (
            "stock",
            ["-F", "a=é", "-F", "b=@file;type=text/plain", "-F", "c=@file"],
            {
                "a": as_bytes("é".encode()),
                "b": ["'tea'", {"content-type": "text/plain"}],
                "c": as_bytes(b"tea", BINARY),
            },
        ),
        ("stock?query=1", [], {"body": as_bytes(b"")}),
        ("../models/stock/invoke?query=1", [], {"body": as_bytes(b""), "query": as_bytes(b"1")}),
    ],
    ids=["json", "broken json", "text", "file", "form", "parts", "dropped query", "query"],
)
def test_the_fields_of_an_http_call(server, path, arguments, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(b"tea")
    assert by_curl(server, path, "fields", *arguments) == expected


def test_the_context_of_a_grpc_call(rpc):
    [reply] = rpc("Predictions", "stock", action=b"context")
    assert json.loads(reply) == {
        "headers": [None, None],
        "model": ["stock", "1.0"],
        "properties": [1, 0 if torch.cuda.is_available() else None],
        "is_in_its_folder": True,
    }


@pytest.mark.parametrize(
    ("path", "url_path", "explain"),
    [
        ("stock", "", "False"),
        ("stock/", "", "False"),
        ("stock/1.0/more/of/it", "more/of/it", "False"),
        ("../explanations/stock", "", "True"),
    ],
)
def test_the_route_decides_two_headers(server, path, url_path, explain):
    context = by_curl(server, path, "context", "-H", "explain: neither")
    assert context["headers"] == [url_path, explain]


@pytest.mark.parametrize("path", ["v1/models/stock:explain", "v2/models/stock/explain"])
def test_kserves_routes_for_explanations(server, path):
    assert by_curl(server, f"../{path}", "context")["headers"][1] == "True"


def test_its_own_status_and_headers(server, token, rpc):
    status, headers, body = act(server, token, "teapot")
    assert (status, body) == (418, b"short and stout")
    assert (headers["Content-Type"], headers["X-Leaf"]) == ("text/x-tea", "green")
    assert headers["x-request-id"]
    assert rpc("Predictions", "stock", action=b"teapot") == [body]


def test_it_streams(server, token, rpc):
    assert rpc("StreamPredictions", "stock", action=b"stream") == [b"one ", b"two ", b"three"]
    status, headers, body = act(server, token, "stream")
    assert (status, headers["Transfer-Encoding"], body) == (200, "chunked", b"one two three")


@not_on_torchserve
def test_a_stream_that_fails_does_not_look_complete(server, token, rpc, same_stock_worker):
    status = rpc("StreamPredictions", "stock", action=b"broken_stream")
    assert status == ("UNAVAILABLE", "Prediction failed")
    with pytest.raises(IncompleteRead):
        act(server, token, "broken_stream")


@pytest.mark.parametrize("method", ["Predictions", "StreamPredictions"])
@pytest.mark.parametrize(
    ("fields", "code", "text"),
    [
        ({"action": b"raise"}, "UNAVAILABLE", "Prediction failed"),
        ({"action": b"unsendable"}, "UNAVAILABLE", "Unsupported model output data type."),
        ({"action": b"refuse", "code": b"400"}, "INVALID_ARGUMENT", "not\ttoday"),
        ({"action": b"refuse", "code": b"413"}, "RESOURCE_EXHAUSTED", "not\ttoday"),
        ({"action": b"refuse", "code": b"422"}, "FAILED_PRECONDITION", "not\ttoday"),
        ({"action": b"refuse", "code": b"502"}, "INTERNAL", "not\ttoday"),
    ],
)
def test_its_exceptions_by_grpc(rpc, method, fields, code, text):
    assert rpc(method, "stock", **fields) == (code, text)


@pytest.mark.parametrize(("code", "status"), [(400, 400), (413, 507), (422, 422)])
def test_a_prediction_exception_over_http(server, code, status):
    got, _, body = curl(server, "stock", "-d", f"action=refuse&code={code}")
    assert (got, json.loads(body)["message"]) == (status, "not\ttoday")


@pytest.mark.engines("native", "torchserve")
def test_its_metrics_reach_prometheus(server, rpc):
    def values(name):
        return [s.value for s in samples(server, name) if s.labels["ModelName"] == "stock"]

    for _ in range(2):
        assert rpc("Predictions", "stock", action=b"measure") == [b"measured"]
    assert eventually(lambda: values("Cups(_total)?") == [4])
    assert eventually(lambda: values("BrewTime") == [180])
    assert eventually(lambda: values("PredictionTime"))


@not_on_torchserve
def test_its_log_lines_are_kept_and_its_calls_add_none(server, rpc):
    rpc("Predictions", "stock", action=b"pid")
    assert eventually(lambda: "the stock handler has loaded" in server.log())
    assert "[METRICS]" not in server.log()


@not_on_torchserve
def test_the_wrong_rpc_costs_no_worker(rpc, client, same_stock_worker):
    assert rpc("StreamPredictions", "stock", action=b"teapot") == [b"short and stout"]
    refusal = "this handler streams its reply; call StreamPredictions"
    assert rpc("Predictions", "stock", action=b"endless") == ("INVALID_ARGUMENT", refusal)
    with pytest.raises(tensorferry.InvalidInput, match="streams its reply"):
        client.predict("stock", fields={"action": "stream"}, raw=True)


@not_on_torchserve
def test_a_header_that_cannot_be_sent_costs_no_worker(server, token, same_stock_worker):
    assert act(server, token, "odd_header")[0] == 503
    status, headers, body = act(server, token, "odd_stream")
    assert (status, headers["Content-Type"], body) == (200, "text/th?", b"one two three")
    assert headers["ts_stream_next"] is None


@not_on_torchserve
def test_a_handler_that_exits_fails_its_own_call_and_not_the_next(rpc, tmp_path):
    with ThreadPoolExecutor() as pool:
        mark = tmp_path / "started"
        fatal = pool.submit(rpc, "Predictions", "stock", action=b"exit", mark=bytes(mark))
        assert eventually(mark.exists)
        assert rpc("Predictions", "stock", action=b"teapot") == [b"short and stout"]
    assert fatal.result() == ("INTERNAL", "Worker died.")
