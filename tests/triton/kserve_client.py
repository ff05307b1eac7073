"""Calls a server with KServe's three clients. Takes its gRPC and HTTP addresses, and its key."""

import asyncio
import sys

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

ADDRESS, URL, KEY = sys.argv[1:]
HEADERS = {"authorization": f"Bearer {KEY}"}
X = np.array([[1, -2, 3]], np.float32)


def tensor(name, datatype, array, is_binary):
    made = InferInput(name, list(array.shape), datatype)
    made.set_data_from_numpy(array, binary_data=is_binary)
    return made


async def check_inference(infer):
    for is_binary in (True, False):
        wanted = [RequestedOutput("twice", {"binary_data": is_binary})]
        x = tensor("x", "FP32", X, is_binary)
        reply = await infer(InferRequest("pair", [x], "7", request_outputs=wanted))
        assert (reply.id, reply.model_name) == ("7", "pair")
        np.testing.assert_array_equal(reply.outputs[0].as_numpy(), X * 2, strict=True)

        texts = {"action": [b"echo"], "argument": [b"a", b"bc"]}
        inputs = [tensor(n, "BYTES", np.array(t, object), is_binary) for n, t in texts.items()]
        [echoed] = (await infer(InferRequest("probe", inputs))).outputs
        assert echoed.as_numpy().astype(bytes).tolist() == texts["argument"]


async def check_grpc():
    async with InferenceGRPCClient(ADDRESS) as client:
        assert await client.is_server_live()
        assert await client.is_server_ready()
        assert await client.is_model_ready("pair")
        assert not await client.is_model_ready("absent")
        await check_inference(lambda request: client.infer(request, headers=[*HEADERS.items()]))


async def check_v2():
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(URL)
        assert await client.is_server_ready(URL)
        assert await client.is_model_ready(URL, "pair")
        assert not await client.is_model_ready(URL, "absent")
        await check_inference(lambda r: client.infer(URL, r, r.model_name, dict(HEADERS)))


async def check_v1():
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        assert await client.is_server_live(URL)
        assert await client.is_model_ready(URL, "pair", HEADERS)
        reply = await client.infer(URL, {"instances": X.tolist()}, "pair", HEADERS)
        assert reply == {"predictions": [{"twice": [2, -4, 6], "sign": [True, False, True]}]}
        with np.testing.assert_raises_regex(httpx.HTTPStatusError, "Model not found: absent"):
            await client.infer(URL, {"instances": [1]}, "absent", HEADERS)


for check in (check_grpc, check_v2, check_v1):
    asyncio.run(check())
