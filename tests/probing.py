"""Every question that the client and the commands put to a handler, beside other callers."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry.cli.health import health
from tests.paths import TEST_HANDLERS


def counting_archive(store, name="counting"):
    (store / "counting.yaml").write_text("{batchSize: 8, maxBatchDelay: 100}")
    handler = TEST_HANDLERS / f"{name}.py"
    return archive(store, name, handler, config_file=store / "counting.yaml")


def count(client, number, model="counting"):
    return json.loads(client.predict(model, fields={"data": str(number)}, raw=True))


def assert_probes_fail_no_call(address, model="counting", engine="torchserve"):
    """The callers keep a batch open nearly all the time, so every probe would join one."""
    done = threading.Event()

    def call_until_done(number):
        answers = {count(client, number, model)["double"]}
        while not done.is_set():
            answers.add(count(client, number, model)["double"])
        return answers

    with tensorferry.Client(address, retries=0) as client, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call_until_done, number) for number in range(3)]
        try:
            probe_in_every_way(address, model, engine)
        finally:
            done.set()
        assert [caller.result() for caller in callers] == [{0}, {2}, {4}]


def probe_in_every_way(address, model="counting", engine="torchserve"):
    async def wait_ready():
        async with tensorferry.AsyncClient(address) as client:
            await client.wait_ready(model)

    asyncio.run(wait_ready())
    assert CliRunner().invoke(health, [model, "--address", address]).exit_code == 0
    with tensorferry.Client(address, arrays="numpy") as client:
        client.wait_ready(model)
        client.wait_ready(model, version="1.0")
        with pytest.raises(tensorferry.Error, match="handler of model"):
            client.signature(model)
    # By the direct protocol, the rest would be real calls, as it needs no question before them.
    with tensorferry.Client(address, direct=False) as client:
        with pytest.raises(tensorferry.Error, match="handler of model"):
            client.signature(model)
        with pytest.raises(tensorferry.InvalidInput, match="only a TensorHandler can stream"):
            next(client.stream(model, 1))
    for option in ["direct", "shared_memory"] if engine == "torchserve" else ["shared_memory"]:
        with (
            tensorferry.Client(address, **{"direct": False, option: True}) as client,
            pytest.raises(tensorferry.Unavailable, match=f"{option}=True, but"),
        ):
            client.predict(model, 1)
