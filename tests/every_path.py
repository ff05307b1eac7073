"""Calls the probe in every way that release 0.1 has: python every_path.py ADDRESS MODEL"""

import asyncio
import sys

import pytest
import torch

import tensorferry


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def call_blocking(client, model, tensors, has_stages):
    client.wait_ready(model)
    assert list(client.signature(model).inputs) == ["action", "argument"]
    for x in tensors * 2:  # first by surprise, and then as expected
        same(client.predict(model, ("echo", x)), x)
        assert client.predict(model, ("zeros", x.nbytes)).shape == (x.nbytes,)
    same(list(client.map(model, [("echo", x) for x in tensors])), tensors)
    same(list(client.stream(model, ("yield", tensors))), tensors)
    same(client.predict(model, ("yield", tensors)), tensors)
    timing = {}
    assert client.predict(model, ("echo", {"a": 1, "b": 2}), outputs=["b"], timing=timing) == {
        "b": 2
    }
    assert 0 < timing["transit"] <= timing["total"]
    assert timing["forward"] > 0 if has_stages else "forward" not in timing
    assert client.predict(model, fields={"data": tensorferry.encode(("echo", 3))}) == 3
    with pytest.raises(tensorferry.InvalidInput, match="no luck"):
        client.predict(model, ("refuse", "no luck"))
    with pytest.raises(tensorferry.InferenceError, match="no luck"):
        list(client.stream(model, ("yield", [1, ("raise", "no luck")])))
    with pytest.raises(tensorferry.Timeout):
        client.predict(model, ("sleep", 0.3), timeout=0.05)


async def call_async(client, model, tensors):
    async with client:
        for _ in range(2):
            same(
                await asyncio.gather(*(client.predict(model, ("echo", x)) for x in tensors)),
                tensors,
            )
        same([x async for x in client.stream(model, ("yield", tensors))], tensors)


def call_on_every_path(address, model, *, has_stages=True):
    """A handler reports its stages' timing only to a client that asks in its release's way."""
    tensors = [torch.rand(size) for size in (4, 50_000, 2**20)]
    for shared_memory in (None, True, False):
        with tensorferry.Client(address, shared_memory=shared_memory) as client:
            call_blocking(client, model, tensors, has_stages)
        twin = tensorferry.AsyncClient(address, shared_memory=shared_memory)
        asyncio.run(call_async(twin, model, tensors))


if __name__ == "__main__":
    call_on_every_path(*sys.argv[1:], has_stages=False)  # it runs under an earlier release
    print(tensorferry.__file__)
