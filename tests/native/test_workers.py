"""Workers that hang, fill up, die, come, go and stop, under direct calls."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import tensorferry
from benchmarks.timing import DIRECT_PORTS
from tests.native.helpers import Raw, go_direct, live_lease, manage, route
from tests.served.helpers import eventually


def test_torchserve_times_out_a_worker_that_hangs_in_a_direct_call(client):
    go_direct(client, "strict")
    before = route(client, "strict")["pid"]
    with pytest.raises(tensorferry.Unavailable, match=r"died during the call.*responseTimeout"):
        client.predict("strict", ("sleep", 100))
    client.wait_ready("strict")
    go_direct(client, "strict")
    assert route(client, "strict")["pid"] != before


def test_a_full_queue(server):
    def calls(client):
        go_direct(client, "strict")
        with ThreadPoolExecutor(8) as pool:
            return [pool.submit(client.predict, "strict", ("sleep", 0.1)) for _ in range(8)]

    with server.client(retries=0) as hasty, server.client() as patient:
        errors = [call.exception() for call in calls(hasty) if call.exception()]
        assert [call.result() for call in calls(patient)] == [None] * 8
    assert 0 < len(errors) < 8
    assert all(type(e) is tensorferry.Unavailable and "queue is full" in str(e) for e in errors)


def test_work_whose_caller_has_gone_is_skipped(server, tmp_path):
    mark = ("mark", (str(tmp_path / "marks"), 0, 1))

    async def main():
        async with tensorferry.AsyncClient(server.address, direct=True) as client:
            while not all(
                r["direct"] for r in await asyncio.gather(*(route(client) for _ in "abc"))
            ):
                pass
            busy = asyncio.create_task(client.predict("probe", ("sleep", 0.45)))
            await asyncio.sleep(0.1)
            cancelled = asyncio.create_task(client.predict("probe", mark))
            with pytest.raises(tensorferry.Timeout):
                await client.predict("probe", mark, timeout=0.05)
            cancelled.cancel()
            await busy
            await route(client)

    asyncio.run(main())
    assert not (tmp_path / "marks").exists()


def test_a_call_outlives_its_worker_only_with_retries(server, client, tmp_path):
    go_direct(client)
    with pytest.raises(tensorferry.Unavailable, match="died during the call"):
        client.predict("probe", ("die",))
    with server.client() as patient:
        go_direct(patient)
        assert patient.predict("probe", ("die_once", str(tmp_path / "mark")))
    go_direct(client)


def test_a_call_that_cannot_have_started_needs_no_retry(client):
    go_direct(client, "pair")
    orphan = client.predict("pair", ("fork",))
    worker = psutil.Process(orphan).parent()
    assert eventually(lambda: len({route(client, "pair")["pid"] for _ in range(4)}) == 2)
    time.sleep(0.1)  # for a renewal to end, which could be with the worker
    worker.kill()
    assert eventually(lambda: not worker.is_running())
    try:
        assert worker.pid not in {route(client, "pair", timeout=20)["pid"] for _ in range(20)}
    finally:
        os.kill(orphan, signal.SIGKILL)  # until then, TorchServe does not see the worker's end
    assert eventually(lambda: len({route(client, "pair")["pid"] for _ in range(4)}) == 2, 60)


def test_calls_follow_added_and_removed_workers(server):
    def pids():
        routes = client.map("twice", [("route",)] * 12, version="2.0", in_flight=4)
        return {r["pid"] for r in routes if r["direct"]}

    with server.client(timeout=60) as client, ThreadPoolExecutor(1) as pool:
        for count in (2, 1):
            scale = f"models/twice/2.0?min_worker={count}&synchronous=true"
            scaling = pool.submit(manage, server, scale)
            while not scaling.done():
                pids()
            scaling.result()
            assert eventually(lambda count=count: len(pids()) == count)


@pytest.mark.parametrize("shared_memory", [None, False])
def test_stopping_waits_for_direct_calls(probe_archive, shared_memory):
    with (
        tensorferry.serve(probe_archive, direct_ports=DIRECT_PORTS) as server,
        server.client(retries=0, shared_memory=shared_memory) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        assert eventually(lambda: all(r["direct"] for r in pool.map(route, [client] * 3)))
        request = ("yield", [("sleep", 1.5), ("route", None)])
        calls = [pool.submit(client.predict, "probe", request) for _ in range(3)]
        time.sleep(0.3)
        server.stop()
        assert any([call.result()[1]["direct"] for call in calls])  # noqa: C419


def test_a_fork_just_after_direct_calls_works_on_both_sides(server):
    script = """
