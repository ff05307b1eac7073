"""What tritonclient does in the same way over gRPC and HTTP."""

import asyncio

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException

import tensorferry
from tests.probing import count
from tests.triton.helpers import X, connect, inputs, probing


def ask(client, question, *arguments):
    """The answer as plain data."""
    if not isinstance(client, tritonclient.grpc.InferenceServerClient):
        return getattr(client, question)(*arguments)
    answer = getattr(client, question)(*arguments, as_json=True)
    return answer.get("config") or answer.get("models") or answer


def described(tensors, kind, sizes):
    return [(each["name"], each[kind], list(map(int, each[sizes]))) for each in tensors]


def failure_of(call):
    with pytest.raises(InferenceServerException) as caught:
        call()
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def test_health_needs_no_key_and_all_else_does(client, triton):
    client.unregister_plugin()
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("pair")
    assert client.is_model_ready("probe", "2")
    assert not client.is_model_ready("probe", "3")
    assert not client.is_model_ready("absent")
    for call in (
        client.get_server_metadata,
        client.get_model_repository_index,
        lambda: client.get_model_metadata("pair"),
        lambda: client.infer("pair", inputs(triton, x=X)),
    ):
        status, text = failure_of(call)
        assert status in ("PERMISSION_DENIED", "400")
        assert text.startswith("Token Authorization failed")


def test_the_server_and_its_models_are_described(client):
    about = ask(client, "get_server_metadata")
    assert (about["name"], about["version"]) == ("tensorferry", tensorferry.__version__)
    assert {"classification", "sequence"} < {*about["extensions"]}
    index = ask(client, "get_model_repository_index")
    assert {"name": "probe", "version": "2.0", "state": "READY"} in index
    assert len(index) == 8

    metadata = ask(client, "get_model_metadata", "pair")
    assert described(metadata["inputs"], "datatype", "shape") == [("x", "FP32", [-1, 3])]
    assert described(metadata["outputs"], "datatype", "shape") == [
        ("twice", "FP32", [-1, 3]),
        ("sign", "BOOL", [-1, 3]),
    ]
    assert sorted(ask(client, "get_model_metadata", "probe")["versions"]) == ["1.0", "2.0"]
    assert ask(client, "get_model_metadata", "probe", "2")["versions"] == ["2.0"]


def test_a_config_shows_batches_generators_and_state(client):
    pair, yielding, total = (ask(client, "get_model_config", n) for n in ("pair", "count", "total"))
    assert pair["max_batch_size"] > 0
    assert described(pair["input"], "data_type", "dims") == [("x", "TYPE_FP32", [3])]
    assert described(pair["output"], "data_type", "dims")[1] == ("sign", "TYPE_BOOL", [3])
    assert pair.keys().isdisjoint({"model_transaction_policy", "sequence_batching"})
    assert yielding["model_transaction_policy"] == {"decoupled": True}
    assert described(yielding["output"], "data_type", "dims") == [("i", "TYPE_INT32", [1])]
    assert "sequence_batching" in total


def test_a_stock_handler_is_described_without_being_called(server, client):
    with server.client() as ours:
        before = count(ours, 1, "stock")["batches"]
        assert not ask(client, "get_model_metadata", "stock").get("inputs")
        assert ask(client, "get_model_config", "stock")["backend"] == "tensorferry"
        assert count(ours, 1, "stock")["batches"] == before + 1


def test_a_handlers_own_preprocess_does_not_get_the_question(client):
    assert ask(client, "get_model_metadata", "picky")["inputs"][0]["name"] == "number"


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefd", ml_dtypes.bfloat16, object])
def test_every_datatype(client, triton, dtype):
    array = np.array([[b"caf\xe9", b""]] if dtype is object else [[0, 1, 100]]).astype(dtype)
    result = client.infer("probe", probing(triton, "echo", array))
    np.testing.assert_array_equal(result.as_numpy("tensor"), array, strict=True)


