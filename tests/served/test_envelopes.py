"""Servers with a `service_envelope`, as Vertex AI and KServe set one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ts.context import Context
from ts.torch_handler.request_envelope.json import JSONEnvelope
from ts.torch_handler.request_envelope.kserve import KServeEnvelope
from ts.torch_handler.request_envelope.kservev2 import KServev2Envelope

import tensorferry
from benchmarks.archiver import archive
from tensorferry.worker.context import describe_batch, new_metrics
from tests.handlers import doubling
from tests.paths import TEST_HANDLERS
from tests.served.helpers import counters, eventually, http, key_of

STOCK = {"json": JSONEnvelope, "kserve": KServeEnvelope, "kservev2": KServev2Envelope}


@pytest.fixture(scope="module")
def rows_archive(store):
    (store / "rows.yaml").write_text("batchSize: 3\nmaxBatchDelay: 300\n")
    return archive(store, "rows", TEST_HANDLERS / "rows.py", config_file=store / "rows.yaml")


@pytest.fixture(scope="module")
def doubling_archive(store):
    return archive(store, "doubling", TEST_HANDLERS / "doubling.py")


# The same code reads all three on every engine, and each TorchServe is slow to start.
@pytest.fixture(
    scope="module",
    params=[
        pytest.param("json", marks=pytest.mark.engines("native")),
        pytest.param("kserve", marks=pytest.mark.engines("native")),
        pytest.param("kservev2", marks=pytest.mark.engines("native", "torchserve")),
    ],
)
def envelope(request):
    return request.param


@pytest.fixture(scope="module")
def careless_archive(store):
    return archive(store, "careless", TEST_HANDLERS / "careless.py")


@pytest.fixture(scope="module")
def server(engine, envelope, rows_archive, doubling_archive, careless_archive):
    archives = [rows_archive, doubling_archive]
    if envelope != "kservev2":
        archives.append(careless_archive)
    settings = {"service_envelope": envelope}
    with tensorferry.serve(*archives, settings=settings, engine=engine) as running:
        yield running


def request_of(envelope, *rows):
    if envelope != "kservev2":
        return {"instances": list(rows)}
    tensor = {"datatype": "FP64", "shape": [2]}
    inputs = [{"name": f"input-{n}", **tensor, "data": row} for n, row in enumerate(rows)]
    return {"id": "7", "inputs": inputs}


def post(server, document, path="predictions/rows"):
    body = json.dumps(document).encode()
    status, _, reply = http(
        f"{server.http_address}/{path}", key_of(server), body, "application/json"
    )
    return status, json.loads(reply)


def stock_reply(envelope, document, name="rows"):
    """From TorchServe's own envelope, around a stock handler that does the same as ours."""

    manifest = {"model": {"modelName": name, "modelVersion": "1.0"}}
    context = Context(name, "", manifest, 1, None, "", metrics=new_metrics(name))
    describe_batch(context, ["1"])
    wrapped = STOCK[envelope](doubling.handle)
    [reply] = wrapped.handle([{"body": json.loads(json.dumps(document))}], context)
    return json.loads(reply if isinstance(reply, str) else json.dumps(reply))


def test_the_reply_is_what_torchserves_own_envelope_gives(server, envelope, stock_call):
    document = request_of(envelope, [1, 2], [3, 4.5])
    expected = stock_reply(envelope, document)
    path = "v2/models/rows/infer" if envelope == "kservev2" else "v1/models/rows:predict"
    assert post(server, document, path) == (200, expected)
    by_grpc = stock_call("Predictions", "rows", data=json.dumps(document).encode())
    assert json.loads(by_grpc.prediction) == expected


def test_a_stock_handler_is_inside_torchserves_own_envelope(server, envelope):
    document = request_of(envelope, [1, 2], [3, 4.5])
    expected = stock_reply(envelope, document, "doubling")
    assert post(server, document, "v1/models/doubling:predict") == (200, expected)


def test_a_batch_shares_a_pass_and_a_bad_request_fails_alone(server, envelope):
    nan = float("nan")
    batch = [[[1, 2], [3, 4], [5, 6]], [[0, 0], [nan, 0]], [[7, 8]]]
    documents = [request_of(envelope, *rows) for rows in batch]
    with ThreadPoolExecutor(3) as pool:
        first, bad, last = pool.map(post, [server] * 3, documents)
    assert first == (200, stock_reply(envelope, documents[0]))
    assert last == (200, stock_reply(envelope, documents[2]))
    assert (bad[0], bad[1]["error"]) == (400, "instance 1: expected no NaN")
    shared = [("batched_requests", str(size)) for size in range(3, 6)]
    assert eventually(lambda: any(counters(server, "rows")[key] for key in shared))


def test_other_callers_are_served_as_ever(server, envelope):
    x = torch.rand(2, 2)
    with server.client() as direct, server.client(direct=False) as plain:
        plain.wait_ready("rows")
        assert all(direct.predict("rows", x).equal(x * 2) for _ in range(3))
        assert [value.tolist() for value in plain.stream("rows", x)] == [(x * 2).tolist()]
    assert post(server, {"x": [[1, 2]]}) == (200, [[2, 4]])
    named = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    _, reply = post(server, {"inputs": [named]})
    assert reply["outputs"] == [{**named, "name": "tensor", "data": [2, 4]}]
    assert ("id" in reply) == (envelope == "kservev2")
    assert "Traceback" not in server.log()


@pytest.mark.engines("native")
@pytest.mark.parametrize("envelope", ["json", "kserve"], indirect=True)
def test_each_instance_gets_what_its_own_prepare_kept(server):
    body = {"instances": [{"x": [1.0] * 64, "user": user} for user in "abc"]}
    _, answer = post(server, body, "v1/models/careless:predict")
    assert [each["user"] for each in answer["predictions"]] == ["a", "b", "c"]
