"""The real tritonclient, unmodified. tests/triton has more, for the front's own routes."""

import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tensorferry.interop.tensor_proto import write_tensor_proto
from tests.served.helpers import counters, eventually, http

IMAGE = np.zeros((512, 768, 1), np.float32)
BOXES = np.arange(70, dtype=np.float32).reshape(1, 1, 10, 7)


@pytest.fixture
def connect(server, token):
    class Bearer(triton.InferenceServerClientPlugin):
        def __call__(self, request):
            request.headers["Authorization"] = f"Bearer {token}"

    def make(model=None, version="1.0"):
        url = server.http_address.removeprefix("http://")
        client = triton.InferenceServerClient(
            url + (f"/predictions/{model}/{version}" if model else "")
        )
        client.register_plugin(Bearer())
        return client

    return make


def tensor(name, array, binary=True):
    made = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary_data=binary)


def echoing(array, binary=True):
    return [tensor("action", np.array([b"echo"], object), False), tensor("argument", array, binary)]


def test_health_metadata_and_config(connect):
    client = connect("joined")
    with ThreadPoolExecutor(4) as pool:  # each waits for its batch to fill
        asked = [
            pool.submit(lambda name=name: getattr(connect("joined"), name)("joined"))
            for name in ("get_model_metadata", "get_model_config", "is_model_ready")
        ]
        assert client.is_server_live()
    metadata, config, is_ready = (answer.result() for answer in asked)
    assert is_ready
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3]}]
    assert metadata["outputs"] == [{"name": "tensor", "datatype": "FP32", "shape": [-1, 2]}]
    assert config["max_batch_size"] > 0
    assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_FP32", [3])

    client = connect("vision")
    assert client.is_server_ready()
    assert "classification" in client.get_server_metadata()["extensions"]
    assert not client.is_model_ready("other")
    config = client.get_model_config("vision", "1")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [512, 768, 1])
    assert client.get_model_metadata("vision")["outputs"] == [
        {"name": "boxes", "datatype": "FP32", "shape": [1, 1, 10, 7]},
        {"name": "count", "datatype": "INT64", "shape": [1]},
    ]


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefd", ml_dtypes.bfloat16, object])
def test_every_datatype_in_binary_and_json(connect, dtype):
    array = np.array([[b"caf\xc3\xa9", b""]] if dtype is object else [[0, 1, 100]]).astype(dtype)
    for binary in (True, False)[: 1 if dtype is ml_dtypes.bfloat16 else 2]:
        wanted = [triton.InferRequestedOutput("tensor", binary_data=binary)]
        result = connect("probe").infer("probe", echoing(array, binary), outputs=wanted)
        assert ("data" not in result.get_output("tensor")) == binary
        assert result.get_output("tensor")["datatype"] == np_to_triton_dtype(array.dtype)
        expected = [["café", ""]] if dtype is object and not binary else array.tolist()
        assert result.as_numpy("tensor").tolist() == expected


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("model_in_url", ["vision", None])
def test_a_detectors_output_arrives_as_it_is(connect, compression, model_in_url):
    result = connect(model_in_url).infer(
        "vision",
        [tensor("image", IMAGE)],
        request_id="café 7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_array_equal(result.as_numpy("boxes"), BOXES, strict=True)
    assert result.as_numpy("count").tolist() == [10]
    assert result.get_response()["id"] == "café 7"


def test_requested_outputs_and_class_count(connect):
    wanted = [triton.InferRequestedOutput("boxes", class_count=2)]
    result = connect("vision").infer("vision", [tensor("image", IMAGE)], outputs=wanted)
    assert result.as_numpy("boxes").tolist() == [b"69.000000:69:cat: tabby", b"68.000000:68"]
    assert result.as_numpy("count") is None


@pytest.mark.engines("native", "ray")
@pytest.mark.parametrize("protocol", [triton, tritonclient.grpc], ids=["http", "grpc"])
def test_the_plain_address(server, token, protocol):
    address = server.http_address.removeprefix("http://") if protocol is triton else server.address
    image = protocol.InferInput("image", IMAGE.shape, "FP32").set_data_from_numpy(IMAGE)
    options = {"headers": {"authorization": f"Bearer {token}"}, "sequence_id": 1}
    with protocol.InferenceServerClient(address) as client:
        assert client.is_model_ready("vision", "1")
        result = client.infer("vision", [image], sequence_start=True, sequence_end=True, **options)
    np.testing.assert_array_equal(result.as_numpy("boxes"), BOXES, strict=True)


def test_versions(connect):
    request = echoing(np.ones(1))
    for version in ("1.0", "2.0"):
        result = connect("twice", version).infer("twice", request, model_version=version[0])
        assert result.get_response()["model_version"] == version
    with pytest.raises(InferenceServerException, match=r'serves "twice" version "1\.0", not'):
        connect("twice").infer("twice", request, model_version="2")


def test_it_batches_with_other_callers(server, connect, client):
    rows = np.random.default_rng(0).random((4, 2, 3), np.float32)

    def through_triton(x, class_count):
        wanted = [triton.InferRequestedOutput("tensor", class_count=class_count)]
        return (
            connect("joined")
            .infer("joined", [tensor("input", x)], outputs=wanted)
            .as_numpy("tensor")
        )

    before = counted(server)
    with ThreadPoolExecutor(4) as pool:
        theirs = [pool.submit(through_triton, rows[n], n) for n in (0, 1)]
        ours = list(pool.map(client.predict, ["joined"] * 2, rows[:2]))
    np.testing.assert_allclose(theirs[0].result(), ours[0], atol=1e-6)
    best = [int(text.split(b":")[1]) for [text] in theirs[1].result()]
    assert best == ours[1].argmax(1).tolist()
    assert eventually(lambda: counted(server) == before + 4)


def counted(server):
    return counters(server, "joined")["batched_requests", "4"]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"", r"1,572,864 bytes.* got 0\b.*"),
        (IMAGE.astype(np.uint8).tobytes(), r"(?i)1,572,864 bytes.* got 393,216.*uint8"),
        (IMAGE.astype(np.float64).tobytes(), r"(?i)1,572,864 bytes.* got 3,145,728.*float64"),
    ],
    ids=["no bytes", "uint8", "float64"],
)
def test_the_wrong_bytes_under_the_right_datatype(connect, sent, cause):
    image = tensor("image", IMAGE)
    image._raw_data, image._parameters["binary_data_size"] = sent, len(sent)
    with pytest.raises(InferenceServerException, match=cause):
        connect("vision").infer("vision", [image])


