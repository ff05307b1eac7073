"""A native server with CORS and small limits."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorferry
from benchmarks.archiver import archive
from tests.paths import PROBE
from tests.served.helpers import curl, each_protocol, http

pytestmark = pytest.mark.engines("native")

LIMIT = 2**20
CORS = {"origin": "https://app.example", "methods": "POST", "headers": "Authorization"}

OWN_POSTPROCESS = """
    def postprocess(self, data):
        return super().postprocess(data)
"""


@pytest.fixture(scope="module")
def server(store, stock_archive, engine):
    (store / "hooked.py").write_text(PROBE.read_text() + OWN_POSTPROCESS)
    (store / "pairs.yaml").write_text("{batchSize: 2, maxBatchDelay: 1000}")
    hooked = archive(store, "hooked", store / "hooked.py", config_file=store / "pairs.yaml")
    settings = {f"cors_allowed_{name}": text for name, text in CORS.items()}
    settings |= {"max_request_size": LIMIT, "max_response_size": LIMIT}
    with tensorferry.serve(stock_archive, hooked, settings=settings, engine=engine) as running:
        yield running


def cors_in(headers):
    return {name: ", ".join(headers.get_all(f"Access-Control-Allow-{name}")) for name in CORS}


def test_a_browser_asks_without_the_key_and_then_calls_with_it(server, token):
    url, question = f"{server.http_address}/predictions/stock", "Access-Control-Request-Method"
    for key, method, expected in [("", "OPTIONS", 200), (token, "POST", 418), ("", "POST", 400)]:
        headers = {question: "POST", "X-Action": "teapot"}
        status, answered, _ = http(url, key, b"", method=method, **headers)
        assert (status, cors_in(answered)) == (expected, CORS)


def test_a_handlers_own_cors_header_replaces_the_servers(server, token):
    url = f"{server.http_address}/predictions/stock"
    _, headers, _ = http(url, token, b"", **{"X-Action": "own_origin"})
    assert cors_in(headers) == {**CORS, "origin": "https://tea.example"}


def test_a_stock_handlers_reply_over_the_limit_costs_no_worker(server, rpc, client):
    worker = rpc("Predictions", "stock", action=b"pid")
    assert rpc("Predictions", "stock", action=b"zeros", size=b"%d" % LIMIT) == [bytes(LIMIT)]
    text = "the response is larger than max_response_size, which is 1,048,576 bytes"
    fields = {"action": b"zeros", "size": b"%d" % (LIMIT + 1)}
    assert rpc("Predictions", "stock", **fields) == ("RESOURCE_EXHAUSTED", text)
    with pytest.raises(tensorferry.TooLarge, match="max_response_size of the native server"):
        client.predict("stock", fields=fields, raw=True)
    status, _, body = curl(server, "stock", "-d", f"action=zeros&size={LIMIT + 1}")
    assert (status, json.loads(body)["message"]) == (413, text)
    assert rpc("Predictions", "stock", action=b"pid") == worker


@pytest.mark.parametrize("size", [LIMIT + 1, 16 * LIMIT])
def test_a_request_over_the_limit(server, token, rpc, client, size, tmp_path):
    assert rpc("Predictions", "stock", data=bytes(size))[0] == "RESOURCE_EXHAUSTED"
    with pytest.raises(tensorferry.TooLarge, match="max_request_size"):
        client.predict("hooked", ("echo", bytes(size)))
    assert http(f"{server.http_address}/predictions/stock", token, bytes(size))[0] == 413
    (tmp_path / "large").write_bytes(bytes(size))
    for how in ([], ["-H", "Transfer-Encoding: chunked"]):
        status, _, body = curl(server, "stock", "-T", tmp_path / "large", *how)
        assert (status, b"max_request_size" in body) == (413, True)


@each_protocol
def test_streams_share_a_batch_of_a_handler_with_its_own_postprocess(client):
    def take(number):
        return list(client.stream("hooked", ("yield", [number, ("status",)])))

    with ThreadPoolExecutor(2) as pool:
        streams = list(pool.map(take, [1, 2]))
    assert [(number, status["batch"]) for number, status in streams] == [(1, 2), (2, 2)]
