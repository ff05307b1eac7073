"""Each call goes to both engines, and has to get the same from them."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import tensorferry
from tests.paths import ROOT
from tests.served.helpers import curl, eventually, http, key_of

pytestmark = pytest.mark.ray

IMAGE = torch.linspace(0, 1, 3 * 32 * 32).numpy().tobytes()


def rpc(server, generated, method, model="stock", version="", key=None, **fields):
    """The replies, or the status."""
    messages, services = generated
    request = messages.PredictionsRequest(model_name=model, model_version=version, input=fields)
    metadata = [("authorization", f"Bearer {key or key_of(server)}")] if key != "" else []
    with grpc.insecure_channel(server.address) as channel:
        call = getattr(services.InferenceAPIsServiceStub(channel), method)
        try:
            replies = call(request, metadata=metadata, timeout=120)
            return [r.prediction for r in ([replies] if method == "Predictions" else replies)]
        except grpc.RpcError as error:
            return error.code().name, error.details().partition("\n")[0]


def test_minilm(torchserve, ray):
    texts = ["The ferry leaves the harbour at seven.", "It rains.", "Boats sail at 7."]
    with torchserve.client() as old, ray.client() as new:
        vectors = new.predict("embed", texts)
        assert vectors.shape == (3, 384)
        assert torch.equal(vectors, old.predict("embed", texts))
        assert new.signature("embed") == old.signature("embed")
    body = "-H", "Content-Type: application/json", "-d", json.dumps(texts)
    assert curl(ray, "embed", *body) == curl(torchserve, "embed", *body)


def test_an_archive_of_release_0_1(ray):
    release = ROOT / "tests" / "data" / "release-0.1"
    request, reply = (release / f"{name}.safetensors" for name in ("request", "reply"))
    with ray.client() as client:
        answer = client.predict("net", tensorferry.decode(request.read_bytes()))
    torch.testing.assert_close(answer, tensorferry.decode(reply.read_bytes()))


@pytest.mark.parametrize(
    ("method", "call", "sign"),
    [
        ("Predictions", {"action": b"model", "data": IMAGE}, b"0."),
        ("Predictions", {"action": b"fields", "a": b"{}", "": b"\xff"}, b"bytearray"),
        ("Predictions", {"action": b"context"}, b'"2.0"'),
        ("Predictions", {"action": b"context", "version": "1.0"}, b'"1.0"'),
        ("Predictions", {"action": b"teapot"}, b"stout"),
        ("StreamPredictions", {"action": b"stream"}, b"one"),
    ],
)
def test_a_stock_handler_answers_stock_stubs(torchserve, ray, generated, method, call, sign):
    replies = rpc(ray, generated, method, **call)
    assert replies == rpc(torchserve, generated, method, **call)
    assert sign in replies[0]


def test_a_returned_tensor_is_saved_by_torch(ray, generated):
    [reply] = rpc(ray, generated, "Predictions", action=b"tensor")
    assert torch.load(io.BytesIO(reply), weights_only=True).tolist() == [0, 1, 2]


@pytest.mark.parametrize("method", ["Predictions", "StreamPredictions"])
@pytest.mark.parametrize(
    ("call", "code"),
    [
        ({"key": "wrong"}, "PERMISSION_DENIED"),
        ({"key": "", "model": "absent"}, "PERMISSION_DENIED"),
        ({"model": "absent"}, "INTERNAL"),
        ({"model": ""}, "INTERNAL"),
        ({"version": "3.0"}, "INTERNAL"),
        ({"action": b"raise"}, "UNAVAILABLE"),
        ({"action": b"unsendable"}, "UNAVAILABLE"),
        ({"action": b"refuse", "code": b"400"}, "INVALID_ARGUMENT"),
        ({"action": b"refuse", "code": b"413"}, "RESOURCE_EXHAUSTED"),
        ({"action": b"refuse", "code": b"422"}, "FAILED_PRECONDITION"),
        ({"action": b"refuse", "code": b"502"}, "INTERNAL"),
    ],
)
def test_grpc_statuses(torchserve, ray, generated, method, call, code):
    status = rpc(ray, generated, method, **call)
    assert status == rpc(torchserve, generated, method, **call)
    assert status[0] == code


@pytest.mark.parametrize(
    ("path", "action", "arguments", "status"),
    [
        ("stock", "fields", ["-H", "Content-Type: application/json", "-d", '{"a": [1]}'], 200),
        ("stock", "fields", ["-H", "Content-Type: application/json", "-d", "{broken"], 200),
        ("stock", "fields", ["-H", "Content-Type: text/plain; charset=utf-8", "-d", "é"], 200),
        ("stock", "fields", ["-T", __file__], 200),
        ("stock", "fields", ["-d", "a=1+2&b=%C3%A9&c="], 200),
        ("stock", "fields", ["-F", "a=é", "-F", f"b=@{__file__};type=text/plain"], 200),
        ("stock", "context", ["-H", "explain: True", "-H", "X-Action: context"], 200),
        ("stock?query=1", "fields", [], 200),
        ("stock/1.0/more/of/it", "context", [], 200),
        ("stock/", "context", [], 200),
        ("../explanations/stock", "context", [], 200),
        ("stock", "teapot", [], 418),
        ("stock", "stream", [], 200),
    ],
)
def test_a_stock_handler_answers_curl(torchserve, ray, path, action, arguments, status):
    reply = curl(ray, path, "-H", f"X-Action: {action}", *arguments)
    assert reply == curl(torchserve, path, "-H", f"X-Action: {action}", *arguments)
    assert reply[0] == status


@pytest.mark.parametrize(
    ("path", "key", "action", "status"),
    [
        ("ping", None, "", 200),
        ("ping", "wrong", "", 400),
        ("predictions/absent", "wrong", "", 400),
        ("predictions/absent", None, "", 404),
        ("predictions/stock/3.0", None, "", 404),
        ("predictions/stock", None, "raise", 503),
    ],
)
def test_http_errors(torchserve, ray, path, key, action, status):
    def ask(server):
        url, headers = f"{server.http_address}/{path}", {"X-Action": action}
        status, _, body = http(url, key or key_of(server), b"", **headers)
        return status, json.loads(body)

    assert ask(ray) == ask(torchserve)
    assert ask(ray)[0] == status


def test_a_tensor_handler_refuses_a_query(ray):
    status, _, reply = curl(ray, "probe?n=3", "-d", "action=echo&argument=1")
    assert (status, 'got "n" beside it' in json.loads(reply)["error"]) == (400, True)


def test_a_handlers_own_headers(ray):
    url = f"{ray.http_address}/predictions/stock"
    _, headers, _ = http(url, key_of(ray), b"", **{"x-aCTION": "teapot"})
    assert (headers["X-Leaf"], headers["ts_stream_next"]) == ("green", None)


def test_ping(torchserve, ray, generated):
    def ping(server, key):
        with grpc.insecure_channel(server.address) as channel:
            stub = generated[1].InferenceAPIsServiceStub(channel)
            empty = generated[1].google_dot_protobuf_dot_empty__pb2.Empty()
            return json.loads(
                stub.Ping(empty, metadata=[("authorization", f"Bearer {key}")]).health
            )

    assert ping(ray, key_of(ray)) == ping(torchserve, key_of(torchserve)) == {"status": "Healthy"}
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        ping(ray, "wrong")


def test_a_stream_to_a_unary_call_is_refused_rather_than_cut(ray, generated):
    status = rpc(ray, generated, "Predictions", action=b"stream")
    assert status == ("INVALID_ARGUMENT", "this handler streams its reply; call StreamPredictions")


def test_a_handler_that_exits_fails_its_own_call_and_not_the_next(ray, generated, tmp_path):
    with ThreadPoolExecutor() as pool:
        mark = tmp_path / "started"
        fatal = pool.submit(rpc, ray, generated, "Predictions", action=b"exit", mark=bytes(mark))
        assert eventually(mark.exists)
        assert rpc(ray, generated, "Predictions", action=b"teapot") == [b"short and stout"]
    assert fatal.result() == ("INTERNAL", "Worker died.")


def test_a_handlers_log_lines_are_kept_and_its_calls_add_none(ray):
    assert eventually(lambda: "the stock handler has loaded" in ray.log())
    assert "[METRICS]" not in ray.log()
