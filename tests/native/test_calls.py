"""A direct call does what one through TorchServe does."""

import asyncio
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry
from tests.native.helpers import go_direct, route
from tests.paths import PROBE
from tests.served.helpers import counters, eventually
from tests.values import ALL_DTYPES, assert_same, noise

MIB = 2**20


def test_the_first_call_takes_predictions_and_later_ones_go_direct(server):
    with server.client() as client, server.client(direct=False) as never:
        assert not route(client)["direct"]
        go_direct(client)
        assert not any(route(never)["direct"] for _ in range(5))
        time.sleep(1.6)
        assert not route(client)["direct"]


def test_steady_calls_stay_direct(client):
    go_direct(client)
    end, taken = time.monotonic() + 3, []
    while time.monotonic() < end:
        taken.append(route(client)["direct"])
    assert sum(taken) > 0.9 * len(taken)


def test_any_value_at_any_size(client):
    many = [noise(dtype, 300, 301).T for dtype in ALL_DTYPES]
    sizes = (0, 1, 2**14 - 400, 2**14, 2**16, 2**18, MIB + 1, 20 * MIB)
    values = [None, "é" * MIB, many, *(noise(torch.uint8, size, seed=size) for size in sizes)]
    go_direct(client)
    answers = [client.predict("probe", ("echo", value)) for value in values * 2]
    assert_same(answers, values * 2)
    assert answers[-1].add_(1).data_ptr() % 64 == 0


def test_errors_options_and_the_context(client):
    go_direct(client)
    timing = {}
    request = ("echo", {"a": 1, "b": 2})
    assert client.predict("probe", request, outputs=["b"], timing=timing) == {"b": 2}
    assert set(timing) > {"decode", "forward", "encode", "transit", "total", "queue"}
    assert (timing["direct"], timing["shared_memory"], timing["retries"]) == (True, False, 0)
    assert client.predict("probe", ("yield", [1, 2])) == [1, 2]
    assert list(client.signature("probe").inputs) == ["action", "argument"]
    assert route(client).items() >= {"batch": 1, "inference_mode": True}.items()
    for action, kind in (
        ("raise", tensorferry.InferenceError),
        ("refuse", tensorferry.InvalidInput),
    ):
        go_direct(client)
        with pytest.raises(kind, match="no luck") as caught:
            client.predict("probe", (action, "no luck"))
        assert caught.value.request_id.startswith("direct-")


def test_the_size_limits_apply(server):
    with server.client(direct=True, shared_memory=False, max_reply_bytes=MIB) as client:
        go_direct(client)
        with pytest.raises(tensorferry.TooLarge, match="max_reply_bytes of 1,048,576"):
            client.predict("probe", ("zeros", MIB))
        with pytest.raises(tensorferry.TooLarge, match="max_request_size"):
            client.predict("probe", ("keep", torch.zeros(50 * MIB, dtype=torch.uint8)))


def test_an_input_that_the_model_keeps_is_not_overwritten(client):
    for size in (100, 100_000, 2 * MIB):
        first, second = noise(torch.uint8, size, seed=1), noise(torch.uint8, size, seed=2)
        go_direct(client)
        client.predict("probe", ("keep", first))
        for _ in range(3):
            client.predict("probe", ("echo", second))
        assert_same(client.predict("probe", ("kept",)), first)


def test_direct_and_predictions_callers_at_once_never_cross(server):
    ways = itertools.product([None, False], repeat=2)
    clients = [server.client(direct=direct, shared_memory=shared) for direct, shared in ways]

    def call(number):
        client, size = clients[number % 4], [10, 300_000, 9 * MIB][number % 3]
        # The model writes every answer into one buffer.
        answer = client.predict("probe", ("overwritten", (number % 256, size))).numpy()
        return answer.shape == (size,) and answer.min() == answer.max() == number % 256

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(240)))


def test_map_and_the_async_client_go_direct(server, client):
    async def main():
        async with tensorferry.AsyncClient(server.address, direct=True) as twin:
            large = [noise(torch.uint8, 3 * MIB, seed=seed) for seed in range(8)]
            assert_same(
                await asyncio.gather(*(twin.predict("probe", ("echo", x)) for x in large)), large
            )
            end, taken = time.monotonic() + 2, []
            while time.monotonic() < end:
                taken += [r["direct"] async for r in twin.map("probe", [("route",)] * 20)]
            return taken

    go_direct(client)
    for taken in (
        [r["direct"] for r in client.map("probe", [("route",)] * 200)],
        asyncio.run(main()),
    ):
        assert sum(taken) > 0.8 * len(taken)


def test_a_delay_that_the_user_set_applies(client):
    go_direct(client, "delayed")
    started = time.monotonic()
    assert route(client, "delayed")["batch"] == 1
    assert time.monotonic() - started >= 0.29

    def full_batch():
        with ThreadPoolExecutor(4) as pool:
            routes = list(pool.map(route, [client] * 4, ["delayed"] * 4))
        return all((r["direct"], r["batch"]) == (True, 4) for r in routes)

    assert eventually(full_batch)


def test_with_packs_delay_busy_callers_still_share_batches(tmp_path):
    archive = tensorferry.pack(None, handler=PROBE, name="probe", batch_size=4, store=tmp_path)
    with tensorferry.serve(archive) as server, server.client() as client:
        go_direct(client)
        request = ("yield", [("sleep", 0.005), ("route", None)])
        routes = [values[1] for values in client.map("probe", [request] * 200, in_flight=4)]
    assert sum(r["direct"] and r["batch"] > 2 for r in routes) > 100


