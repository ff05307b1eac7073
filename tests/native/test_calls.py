"""Our client's calls by the direct protocol."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry
from tests.native.helpers import (
    MAX_REQUEST,
    MIB,
    Raw,
    await_queued,
    busy,
    front_of,
    manage,
    port_of,
    route,
    upgrade_head,
)
from tests.served.helpers import counters, eventually, key_of
from tests.values import ALL_DTYPES, assert_same, noise


def test_the_first_call_is_direct_and_so_is_one_after_a_pause(server):
    with server.client() as client, server.client(direct=False) as never:
        assert route(client)["direct"]
        assert not any(route(never)["direct"] for _ in range(5))
        time.sleep(2)
        assert route(client)["direct"]


def test_streams_and_any_handler_are_direct_too(client):
    assert next(client.stream("probe", ("route",)))["direct"]
    timing = {}
    assert client.predict("wrapping", ("echo", 7), timing=timing) == 7
    assert timing["direct"]


def test_any_value_at_any_size(client):
    many = [noise(dtype, 300, 301).T for dtype in ALL_DTYPES]
    sizes = (0, 1, 2**14 - 400, 2**14, 2**16, 2**18, MIB + 1, 20 * MIB)
    values = [None, "é" * MIB, many, *(noise(torch.uint8, size, seed=size) for size in sizes)]
    answers = [client.predict("probe", ("echo", value)) for value in values * 2]
    assert_same(answers, values * 2)
    assert answers[-1].add_(1).data_ptr() % 64 == 0


def test_errors_options_and_the_context(client):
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
        with pytest.raises(kind, match="no luck") as caught:
            client.predict("probe", (action, "no luck"))
        assert caught.value.request_id


@pytest.mark.parametrize("shared_memory", [None, False])
def test_the_size_limits_apply(server, shared_memory):
    with server.client(direct=True, shared_memory=shared_memory, max_reply_bytes=MIB) as client:
        with pytest.raises(tensorferry.TooLarge, match="max_reply_bytes of 1,048,576"):
            client.predict("probe", ("zeros", MIB))
        with pytest.raises(tensorferry.TooLarge, match="max_request_size"):
            client.predict("probe", ("keep", torch.zeros(MAX_REQUEST, dtype=torch.uint8)))


def test_a_reply_of_exactly_the_limit_comes_with_its_timing(server):
    limit = len(tensorferry.encode(torch.zeros(1000, dtype=torch.uint8)))
    with server.client(retries=0, max_reply_bytes=limit) as client:
        assert len(client.predict("probe", ("zeros", 1000), timing=(timing := {}))) == 1000
    assert "forward" in timing


@pytest.mark.parametrize("way", [{}, {"shared_memory": False}, {"direct": False}], ids=str)
def test_an_input_that_the_model_keeps_is_not_overwritten(server, way):
    with server.client(retries=0, **way) as client:
        for size, is_stream in itertools.product((100, 100_000, 2 * MIB), (False, True)):
            first, second = noise(torch.uint8, size, seed=1), noise(torch.uint8, size, seed=2)
            if is_stream:
                assert list(client.stream("probe", ("keep", first))) == [None]
            else:
                client.predict("probe", ("keep", first))
            for _ in range(3):
                client.predict("probe", ("echo", second))
            assert_same(client.predict("probe", ("kept",)), first)


def test_callers_of_every_kind_at_once_never_cross(server):
    ways = itertools.product([None, False], repeat=2)
    clients = [server.client(direct=direct, shared_memory=shared) for direct, shared in ways]

    def call(number):
        client, size = clients[number % 4], [10, 300_000, 9 * MIB][number % 3]
        # The model writes every answer into one buffer.
        answer = client.predict("batching", ("overwritten", (number % 256, size))).numpy()
        return answer.shape == (size,) and answer.min() == answer.max() == number % 256

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(120)))
    for client in clients:
        client.close()


def test_map_and_the_async_client_go_direct(server, client):
    async def main():
        async with tensorferry.AsyncClient(server.address) as twin:
            large = [noise(torch.uint8, 3 * MIB, seed=seed) for seed in range(8)]
            assert_same(
                await asyncio.gather(*(twin.predict("probe", ("echo", x)) for x in large)), large
            )
            return [r["direct"] async for r in twin.map("probe", [("route",)] * 40)]

    assert [r["direct"] for r in client.map("probe", [("route",)] * 40)] == [True] * 40
    assert asyncio.run(main()) == [True] * 40


def test_our_counters_count_direct_calls(server, client):
    before = counters(server, "twice")["requests", "answered"]
    for _ in range(50):
        route(client, "twice")
    assert counters(server, "twice")["requests", "answered"] == before + 50


def test_a_replaced_key_ends_a_clients_calls_unless_it_can_read_the_new_one(server):
    with server.client(token=key_of(server)) as stale, server.client(retries=0) as rereading:
        assert route(stale)["direct"]
        assert route(rereading)["direct"]
        manage(server, "token?type=inference", "GET", "API")
        with pytest.raises(tensorferry.Unauthorized):
            route(stale)
        assert route(rereading)["direct"]


def test_where_the_protocol_is_off_a_client_falls_back_or_says_why(probe_archive):
    with tensorferry.serve(probe_archive, direct=False) as off:
        with off.client() as quiet, off.client(direct=True) as loud:
            assert not route(quiet)["direct"]
            with pytest.raises(tensorferry.Unavailable, match=r"direct=True, but .*turned it off"):
                route(loud)
        with Raw(port_of(off)) as raw:
            raw.send(upgrade_head(key_of(off)))
            assert raw.response()[0] == 501


@pytest.mark.parametrize("direct", [None, False])
def test_without_retries_a_surprise_large_reply_runs_the_model_once(server, tmp_path, direct):
    sizes = [[1000, 3 * MIB, 20 * MIB][number * 7 % 3] for number in range(18)]

    def call(size):
        # A new client each time, so that every large reply is a surprise.
        with server.client(retries=0, shared_memory=False, direct=direct) as client:
            return len(client.predict("pair", ("mark", (str(tmp_path / "marks"), 0, size))))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call, sizes)) == sizes
    assert len((tmp_path / "marks").read_text()) == len(sizes)


def test_streams_beside_other_calls_spoil_none(client):
    def stream(number):
        return list(client.stream("batching", ("echo", number))) == [number]

    with ThreadPoolExecutor(1) as pool:
        streams, count = pool.submit(lambda: all(map(stream, range(100)))), 0
        while not streams.done():
            assert list(client.map("batching", [("echo", count)] * 8)) == [count] * 8
            count += 1
    assert streams.result()


def test_an_async_request_is_sent_as_it_was_when_its_call_began(server):
    async def main():
        async with tensorferry.AsyncClient(server.address, shared_memory=False) as client:
            assert (await route(client))["direct"]
            x = torch.ones(24 * MIB, dtype=torch.uint8)
            call = asyncio.create_task(client.predict("probe", ("echo", x)))
            await asyncio.sleep(0)
            x.fill_(2)
            return await call

    assert asyncio.run(main()).max() == 1


def test_a_crowd_of_new_connections_is_served(server):
    async def main():
        options = {"direct": True, "shared_memory": False, "retries": 9}
        async with tensorferry.AsyncClient(server.address, **options) as client:
            return await asyncio.gather(*(client.predict("probe", ("echo", n)) for n in range(250)))

    assert asyncio.run(main()) == list(range(250))


def test_connections_that_are_answered_late_are_still_direct(server):
    """The front is stopped while a crowd connects, and the event loop wakes over a second late."""

    async def main():
        async with tensorferry.AsyncClient(server.address, retries=0) as client:
            os.kill(front_of(server).pid, signal.SIGSTOP)
            try:
                calls = asyncio.gather(*(route(client) for _ in range(8)))
                await asyncio.sleep(0.1)
                time.sleep(1.2)
                await asyncio.sleep(0.1)
            finally:
                os.kill(front_of(server).pid, signal.SIGCONT)
            return await calls

    assert [each["direct"] for each in asyncio.run(main())] == [True] * 8


def test_a_fork_works_on_both_sides_even_after_a_call_has_timed_out(server):
    script = """