@pytest.mark.parametrize("shape", [(0, 3), (1024, 1025)])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_empty_and_large_tensors(client, triton, shape, compression):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 251
    option = ("" if triton is tritonclient.grpc else "request_") + "compression_algorithm"
    result = client.infer("probe", probing(triton, "echo", array), **{option: compression})
    np.testing.assert_array_equal(result.as_numpy("tensor"), array, strict=True)


def test_chosen_outputs_and_class_count(client, triton):
    def infer(name, **options):
        wanted = [triton.InferRequestedOutput(name, **options)]
        return client.infer("pair", inputs(triton, x=X), outputs=wanted)

    assert infer("sign").as_numpy("twice") is None
    np.testing.assert_array_equal(infer("sign").as_numpy("sign"), X > 0, strict=True)
    assert infer("twice", class_count=2).as_numpy("twice").tolist() == [
        [b"6.000000:2:c", b"2.000000:0:a"],
        [b"12.000000:0:a", b"10.000000:1:b"],
    ]


@pytest.mark.parametrize(("asked", "version"), [("1", "1.0"), ("2", "2.0"), ("2.0", "2.0")])
def test_versions_and_ids(client, triton, asked, version):
    reply = client.infer("probe", probing(triton, "echo", X), asked, request_id="café 7")
    about = (
        reply.get_response(as_json=True) if triton is tritonclient.grpc else reply.get_response()
    )
    assert (about["model_name"], about["model_version"], about["id"]) == (
        "probe",
        version,
        "café 7",
    )


def test_errors_have_tritons_statuses_and_say_why(client, triton):
    def infer(model, tensors, *version, **options):
        status, text = failure_of(lambda: client.infer(model, tensors, *version, **options))
        codes = {"404": "NOT_FOUND", "400": "INVALID_ARGUMENT", "500": "INTERNAL"}
        return f"{(codes | {'413': 'RESOURCE_EXHAUSTED'}).get(status, status)}: {text}"

    x = inputs(triton, x=X)
    assert infer("absent", x) == "NOT_FOUND: Model not found: absent"
    assert infer("pair", x, "9").startswith("NOT_FOUND: Model version: 9 does not exist")
    assert infer("pair", inputs(triton, y=X)).startswith('INVALID_ARGUMENT: inputs: missing "x"')
    assert 'custom parameters ("k") are not' in infer("pair", x, parameters={"k": 1})
    assert infer("probe", probing(triton, "raise", np.array(7))).startswith("INTERNAL: ValueError")
    huge = inputs(triton, x=np.zeros((2**21, 3), np.float32))
    assert infer("pair", huge).startswith("RESOURCE_EXHAUSTED")
    assert failure_of(lambda: client.get_model_metadata("absent"))[1] == "Model not found: absent"


@pytest.mark.parametrize(
    ("method", "arguments", "reason"),
    [
        ("get_inference_statistics", [], "Prometheus"),
        ("get_inference_statistics", ["pair", "1"], "Prometheus"),
        ("load_model", ["pair"], "tensorferry deploy"),
        ("unload_model", ["pair"], "tensorferry deploy"),
        ("get_system_shared_memory_status", [], "shared memory"),
        ("register_system_shared_memory", ["region", "/key", 4], "shared memory"),
        ("unregister_cuda_shared_memory", [], "shared memory"),
        ("get_trace_settings", ["pair"], "OpenTelemetry"),
        ("get_log_settings", [], "log settings"),
    ],
)
def test_what_is_not_offered_says_why(client, method, arguments, reason):
    status, text = failure_of(lambda: getattr(client, method)(*arguments))
    assert status in ("UNIMPLEMENTED", "501")
    assert reason in text


@pytest.mark.parametrize("triton", [tritonclient.grpc.aio, tritonclient.http.aio], ids=["g", "h"])
def test_asyncio(server, triton):
    async def call():
        async with connect(server, triton) as client:
            assert await client.is_model_ready("pair")
            calls = [client.infer("pair", inputs(triton, x=X + n)) for n in range(20)]
            return [result.as_numpy("twice") for result in await asyncio.gather(*calls)]

    np.testing.assert_array_equal(asyncio.run(call()), [(X + n) * 2 for n in range(20)])