@pytest.mark.parametrize(
    ("request_for", "cause"),
    [
        (lambda: [triton.InferInput("image", IMAGE.shape, "FP32")], r"1,572,864 bytes"),
        (
            lambda: [tensor("image", IMAGE.astype(np.uint8))],
            r"1,572,864 bytes.*got uint8.*raw pixels",
        ),
        (lambda: [tensor("image", IMAGE.astype(float))], r"1,572,864 bytes.*got float64.*NumPy"),
        (lambda: [tensor("img", IMAGE)], r'missing "image"; surplus "img"'),
        (lambda: [tensor("image", IMAGE).set_shared_memory("region", 4)], "shared memory"),
    ],
)
def test_errors_read_properly(connect, request_for, cause):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        connect("vision").infer("vision", request_for())
    assert caught.value.status() == "400"


def test_what_is_unsupported_is_refused_by_name(connect, same_worker):
    client = connect("probe")
    with pytest.raises(InferenceServerException, match=r"sequences|sequence 3 is not open"):
        client.infer("probe", echoing(np.ones(1)), sequence_id=3)
    with pytest.raises(InferenceServerException, match="shared memory is not supported"):
        client.register_system_shared_memory("region", "/key", 4)
    with pytest.raises(InferenceServerException, match=r'repository/index" is not supported'):
        client.get_model_repository_index()
    with pytest.raises(InferenceServerException, match=r'no output is named "logits"'):
        client.infer("probe", echoing(np.ones(1)), outputs=[triton.InferRequestedOutput("logits")])


@pytest.mark.parametrize("content_type", ["application/json", "text/plain", "a/b"])
def test_json_from_curl(server, token, content_type):
    action = {"name": "action", "datatype": "BYTES", "shape": [1], "data": ["echo"]}
    argument = {"name": "argument", "datatype": "INT8", "shape": [1, 2], "data": [[1, 2]]}
    body = json.dumps({"inputs": [action, argument]}, indent=1).encode()
    status, headers, reply = http(
        f"{server.http_address}/predictions/probe", token, body, content_type
    )
    assert (status, headers["content-type"]) == (200, "application/json")
    assert json.loads(reply)["outputs"] == [{**argument, "name": "tensor", "data": [1, 2]}]


def test_a_tensor_proto_is_answered_in_kind_and_our_client_reads_it(
    server, token, client, stock_call
):
    image = torch.rand(1, 3, 320, 256)
    payload, expected = write_tensor_proto(image), client.predict("pose", image)
    over_http = http(f"{server.http_address}/predictions/pose", token, payload)[2]
    assert over_http == stock_call("Predictions", "pose", data=payload).prediction
    assert over_http == write_tensor_proto(expected)
    assert client.predict("pose", fields={"data": payload}).add_(0).equal(expected)
    several = client.predict("vision", fields={"data": write_tensor_proto(torch.from_numpy(IMAGE))})
    assert list(several) == ["boxes", "count"]
