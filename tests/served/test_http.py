import json

import pytest
import torch

from tensorferry import decode, encode
from tests.served.helpers import http
from tests.values import assert_same

pytestmark = pytest.mark.usefixtures("same_worker")


@pytest.mark.parametrize(
    "path",
    [
        "predictions/probe",
        pytest.param(
            "invocations?model_name=probe", marks=pytest.mark.engines("native", "torchserve")
        ),
        pytest.param("models/probe/invoke", marks=pytest.mark.engines("native", "torchserve")),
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
    key = json.loads(server.key_file.read_text())["management"]["key"]
    url = f"{server._settings['management_address']}/models/probe?customized=true"
    assert "tensorferry" in json.loads(http(url, key)[2])[0]["customizedMetadata"]