import os, signal, sys, time, tensorferry
client = tensorferry.Client(sys.argv[1], direct=True, retries=0)
def calls(seconds):
    end, direct = time.monotonic() + seconds, False
    while time.monotonic() < end:
        pid, about = client.predict("probe", ("yield", [os.getpid(), ("route", None)]))
        assert pid == os.getpid()
        direct |= about["direct"]
    return direct
for _ in range(4):
    while not client.predict("probe", ("route",))["direct"]: pass
    time.sleep(0.55)
    client.predict("probe", ("route",))  # which starts a renewal
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(not calls(1.2))
    print(calls(1.2), os.waitpid(child, 0)[1])
"""
    said = subprocess.check_output([sys.executable, "-c", script, server.address], timeout=120)
    assert said.split() == [b"True", b"0"] * 4


def test_closing_ends_a_direct_call_in_flight(client):
    go_direct(client)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.predict, "probe", ("sleep", 0.45))
        time.sleep(0.1)
        client.close()
    assert "closed" in str(call.exception())
    with pytest.raises(tensorferry.Unavailable, match="closed"):
        route(client)


def test_a_caller_that_left_while_the_frontend_had_the_worker_is_skipped(server, client, tmp_path):
    with server.client(direct=False) as other, ThreadPoolExecutor(1) as pool:
        route(other), go_direct(client)
        busy = pool.submit(other.predict, "probe", ("sleep", 0.45))
        time.sleep(0.1)
        with pytest.raises(tensorferry.Timeout):
            client.predict("probe", ("mark", (str(tmp_path / "marks"), 0, 1)), timeout=0.1)
        busy.result()
    go_direct(client)
    assert not (tmp_path / "marks").exists()


def test_a_worker_that_is_out_of_descriptors_still_answers(server):
    lease = live_lease(server)
    with server.client(direct=False) as client:
        worker = psutil.Process(route(client)["pid"])
    limits = worker.rlimit(psutil.RLIMIT_NOFILE)
    worker.rlimit(psutil.RLIMIT_NOFILE, (worker.num_fds() + 2, limits[1]))
    crowd = [Raw(lease) for _ in range(40)]
    try:
        with server.client(retries=0) as client:
            assert [client.predict("probe", ("echo", n)) for n in range(5)] == list(range(5))
    finally:
        worker.rlimit(psutil.RLIMIT_NOFILE, limits)
        for raw in crowd:
            raw.socket.close()
    with server.client() as client:
        go_direct(client)


def test_a_renewal_that_waits_on_the_worker_does_not_spoil_a_fork(server):
    script = """
import contextlib, os, sys, tensorferry
client = tensorferry.Client(sys.argv[1])
while not client.predict("probe", ("route",))["direct"]: pass
with contextlib.suppress(tensorferry.Timeout): client.predict("probe", ("sleep", 3), timeout=0.8)
if not (child := os.fork()): os._exit(client.predict("probe", ("echo", 7)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script, server.address], timeout=60)
        == b"7\n"
    )


def test_leaving_map_drops_its_waiting_calls_and_spares_the_rest(client, tmp_path):
    marks = tmp_path / "marks"

    def requests():
        yield "echo", 0
        yield from [("mark", (str(marks), 0.2, 1))] * 7

    assert eventually(lambda: all(r["direct"] for r in client.map("probe", [("route",)] * 16)))
    with ThreadPoolExecutor(1) as pool:
        results = client.map("probe", requests())
        assert next(results) == 0
        other = pool.submit(client.predict, "probe", ("echo", 7))
        results.close()
        assert other.result() == 7
    time.sleep(1.5)
    assert not marks.exists() or len(marks.read_text()) < 7


@pytest.mark.parametrize("shared_memory", [None, False])
def test_cancelling_one_call_in_seven_fails_no_other(server, shared_memory):
    async def keep_calling(client, first):
        for number in range(first, first + 70):
            x = torch.full((2**20,), number % 256, dtype=torch.uint8)
            call = asyncio.create_task(client.predict("probe", ("echo", x)))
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
