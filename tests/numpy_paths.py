"""Calls the probe on every path with NumPy arrays: python numpy_paths.py ADDRESS [ARRAYS]

It runs where only the client is installed, so it imports neither pytest nor the other tests.
"""

import asyncio
import contextlib
import gc
import sys
from importlib.util import find_spec

import numpy as np

import tensorferry

DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdF"]
if find_spec("ml_dtypes"):
    import ml_dtypes

    NAMES = "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"
    DTYPES += [np.dtype(getattr(ml_dtypes, name)) for name in NAMES]

RANDOM = np.random.default_rng(0)


def noise(dtype, size):
    top = 2 if dtype.kind == "b" else 256
    return RANDOM.integers(0, top, size * dtype.itemsize, np.uint8).view(dtype)


SMALL = [noise(dtype, 6).reshape(2, 3) for dtype in DTYPES]
SMALL += [SMALL[-1].T, SMALL[-1][:0], np.array(1.5)]
SIZES = [noise(np.dtype("f4"), size) for size in (4, 50_000, 2**20)]
SIZES.append(noise(DTYPES[-1], 2**19))


def same(results, expected):
    assert len(results) == len(expected)
    for got, sent in zip(results, expected):
        assert type(got) is np.ndarray
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert got.flags.writeable
        assert got.flags.aligned


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"expected {kind.__name__}")


def call_blocking(client):
    client.wait_ready("probe")
    image = client.signature("vision").inputs["image"]
    assert (image.dtype, str(image)) == (np.float32, "float32 [512, 768, 1]")
    assert client.signature("probe").inputs["action"].dtype is str
    same(client.predict("probe", ("echo", SMALL)), SMALL)

    # Results borrow memory that the client uses again, so all are kept until the end.
    sent = [np.roll(x, shift) for x in SIZES for shift in range(3)]
    results = [client.predict("probe", ("echo", x))[1:] for x in sent]
    gc.collect()
    same(list(client.map("probe", [("echo", x) for x in SIZES])), SIZES)
    same(results, [x[1:] for x in sent])

    same([client.predict("probe", ("zeros", 2**23))], [np.zeros(2**23, np.uint8)])
    same(list(client.stream("probe", ("yield", SIZES))), SIZES)
    fields = {"data": tensorferry.encode(("echo", SMALL))}
    same(client.predict("probe", fields=fields, device="cpu"), SMALL)
    reply = client.predict("probe", fields=fields, raw=True)
    same(tensorferry.decode(reply, arrays="numpy"), SMALL)

    with raises(tensorferry.InvalidInput):
        client.predict("probe", ("refuse", "no luck"))
    with raises(tensorferry.Timeout):  # Python 3.9 has three kinds of timeout underneath
        client.predict("probe", ("sleep", 0.1), timeout=0.03)


async def call_async(client):
    async with client:
        requests = [("echo", x) for x in SIZES]
        same(await asyncio.gather(*(client.predict("probe", r) for r in requests)), SIZES)
        same([x async for x in client.map("probe", requests)], SIZES)
        same([x async for x in client.stream("probe", ("yield", SIZES))], SIZES)
        assert (await client.signature("vision")).inputs["image"].dtype is np.float32
        with raises(tensorferry.Timeout):
            await client.predict("probe", ("sleep", 0.1), timeout=0.03)


def call_on_every_path(address, arrays=None):
    for shared_memory, direct in ((False, False), (True, False), (False, True), (None, None)):
        how = {"shared_memory": shared_memory, "direct": direct, "arrays": arrays}
        with tensorferry.Client(address, **how) as client:
            call_blocking(client)
            timing = {}
            client.predict("probe", ("echo", 1), timing=timing)
            assert timing["direct"] is (direct is not False)
        asyncio.run(call_async(tensorferry.AsyncClient(address, **how)))
    assert "torch" not in sys.modules


if __name__ == "__main__":
    call_on_every_path(*sys.argv[1:])
    print(tensorferry.__file__)