def test_our_counters_count_direct_calls(server):
    def answered():
        return counters(server, "twice")["requests", "answered"]

    time.sleep(1.5)  # for earlier calls to be reported
    before = answered()
    with server.client(direct=True) as client:
        assert any([route(client, "twice")["direct"] for _ in range(50)])  # noqa: C419
    assert eventually(lambda: answered() == before + 50)


def test_slow_calls_and_streams_stay_on_torchserves_rpcs(client):
    slow = ("yield", [("sleep", 0.6), ("route", None)])
    go_direct(client)
    assert [client.predict("probe", slow)[1]["direct"] for _ in range(4)][2:] == [False] * 2
    go_direct(client)
    assert not next(client.stream("probe", ("route",)))["direct"]


def test_a_worker_in_a_stream_gets_no_direct_calls(client):
    assert eventually(lambda: len({route(client, "pair")["pid"] for _ in range(4)}) == 2)
    values = client.stream("pair", ("endless", 0.02))
    next(values)
    assert len({route(client, "pair", timeout=10)["pid"] for _ in range(50)}) == 1
    values.close()


def test_where_there_is_no_direct_path_a_client_falls_back_or_says_why(server, probe_archive):
    def assert_none(server, model, why, **options):
        with server.client(**options) as quiet, server.client(direct=True, **options) as loud:
            assert [quiet.predict(model, ("echo", 1)) for _ in range(3)][-1] == 1
            with pytest.raises(tensorferry.Unavailable, match=f"direct=True, but {why}"):
                loud.predict(model, ("echo", 1))

    assert_none(server, "wrapping", "the handler overrides preprocess")
    with tensorferry.serve(probe_archive) as no_ports:
        assert_none(no_ports, "probe", "the server opens no direct ports", shared_memory=False)
    with tensorferry.serve(probe_archive, direct=False) as off:
        assert_none(off, "probe", "the server has turned it off")


@pytest.mark.parametrize("ports", ["", "0", "7115-7100", "7100-70000", "7100..7115"])
def test_mistyped_ports_are_refused(probe_archive, ports):
    with pytest.raises(tensorferry.Error, match='expected direct ports such as "7100-7115"'):
        tensorferry.serve(probe_archive, direct_ports=ports)


@pytest.mark.parametrize("direct", [None, False])
def test_without_retries_a_surprise_large_reply_runs_the_model_once(server, tmp_path, direct):
    sizes = [[1000, 3 * MIB, 20 * MIB][number * 7 % 3] for number in range(36)]

    def call(size):
        # A new client each time, so that every large reply is a surprise.
        with server.client(retries=0, shared_memory=False, direct=direct) as client:
            return len(client.predict("pair", ("mark", (str(tmp_path / "marks"), 0, size))))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call, sizes)) == sizes
    assert len((tmp_path / "marks").read_text()) == len(sizes)


def test_a_large_reply_is_kept_however_long_its_fetch_queues(server, tmp_path):
    requests = [("mark", (str(tmp_path / "marks"), 2, 4 * MIB))] * 7
    with server.client(retries=0, timeout=60) as client:
        assert [len(answer) for answer in client.map("probe", requests)] == [4 * MIB] * 7
    assert (tmp_path / "marks").read_text() == "x" * 7


def test_streams_beside_direct_calls_spoil_none(server, client):
    def stream(number):
        return list(client.stream("probe", ("echo", number))) == [number]

    with ThreadPoolExecutor(1) as pool:
        streams, count = pool.submit(lambda: all(map(stream, range(300)))), 0
        while not streams.done():
            assert list(client.map("probe", [("echo", count)] * 8)) == [count] * 8
            count += 1
    assert streams.result()


def test_a_reply_of_exactly_the_limit_leaves_room_for_a_lease(server, tmp_path):
    limit = len(tensorferry.encode(torch.zeros(1000, dtype=torch.uint8)))
    with server.client(retries=0, max_reply_bytes=limit) as client:
        assert len(client.predict("probe", ("mark", (str(tmp_path / "marks"), 0, 1000)))) == 1000
    assert (tmp_path / "marks").read_text() == "x"


def test_an_async_request_is_sent_as_it_was_when_its_call_began(server):
    async def main():
        async with tensorferry.AsyncClient(server.address, shared_memory=False) as client:
            while not (await route(client))["direct"]:
                pass
            x = torch.ones(24 * MIB, dtype=torch.uint8)
            call = asyncio.create_task(client.predict("probe", ("echo", x)))
            await asyncio.sleep(0)
            x.fill_(2)
            return await call

    assert asyncio.run(main()).max() == 1


def test_a_crowd_of_new_connections_does_not_cost_the_direct_path(server):
    async def main():
        options = {"direct": True, "shared_memory": False, "retries": 9}
        async with tensorferry.AsyncClient(server.address, **options) as client:
            await route(client)
            return await asyncio.gather(*(client.predict("probe", ("echo", n)) for n in range(250)))

    assert asyncio.run(main()) == list(range(250))


def test_greetings_that_time_out_together_do_not_cost_the_direct_path(server):
    """The worker is stopped while a crowd connects, and the event loop wakes over a second late."""

    async def main():
        options = {"direct": True, "shared_memory": False, "retries": 0}
        async with tensorferry.AsyncClient(server.address, **options) as client:
            while not (worker := await route(client))["direct"]:
                pass
            os.kill(worker["pid"], signal.SIGSTOP)
            try:
                calls = asyncio.gather(*(client.predict("probe", ("echo", n)) for n in range(8)))
                await asyncio.sleep(0.1)
                time.sleep(1.2)
                await asyncio.sleep(0.1)
            finally:
                os.kill(worker["pid"], signal.SIGCONT)
            return await calls

    assert asyncio.run(main()) == list(range(8))
