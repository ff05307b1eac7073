"""The REST routes, as curl and KServe's client use them."""

import json

import pytest

from tests.served.helpers import http
from tests.triton.helpers import KEY

X = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, -3]}
NAMES = ["count", "pair", "picky", "probe", "stock", "total", "wrapping"]


def call(server, path, document=None, key=KEY):
    body = None if document is None else json.dumps(document).encode()
    status, _, reply = http(f"{server.http_address}{path}", key, body, "application/json")
    return status, json.loads(reply)


def test_kserves_first_protocol_needs_no_setting(server):
    assert call(server, "/", key="") == (200, {"status": "alive"})
    assert call(server, "/v1/models") == (200, {"models": NAMES})
    assert call(server, "/v1/models/pair") == (200, {"name": "pair", "ready": True})
    status, reply = call(server, "/v1/models/pair:predict", {"instances": [[1, 2, -3], [0, 0, 1]]})
    assert status == 200
    assert reply["predictions"] == [
        {"twice": [2, 4, -6], "sign": [True, True, False]},
        {"twice": [0, 0, 2], "sign": [False, False, True]},
    ]


@pytest.mark.parametrize("version", ["", "/versions/1", "/versions/1.0"])
def test_json_in_and_out(server, version):
    request = {"id": "7", "inputs": [X], "outputs": [{"name": "twice"}]}
    about = {"id": "7", "model_name": "pair", "model_version": "1.0"}
    expected = about | {"outputs": [X | {"name": "twice", "data": [2, 4, -6]}]}
    assert call(server, f"/v2/models/pair{version}/infer", request) == (200, expected)


def test_listing(server):
    assert call(server, "/v2/models") == (200, {"models": NAMES})
    assert len(call(server, "/v2/repository/index", {"ready": True})[1]) == 8


@pytest.mark.parametrize(
    ("path", "document", "status", "cause"),
    [
        ("/v2/models/absent/infer", {"inputs": [X]}, 404, "Model not found: absent"),
        ("/v2/models/absent/versions/1/infer", {"inputs": [X]}, 404, "Model not found: absent"),
        ("/v2/models/absent/ready", None, 404, "Model not found: absent"),
        ("/v2/models/pair/versions/2", None, 404, "does not exist"),
        ("/v2/models/pair/infer", {"inputs": [X | {"data": [1]}]}, 400, "expected 3 values"),
        ("/v2/models/pair", {"inputs": [X]}, 405, "/v2/models/NAME/infer"),
        ("/v2/models/pair/generate", {}, 501, "/predictions/NAME"),
        ("/v2/repository/index", [], 400, "expected no body"),
        ("/v2/models/predict", None, 404, "Model not found: predict"),
        ("/v1/models/predict", None, 404, "Model not found: predict"),
        ("/v2/nothing", None, 404, "is not served"),
        ("/v1/models/absent", None, 404, "Model not found: absent"),
        ("/v1/models/absent:predict", {"instances": [1]}, 404, "Model not found: absent"),
        ("/v1/models/pair:predict", {"instances": [[1]]}, 400, "instance 0"),
        ("/v1/models/pair:explain", {"instances": [[1]]}, 400, "not explanations"),
        ("/v2/models/stock/infer", {"inputs": [X]}, 503, "Prediction failed"),
    ],
)
def test_every_error_has_the_key_error(server, path, document, status, cause):
    got, reply = call(server, path, document)
    assert got == status
    assert cause in reply["error"]