import contextlib, os, signal, sys, tensorferry
client = tensorferry.Client(sys.argv[1], retries=0)
def calls():
    request = ("yield", [os.getpid(), ("route", None)])
    answers = [client.predict("probe", request) for _ in range(50)]
    return all(pid == os.getpid() and about["direct"] for pid, about in answers)
for times_out in (False, True):
    calls()
    if times_out:
        with contextlib.suppress(tensorferry.Timeout):
            client.predict("probe", ("sleep", 0.5), timeout=0.1)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not calls())
    print(calls(), os.waitpid(child, 0)[1])
"""
    said = subprocess.check_output([sys.executable, "-c", script, server.address], timeout=120)
    assert said.split() == [b"True", b"0"] * 2


def test_closing_ends_a_call_in_flight(server, client):
    with ThreadPoolExecutor(1) as pool, busy(server):
        call = pool.submit(route, client)
        await_queued(server, "probe", 1)
        client.close()
        assert "closed" in str(call.exception(30))
        await_queued(server, "probe", 0)
    with pytest.raises(tensorferry.Unavailable, match="closed"):
        route(client)


def test_leaving_map_drops_its_waiting_calls_and_spares_the_rest(server, client, tmp_path):
    marks, gate = tmp_path / "marks", tmp_path / "gate"
    held = "yield", [("mark", (str(marks), 0, 1)), ("await_file", str(gate))]
    begun, sent = tmp_path / "begun", tmp_path / "sent"

    def requests():
        yield "yield", [("mark", (str(begun), 0, 1)), ("await_file", str(sent))]
        assert eventually(begun.exists)
        yield from [held] * 6
        await_queued(server, "probe", 6)
        sent.touch()

    with ThreadPoolExecutor(1) as pool:
        try:
            results = client.map("probe", requests())
            next(results)
            assert eventually(marks.exists)
            other = pool.submit(client.predict, "probe", ("echo", 7))
            await_queued(server, "probe", 6)
            results.close()
            await_queued(server, "probe", 1)
        finally:
            gate.touch()
        assert other.result() == 7
    assert marks.read_text() == "x"


@pytest.mark.parametrize("shared_memory", [None, False])
def test_cancelling_one_call_in_seven_fails_no_other(server, shared_memory):
    async def keep_calling(client, first):
        for number in range(first, first + 35):
            x = torch.full((MIB,), number % 256, dtype=torch.uint8)
            call = asyncio.create_task(client.predict("batching", ("echo", x)))
            if number % 7:
                assert torch.equal(await call, x)
            else:
                await asyncio.sleep(number % 5 / 1000)
                call.cancel()

    async def main():
        options = {"direct": True, "retries": 0, "shared_memory": shared_memory}
        async with tensorferry.AsyncClient(server.address, **options) as client:
            await asyncio.gather(*(keep_calling(client, task * 100) for task in range(8)))

    asyncio.run(main())
