"""A request that repeats an earlier one's head gets its own id, numbers and checks."""

import asyncio
import json

import numpy as np
import pytest

from tensorferry.errors import DecodeError, InvalidInput
from tensorferry.front.rpc import joined
from tensorferry.interop.triton import bodies, messages, rpc_bodies
from tests.triton.helpers import probing, request

X = {"name": "x", "datatype": "INT8", "shape": [2]}


def over_http(data, request_id, in_session=False, **parameters):
    entry = X | {"parameters": {"binary_data_size": 2}}
    named = {"id": request_id} if request_id else {}
    head = json.dumps(named | {"inputs": [entry], "parameters": parameters}).encode()
    body = memoryview(bytearray(head + data))
    return bodies.read_request(body, len(head), in_session=in_session)


def over_grpc(data, request_id, in_session=False, **parameters):
    message = request("m", X, id=request_id, **parameters)
    message.raw_input_contents.append(data)
    body = memoryview(bytearray(message.SerializeToString()))
    return rpc_bodies.read_request(body, in_session=in_session)


@pytest.mark.parametrize("read", [over_http, over_grpc])
def test_each_request_keeps_its_own_id_and_numbers(read):
    ids = ["a", "b", "", "", 'c"', "é", "d"]
    found = [read(bytes([n, 1]), request_id) for n, request_id in enumerate(ids)]
    assert [each.id or "" for each in found] == ids
    assert [each.inputs["x"].tolist() for each in found] == [[n, 1] for n in range(len(ids))]
    assert found[0].form is found[1].form is not None


@pytest.mark.parametrize("read", [over_http, over_grpc])
def test_a_known_head_is_refused_where_it_no_longer_holds(read):
    read(b"12", "a", in_session=True, sequence_id=1)
    with pytest.raises(InvalidInput, match="sequences"):
        read(b"12", "a", sequence_id=1)
    for data in (b"1", b"123"):
        with pytest.raises(DecodeError, match="bytes"):
            read(data, "a", in_session=True, sequence_id=1)


@pytest.mark.parametrize("size", [0, 3, 2**16])
@pytest.mark.parametrize("dtype", [np.float32, np.bool_])
def test_each_reply_keeps_its_own_id_and_numbers(client, triton, dtype, size):
    for seed, request_id in enumerate(["a", "", 'b"é']):
        sent = np.random.default_rng(seed).integers(0, 2, size).astype(dtype)
        reply = client.infer("probe", probing(triton, "echo", sent), request_id=request_id)
        about = reply.get_response()
        assert (about.get("id", "") if isinstance(about, dict) else about.id) == request_id
        np.testing.assert_array_equal(reply.as_numpy("tensor"), sent, strict=True)


@pytest.mark.parametrize("size", [2, 2**16])
def test_repeated_replies_keep_their_outputs_apart(client, triton, size):
    for step, names in enumerate([["array", "mean"], ["mean", "array"], ["mean"]] * 2):
        sent = np.arange(2 * size, dtype=np.float32).reshape(2, size) + step
        outputs = list(map(triton.InferRequestedOutput, names))
        reply = client.infer("probe", probing(triton, "numpy", sent), outputs=outputs)
        for name in names:
            expected = {"array": sent.T, "mean": sent.mean()}[name]
            np.testing.assert_allclose(reply.as_numpy(name), expected, rtol=1e-5)


def test_requests_of_one_size_keep_their_own_heads():
    for model, request_id in [("m", "a"), ("m", "a"), ("m", "b"), ("n", "b")]:
        message = request(model, X, id=request_id)
        message.raw_input_contents.append(b"12")
        head = messages.read_head(message.SerializeToString())
        assert (head.model, head.id) == (model, request_id)


def test_a_large_reply_is_joined_whole():
    pieces = [b"head", np.random.default_rng(0).bytes(2**25), b"tail"]
    assert asyncio.run(joined(pieces)) == b"".join(pieces)
