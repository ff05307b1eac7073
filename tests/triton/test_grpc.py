"""Our hand-written protobuf against Triton's generated messages."""

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from google.protobuf.json_format import ParseDict
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from tensorferry.errors import Error
from tensorferry.front.triton import inference, rpc
from tensorferry.interop.protobuf import write_message
from tensorferry.interop.triton import messages, rpc_bodies, signatures
from tensorferry.interop.triton.tensors import DATATYPES
from tensorferry.wire.memory import aligned_empty
from tensorferry.wire.signature import Signature, Spec
from tests.probing import count
from tests.triton.helpers import HEADERS, action, request, typed

TYPED = [
    ("BOOL", "bool_contents", [True, False]),
    ("INT8", "int_contents", [-128, 127]),
    ("INT16", "int_contents", [-(2**15), 1]),
    ("INT32", "int_contents", [-(2**31), 2**31 - 1]),
    ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
    ("UINT8", "uint_contents", [0, 255]),
    ("UINT16", "uint_contents", [0, 2**16 - 1]),
    ("UINT32", "uint_contents", [0, 2**32 - 1]),
    ("UINT64", "uint64_contents", [0, 2**64 - 1]),
    ("FP32", "fp32_contents", [0.5, -np.inf]),
    ("FP64", "fp64_contents", [0.1, 1e300]),
    ("BYTES", "bytes_contents", [b"", b"\xff"]),
]


def refusal_of(method, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        method(*arguments, **options)
    return caught.value.code().name, caught.value.details()


def test_every_method_of_the_service_is_answered():
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    assert sorted([*rpc.HEALTH_METHODS, *rpc.METHODS, rpc.STREAM_METHOD]) == sorted(methods)


def test_a_config_and_metadata_are_protobufs_own_bytes():
    specs = {name: Spec(dtype, ("batch", None, 300)) for name, dtype in DATATYPES.items()}
    signature = Signature(specs | {"é": Spec(str, ("batch",), optional=True)}, specs)
    config = {"config": signatures.config("m", signature, yields=True, takes_sequences=True)}
    for schema, document, message in [
        (messages.MODEL_CONFIG, config, service_pb2.ModelConfigResponse()),
        (
            messages.MODEL_METADATA,
            signatures.metadata("m", "1.0", signature),
            service_pb2.ModelMetadataResponse(),
        ),
    ]:
        assert write_message(schema, document) == ParseDict(document, message).SerializeToString()


@pytest.mark.parametrize(("datatype", "field", "values"), TYPED)
def test_typed_contents(stub, datatype, field, values):
    argument = typed("argument", datatype, [1, 2], **{field: values})
    reply = stub.ModelInfer(request("probe", action("echo"), argument))
    assert reply.outputs[0].datatype == datatype
    assert tritonclient.grpc.InferResult(reply).as_numpy("tensor").tolist() == [values]


@pytest.mark.parametrize(
    ("argument", "raw", "cause"),
    [
        (typed("x", "INT8", [1], int_contents=[128]), [], "128 does not fit INT8"),
        (typed("x", "UINT16", [1], uint_contents=[2**16]), [], "65536 does not fit UINT16"),
        (typed("x", "FP32", [3], fp32_contents=[1]), [], "expected 3 values in fp32_contents"),
        (typed("x", "BYTES", [2], bytes_contents=[b""]), [], "expected 2 values"),
        (typed("x", "FP32", [1], fp64_contents=[1]), [], "in fp32_contents, got fp64_contents"),
        (typed("x", "FP16", [1], fp32_contents=[1]), [], "no field for FP16"),
        (typed("x", "FLOAT", [1]), [], "one of the datatypes"),
        (typed("x", "FP32", [-1, 3]), [], "sizes from 0 up, got [-1, 3]"),
        (typed("x", "FP32", [1, 3]), [], "never set"),
        (typed("x", "FP32", [1, 3]), [bytes(24)], "probably float64"),
        (typed("x", "FP32", [1]), [bytes(4)] * 2, "for each of the 1 inputs, got 2"),
        (typed("x", "FP32", [1], fp32_contents=[1]), [bytes(4)], "got both"),
    ],
)
def test_bad_tensors(stub, argument, raw, cause):
    message = request("pair", argument)
    message.raw_input_contents.extend(raw)
    code, text = refusal_of(stub.ModelInfer, message)
    assert code == "INVALID_ARGUMENT"
    assert cause in text


def test_bytes_that_are_no_request(server):
    with grpc.insecure_channel(server.address) as channel:
        infer = channel.unary_unary(f"/{rpc.NAME}/ModelInfer")
        code, text = refusal_of(infer, b"\n\x7fpair", metadata=[*HEADERS.items()])
    assert code == "INVALID_ARGUMENT"
    assert "not a ModelInferRequest" in text


@given(st.data())
def test_a_damaged_request_is_read_or_refused(data):
    tensors = [typed(f"x{n}", kind, [2], **{f: v}) for n, (kind, f, v) in enumerate(TYPED)]
    whole = request("m", *tensors, id="a", sequence_id=0, timeout=1.5).SerializeToString()
    damaged = bytearray(whole)
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(whole) - 1))] = data.draw(st.integers(0, 255))
    try:
        messages.read_head(bytes(damaged))
        rpc_bodies.read_request(memoryview(damaged))
    except Error:
        assert damaged != whole


def test_a_stock_handler_is_refused_and_not_called(server, stub):
    with server.client() as ours:
        before = count(ours, 1, "stock")["batches"]
        code, text = refusal_of(stub.ModelInfer, request("stock"))
        assert (code, "formats of its own" in text) == ("UNIMPLEMENTED", True)
        assert count(ours, 1, "stock")["batches"] == before + 1


@pytest.mark.parametrize("request_id", ["", "a", "ab", "abc"])  # which moves the tensor's bytes
def test_a_large_input_is_not_copied_out_of_its_call(request_id):
    message = request("m", {"name": "x", "datatype": "FP64", "shape": [2**17]}, id=request_id)
    message.raw_input_contents.append(bytes(2**20))
    sent = message.SerializeToString()
    call = inference.call_for(None, "ModelInfer", sent, messages.read_head(sent), None, 0, None)
    body = aligned_empty(sum(map(len, call.body)))
    body.data[:] = b"".join(call.body)
    assert np.shares_memory(rpc_bodies.read_request(body.data).inputs["x"].numpy(), body)
