import asyncio
import inspect

import pytest
import torch

import tensorferry
from tensorferry import AsyncClient, Client
from tensorferry.client.asynchronous import AsyncSession
from tensorferry.client.blocking import Session
from tests.served.helpers import each_protocol, spied
from tests.values import assert_same, noise

MIB = 2**20


def test_the_twins_take_the_same_arguments():
    def methods(kind):
        public = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
            for name, f in public
            if not name.startswith("_")
        }

    assert methods(AsyncClient) == methods(Client)
    calls = {"predict", "stream", "map", "session", "signature", "wait_ready", "close"}
    assert set(methods(Client)) == calls
    assert methods(AsyncSession) == methods(Session)


@pytest.mark.parametrize(
    ("shared_memory", "rpc", "most_sent"),
    [
        pytest.param(True, "Predictions", 1000, marks=pytest.mark.engines("native", "torchserve")),
        (False, "StreamPredictions", 4 * MIB),
    ],
)
def test_the_same_fast_paths(server, shared_memory, rpc, most_sent):
    tensors = [noise(torch.uint8, 3 * MIB, seed=seed) for seed in range(12)]

    async def main():
        async with spied(
            AsyncClient(server.address, shared_memory=shared_memory, direct=False)
        ) as client:
            await client.wait_ready("probe")
            await client.predict("probe", ("echo", tensors[0]))
            answers = await asyncio.gather(*(client.predict("probe", ("echo", x)) for x in tensors))
            assert_same(answers, tensors)
            assert all(name == rpc and sent < most_sent for name, sent, _ in client.rpcs[-12:])
            assert list((await client.signature("probe")).inputs) == ["action", "argument"]
            assert [v async for v in client.stream("probe", ("yield", [1, 2]))] == [1, 2]
            with pytest.raises(tensorferry.ModelNotFound):
                await client.predict("posy", 1)

    asyncio.run(main())


@pytest.mark.engines("native")
@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_direct_protocol_carries_every_kind_of_call(server, shared_memory):
    tensors = [noise(torch.uint8, 3 * MIB, seed=seed) for seed in range(12)]
    timings = [{} for _ in tensors]

    async def main():
        async with spied(AsyncClient(server.address, shared_memory=shared_memory)) as client:
            await client.wait_ready("probe")
            calls = (
                client.predict("probe", ("echo", x), timing=t) for x, t in zip(tensors, timings)
            )
            assert_same(await asyncio.gather(*calls), tensors)
            assert list((await client.signature("probe")).inputs) == ["action", "argument"]
            assert [v async for v in client.stream("probe", ("yield", [1, 2]))] == [1, 2]
            with pytest.raises(tensorferry.ModelNotFound):
                await client.predict("posy", 1)
            assert client.rpcs == []

    asyncio.run(main())
    assert {(t["direct"], t["shared_memory"]) for t in timings} == {(True, shared_memory)}


@each_protocol
@pytest.mark.parametrize("shared_memory", [None, False])
@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_a_request_is_sent_as_it_was_when_its_call_began(server, direct, shared_memory, is_warm):
    async def main():
        async with AsyncClient(
            server.address, shared_memory=shared_memory, direct=direct
        ) as client:
            if is_warm:
                await client.wait_ready("probe")
            x = torch.ones(12 * MIB, dtype=torch.uint8)
            call = asyncio.create_task(client.predict("probe", ("echo", x)))
            await asyncio.sleep(0)
            x.fill_(2)
            return await call

    assert asyncio.run(main()).max() == 1


@pytest.mark.engines("native")
@pytest.mark.parametrize("way", ["predict", "stream"])
def test_a_request_that_waits_for_a_greeting_is_sent_as_it_was(server, way):
    async def main():
        async with AsyncClient(server.address, shared_memory=True, direct=False) as client:
            x = torch.ones(MIB, dtype=torch.uint8)
            answer = getattr(client, way)("probe", ("echo", x))
            asyncio.get_running_loop().call_soon(x.fill_, 2)
            return await answer if way == "predict" else [value async for value in answer].pop()

    assert asyncio.run(main()).max() == 1


@pytest.mark.parametrize(
    ("direct", "shared_memory"),
    [
        pytest.param(True, True, marks=pytest.mark.engines("native")),
        pytest.param(True, False, marks=pytest.mark.engines("native")),
        pytest.param(False, True, marks=pytest.mark.engines("native", "torchserve")),
        (False, False),
    ],
)
def test_cancelling_spoils_no_other_call(server, same_worker, direct, shared_memory):
    async def main():
        async with AsyncClient(
            server.address, shared_memory=shared_memory, direct=direct
        ) as client:
            kept = []
            while (number := len(kept)) < 30:
                doomed = asyncio.create_task(client.predict("probe", ("fill", (0.03, 99, 2 * MIB))))
                await asyncio.sleep(number / 2000)
                if not doomed.cancel():  # on a busy machine, the reply can come first
                    doomed.result()
                    continue
                kept.append(await client.predict("probe", ("fill", (0, number, 2 * MIB))))
                assert doomed.cancelled()
            return kept

    assert all(bool((result == number).all()) for number, result in enumerate(asyncio.run(main())))


@each_protocol
def test_the_loop_runs_on_during_a_call_and_closing_is_an_error(server, direct):
    async def main():
        async with AsyncClient(server.address, direct=direct) as client:
            call = asyncio.create_task(client.predict("probe", ("sleep", 1)))
            await asyncio.sleep(0.1)
            assert not call.done()
        with pytest.raises(tensorferry.Unavailable, match="closed"):
            await call

    asyncio.run(main())


@each_protocol
def test_one_client_in_one_loop_after_another_with_an_async_token(server, token, direct):
    async def fetch_token():
        return token

    client = AsyncClient(server.address, token=fetch_token, direct=direct)
    assert [asyncio.run(client.predict("probe", ("echo", n))) for n in (1, 2)] == [1, 2]


def test_map_takes_an_async_iterable(server):
    async def requests():
        for number in range(20):
            yield ("refuse", "odd one") if number == 7 else ("echo", number)

    async def main():
        async with AsyncClient(server.address) as client:
            return [r async for r in client.map("probe", requests(), return_errors=True)]

    results = asyncio.run(main())
    assert type(results.pop(7)) is tensorferry.InvalidInput
    assert results == [*range(7), *range(8, 20)]


def test_map_gives_a_result_while_its_source_waits_for_it(server):
    async def main():
        inbox = asyncio.Queue()
        inbox.put_nowait(0)

        async def requests():
            while (number := await inbox.get()) < 5:
                yield "echo", number

        async with AsyncClient(server.address) as client:
            return [inbox.put_nowait(n + 1) or n async for n in client.map("probe", requests())]

    assert asyncio.run(asyncio.wait_for(main(), 20)) == [0, 1, 2, 3, 4]
