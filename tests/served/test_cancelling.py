import asyncio
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensorferry import AsyncClient, Unavailable
from tensorferry.client.call import Call
from tensorferry.client.grpc import channels
from tensorferry.client.runtimes import run_now
from tests.compat import aclosing
from tests.served.helpers import each_protocol, eventually, spied
from tests.served.test_forks import lines_of

pytestmark = pytest.mark.engines("native")  # unless the server has a part in the outcome

MIB = 2**20


@pytest.mark.parametrize("size", [MIB, 2 * MIB], ids=["whole", "in chunks"])
@pytest.mark.engines("native", "torchserve")
@each_protocol
def test_cancelling_during_a_reply_fails_no_other_call(server, same_worker, size, direct):
    x, chance = torch.ones(size, dtype=torch.uint8), random.Random(0)

    async def caller(client):
        for number in range(120 * MIB // size):
            call = asyncio.create_task(client.predict("probe", ("echo", x)))
            if number % 3 == 0:
                await asyncio.sleep(chance.random() * 0.06)
                call.cancel()
            await asyncio.wait([call])
            assert call.cancelled() or call.result().shape == x.shape

    async def main():
        async with AsyncClient(
            server.address, retries=0, shared_memory=False, direct=direct
        ) as client:
            await asyncio.gather(*(caller(client) for _ in range(8)))

    asyncio.run(main())


@each_protocol
def test_cancelled_calls_leave_no_memory_behind(server, direct):
    code = """
import psutil
async def main():
    twin = AsyncClient()
    for count in (30, 120):
        for _ in range(count):
            calls = [twin.predict("probe", ("echo", numpy.ones(2**18, "f4"))) for _ in range(4)]
            calls = [asyncio.create_task(call) for call in calls]
            await asyncio.sleep(0.001)
            calls[-1].cancel()
            await asyncio.wait(calls)
        print(psutil.Process().memory_info().rss)
    await twin.close()
asyncio.run(main())
"""
    early, late = map(int, lines_of(server, code, direct))
    assert late - early < 80 * MIB


def test_abandoned_rpcs_are_few_and_end_with_the_client(server, monkeypatch):
    monkeypatch.setattr(channels, "_MAX_ABANDONED", 2)

    async def main():
        async with AsyncClient(server.address, timeout=None, direct=False) as client:
            for request in [("sleep", 2), *[("echo", 1)] * 5]:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(client.predict("probe", request), 0.05)
            assert len(client._channels._abandoned) <= 2
        others = asyncio.all_tasks() - {asyncio.current_task()}
        assert not others or not (await asyncio.wait(others, timeout=10))[1]

    asyncio.run(main())


@each_protocol
def test_leaving_map_frees_its_threads_and_a_fork_is_safe_at_once(server, direct):
    code = """
echo()
for _ in client.map("probe", [("sleep", 0.5)] * 6):
    break
print(len(client._channels._in_flight), flush=True)
in_child()
print(echo())
"""
    assert lines_of(server, code, direct) == ["0", "True", "True"]


def test_a_direct_call_that_is_cancelled_in_the_queue_is_not_run(server, tmp_path):
    marks, go = tmp_path / "marks", tmp_path / "go"
    held = ("yield", [("mark", (str(marks), 0, 1)), ("await_file", str(go))])

    async def main():
        async with AsyncClient(server.address, direct=True) as client:
            calls = [asyncio.create_task(client.predict("probe", held)) for _ in range(4)]
            try:
                assert await asyncio.to_thread(eventually, lambda: queued(server) == 3)
                for call in calls:
                    call.cancel()
                assert await asyncio.to_thread(eventually, lambda: not queued(server))
            finally:
                go.touch()
            await client.wait_ready("probe")

    asyncio.run(main())
    assert marks.read_text() == "x"


def queued(server):
    return server.status()["probe"]["versions"]["1.0"]["queued"]


def test_leaving_map_spares_another_threads_call(server):
    with spied(server.client(retries=0, direct=False)) as client, ThreadPoolExecutor(1) as pool:
        results = client.map("probe", [("sleep", 0.4)] * 3)
        next(results)
        other = pool.submit(client.predict, "probe", ("echo", 7))
        assert eventually(lambda: len(client.rpcs) == 4)
        results.close()
        assert other.result() == 7


@pytest.mark.engines("torchserve")
def test_leaving_an_async_map_sends_nothing_more(server):
    async def main():
        async with spied(AsyncClient(server.address, shared_memory=False, direct=False)) as client:
            requests = [("sleep", 0.2), *[("fill", (0.2, 1, 3 * MIB))] * 3]
            async with aclosing(client.map("probe", requests)) as results:
                await results.__anext__()
            client.rpcs.clear()
            await client.predict("probe", ("sleep", 0.2))
            return [name for name, *_ in client.rpcs]

    assert asyncio.run(main()) == ["Predictions"]  # no large reply was fetched


@each_protocol
def test_any_thread_can_cancel_a_call_and_it_is_not_retried(server, direct):
    call = Call("probe", None, None)
    with spied(server.client(retries=50, direct=direct)) as client:
        canceller = threading.Thread(
            target=lambda: eventually(lambda: call.on_cancel) and call.cancel()
        )
        canceller.start()
        with pytest.raises(Unavailable, match="cancelled"):
            run_now(client._predict(call, ("sleep", 2)))
        canceller.join()
        assert (len(client.rpcs), call.on_cancel, call.tried_at) == (int(not direct), None, None)
        assert client.predict("probe", ("echo", 1)) == 1


@each_protocol
def test_ctrl_c_during_a_stream_leaves_the_client_usable(server, direct):
    code = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
values = client.stream("probe", ("yield", [1, ("sleep", 1)]))
next(values)
signal.setitimer(signal.ITIMER_REAL, 0.1)
try: next(values)
except KeyboardInterrupt: print("interrupted")
print(echo())
"""
    assert lines_of(server, code, direct) == ["interrupted", "True"]
