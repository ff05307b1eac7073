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


def counting_archive(store):
    (store / "counting.yaml").write_text("{batchSize: 8, maxBatchDelay: 100}")
    handler = TEST_HANDLERS / "counting.py"
    return archive(store, "counting", handler, config_file=store / "counting.yaml")


def count(client, number):
    return json.loads(client.predict("counting", fields={"data": str(number)}, raw=True))


def assert_probes_fail_no_call(address):
    """The callers keep a batch open nearly all the time, so every probe would join one."""
    done = threading.Event()

    def call_until_done(number):
        answers = {count(client, number)["double"]}
        while not done.is_set():
            answers.add(count(client, number)["double"])
        return answers

    with tensorferry.Client(address, retries=0) as client, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call_until_done, number) for number in range(3)]
        try:
            probe_in_every_way(address)
        finally:
            done.set()
        assert [caller.result() for caller in callers] == [{0}, {2}, {4}]


def probe_in_every_way(address):
    async def wait_ready():
        async with tensorferry.AsyncClient(address) as client:
            await client.wait_ready("counting")

    asyncio.run(wait_ready())
    assert CliRunner().invoke(health, ["counting", "--address", address]).exit_code == 0
    with tensorferry.Client(address, arrays="numpy") as client:
        client.wait_ready("counting")
        client.wait_ready("counting", version="1.0")
        with pytest.raises(tensorferry.Error, match="handler of model"):
            client.signature("counting")
        with pytest.raises(tensorferry.InvalidInput, match="only a TensorHandler can stream"):
            next(client.stream("counting", 1))
    for option in ("direct", "shared_memory"):
        with (
            tensorferry.Client(address, **{option: True}) as client,
            pytest.raises(tensorferry.Unavailable, match=f"{option}=True, but"),
        ):
            client.predict("counting", 1)
