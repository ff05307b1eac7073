import json
from http.client import HTTPResponse, parse_headers

import pytest
import torch

from tensorferry import decode, encode
from tests.served.helpers import connect, http, key_of, post_bytes
from tests.values import assert_same

pytestmark = pytest.mark.usefixtures("same_worker")


@pytest.mark.parametrize(
    "path",
    [
        "predictions/probe",
        "predictions/probe/1.0",
        "invocations?model_name=probe",
        "models/probe/invoke",
        "v1/models/probe:predict",
        "v2/models/probe/infer",
        "probe/predict",
        "probe/1.0/predict",
    ],
)
def test_every_route_answers(server, token, path):
    x = torch.rand(3, 4)
    status, headers, body = http(f"{server.http_address}/{path}", token, encode(("echo", x)))
    assert (status, headers["content-type"]) == (200, "application/octet-stream")
    assert_same(decode(body), x)


@pytest.mark.parametrize(
    ("body", "content_type", "status", "code", "cause"),
    [
        (encode(("raise", "caf\u00e9\r\nX: 1")), "a/b", 500, "InferenceError", "caf\u00e9\r\nX: 1"),
        (encode(("refuse", "no")), "a/b", 400, "InvalidInput", "no"),
        (encode(("zeros", 2**40)), "a/b", 413, "TooLarge", "max_response_size"),
        (b"[1, 2]", "application/json", 400, "InvalidInput", "expected str, got list"),
        (b"\xff", "text/plain", 400, "InvalidInput", "expected UTF-8 text"),
        (b"a=1", "application/x-www-form-urlencoded", 400, "InvalidInput", "Content-Type"),
        (b"", "a/b", 400, "InvalidInput", "got 0"),
    ],
    ids=lambda part: part if isinstance(part, str) and part.isascii() else "",
)
def test_errors_set_the_status(server, token, body, content_type, status, code, cause):
    got, headers, reply = http(
        f"{server.http_address}/predictions/probe", token, body, content_type
    )
    assert (got, headers["content-type"]) == (status, "application/json")
    assert json.loads(reply)["code"] == code
    assert cause in json.loads(reply)["error"]


def test_explanations_are_refused(server, token):
    status, _, reply = http(f"{server.http_address}/explanations/probe", token, encode(1))
    assert status == 400
    assert b"not explanations" in reply


@pytest.mark.engines("native", "torchserve")
def test_describing_the_model_is_harmless(server):
    key = key_of(server, "management")
    url = f"{server.management_address}/models/probe?customized=true"
    assert "tensorferry" in json.loads(http(url, key)[2])[0]["customizedMetadata"]


@pytest.mark.parametrize(
    ("path", "key", "status", "kind", "message"),
    [
        ("ping", "wrong", 400, "InvalidKeyException", "Token Authorization failed. Token either"),
        ("predictions/absent", "wrong", 400, "InvalidKeyException", "Token Authorization failed."),
        ("predictions/absent", None, 404, "ModelNotFoundException", "Model not found: absent"),
        ("predictions/probe/3", None, 404, "ModelVersionNotFoundException", "Model version: 3 do"),
        ("predictions/stock", None, 503, "InternalServerException", "Prediction failed"),
        ("nowhere", None, 404, "ResourceNotFoundException", ""),
    ],
)
def test_the_servers_own_errors(server, token, engine, path, key, status, kind, message):
    got, _, body = http(f"{server.http_address}/{path}", key or token, b"", **{"X-Action": "raise"})
    error = json.loads(body)
    assert (got, error["code"], error["type"]) == (status, status, kind)
    assert error["message"].startswith(message)
    assert error.get("engine", "torchserve") == engine


def test_ping(server, token):
    status, _, body = http(f"{server.http_address}/ping", token)
    assert (status, json.loads(body)) == (200, {"status": "Healthy"})


def response_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


@pytest.mark.engines("native", "torchserve")
def test_an_offer_to_upgrade_is_ignored(server, token):
    """Java's HttpClient makes this offer by default."""
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
    with connect(server.http_address) as connection:
        for x in (torch.rand(3), torch.rand(2**18)):
            connection.sendall(post_bytes("predictions/probe", token, encode(("echo", x)), *offer))
            status, body = response_on(connection)
            assert status == 200, body
            assert_same(decode(body), x)


@pytest.mark.engines("native", "torchserve")
def test_a_caller_that_sends_all_before_it_reads_gets_its_refusal(server):
    status, _, body = http(f"{server.http_address}/predictions/probe", "wrong", bytes(2**25))
    assert (status, json.loads(body)["type"]) == (400, "InvalidKeyException")


@pytest.mark.engines("native", "torchserve")
def test_a_status_that_has_no_body_leaves_the_connection_usable(server, token):
    with connect(server.http_address) as connection:
        for action, expected in [("nothing", (204, b"")), ("teapot", (418, b"short and stout"))]:
            connection.sendall(post_bytes("predictions/stock", token, b"", f"X-Action: {action}"))
            assert response_on(connection) == expected


@pytest.mark.engines("native", "ray")
def test_a_head_that_no_body_follows_is_sent_at_once(server, token):
    request = post_bytes("predictions/probe", token, encode(("echo", 1)), "Expect: 100-continue")
    head, gap, body = request.partition(b"\r\n\r\n")
    with connect(server.http_address) as connection, connection.makefile("rb") as replies:
        for part, status in [
            (b"HEAD /v2/health/live HTTP/1.1\r\n\r\n", b"200"),
            (head + gap, b"100"),
            (body, b"200"),
        ]:
            connection.sendall(part)
            assert replies.readline().split()[1] == status
            parse_headers(replies)


@pytest.mark.engines("native")
def test_a_few_requests_may_be_pipelined(server, token):
    def answers_to(count):
        request = b"GET /v2/health/live HTTP/1.1\r\n"
        with connect(server.http_address) as connection, connection.makefile("rb") as replies:
            connection.sendall((request + b"\r\n") * count + request + b"Connection: close\r\n\r\n")
            return replies.read().count(b"200 OK")

    assert answers_to(7) == 8
    assert answers_to(100) == 0


@pytest.mark.engines("native")
@pytest.mark.parametrize("head", [b"no request\r\n\r\n", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"])
def test_what_is_no_request_is_refused(server, head):
    with connect(server.http_address) as connection:
        connection.sendall(head)
        assert response_on(connection) == (400, b"expected an HTTP/1.1 request")


@pytest.mark.engines("native", "ray")
def test_a_broken_form_is_refused_by_name(server, token):
    url = f"{server.http_address}/predictions/probe"
    status, _, body = http(url, token, b"x", "multipart/form-data")
    assert (status, b"not the form" in body) == (400, True)
