import contextlib
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import tensorferry
from tensorferry.protocol import pool
from tests.compat import zip_equal
from tests.served.helpers import each_protocol, eventually, holdings, route_of, worker_pid
from tests.values import assert_same, noise

pytestmark = pytest.mark.engines("native", "torchserve")
only_the_client = pytest.mark.engines("native")  # the server has no part in the outcome

MIB = 2**20


@pytest.fixture
def shared(server, direct):
    with server.client(direct=direct, shared_memory=True, retries=0) as connected:
        filled(connected, 0)  # the first call shows how much room such a reply takes
        yield connected


@pytest.fixture(scope="module")
def trio(probe_archive, engine):
    with tensorferry.serve(probe_archive, workers=3, engine=engine) as running:
        yield running


def filled(client, number, seconds=0, **options):
    return client.predict("probe", ("fill", (seconds, number, 2 * MIB)), **options)


def test_plain_predict_sends_only_references(by_grpc):
    large = noise(torch.float32, 2 * MIB)
    for _ in range(3):
        assert_same(by_grpc.predict("probe", ("echo", large)), large)
    name, sent, received = by_grpc.rpcs[-1]
    assert name == "Predictions"
    assert sent + received < 1000


@only_the_client
@each_protocol
def test_a_result_lasts_while_any_view_does_and_is_then_reused(shared):
    result = filled(shared, 1)
    address, view = result.data_ptr(), result[5:9].numpy()[::2]
    del result
    assert all(filled(shared, number).data_ptr() != address for number in range(2, 9))
    assert view.tolist() == [1, 1]
    del view
    assert filled(shared, 9).data_ptr() == address


@only_the_client
@each_protocol
def test_results_outlive_the_client_and_take_few_descriptors(server, direct):
    gc.collect()
    before = holdings(os.getpid())
    with server.client(shared_memory=True, direct=direct) as client:
        results = [filled(client, number) for number in range(200)]
        assert 0 < holdings(os.getpid())[0] - before[0] <= 140
    assert all(bool((result == number).all()) for number, result in enumerate(results))
    del results
    assert holdings(os.getpid()) == before


@each_protocol
def test_a_call_that_timed_out_cannot_write_into_a_later_result(trio, direct):
    def all_are_free():
        request = ("yield", [("sleep", 0.05), ("status", None)])
        return len({values[1]["pid"] for values in client.map("probe", [request] * 6)}) == 3

    with trio.client(direct=direct) as client:
        assert eventually(all_are_free)
        for number in range(6):  # so that the workers have mapped the one idle segment
            filled(client, number)
        with pytest.raises(tensorferry.Timeout):
            filled(client, 66, seconds=1, timeout=0.2)
        later = filled(client, 7)
        assert eventually(all_are_free)
        assert bool((later == 7).all())


@pytest.mark.parametrize("shared_memory", [None, False])
@each_protocol
def test_several_workers_and_threads_never_cross(trio, shared_memory, direct):
    with trio.client(shared_memory=shared_memory, direct=direct) as client:

        def call(seed):
            x = noise(torch.uint8, [10, 70_000, MIB + 9000, 3 * MIB][seed % 4] + seed, seed=seed)
            if seed % 3:
                return x, client.predict("probe", ("echo", x))
            return x.fill_(seed % 256), client.predict("probe", ("fill", (0, seed % 256, len(x))))

        with ThreadPoolExecutor(6) as pool:
            pairs = list(pool.map(call, range(300)))
    assert all(torch.equal(*pair) for pair in pairs)


@each_protocol
def test_an_input_that_the_model_keeps_is_not_overwritten(shared):
    first, second = noise(torch.uint8, 2 * MIB, seed=1), noise(torch.uint8, 2 * MIB, seed=2)
    shared.predict("probe", ("keep", first))
    for _ in range(3):
        shared.predict("probe", ("echo", second))
    assert_same(shared.predict("probe", ("kept",)), first)
    shared.predict("probe", ("keep", None))


@each_protocol
def test_it_works_after_a_worker_restarts(shared):
    large = noise(torch.uint8, 2 * MIB)
    before = shared.predict("probe", ("echo", large))
    with pytest.raises(tensorferry.Unavailable):
        shared.predict("probe", ("die", large))
    assert_same([before, shared.predict("probe", ("echo", large))], [large, large])


@each_protocol
def test_descriptors_and_mappings_stay_flat_over_10_000_calls(server, shared):
    processes = [psutil.Process(), psutil.Process(worker_pid(shared))]
    tensors = [noise(torch.uint8, size) for size in (70_000, 200_000, MIB + 50_000)]

    def after(calls):
        for count in range(calls):
            x = tensors[count % 3]
            assert shared.predict("probe", ("echo", x))[-1] == x[-1]
        return [number for p in processes for number in (p.num_fds(), *holdings(p.pid))]

    early, late = after(300), after(10_000)
    assert all(0 < second <= first for first, second in zip_equal(early, late))


def caller_process(server, direct, code):
    script = f"""
import os, resource, sys, time, torch, tensorferry
def connect(**options): return tensorferry.Client({server.address!r}, direct={direct}, **options)
x = torch.rand(2**20)
{code}"""
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


@each_protocol
def test_a_killed_caller_leaves_nothing_in_the_worker(server, wire, direct):
    def segments_of(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:tensorferry" in line}  # their inodes

    worker = worker_pid(wire)
    code = "c = connect(shared_memory=True); y = [c.predict('probe', ('echo', x)) for _ in 'ab']"
    with caller_process(server, direct, f"{code}; print(flush=True); time.sleep(60)") as caller:
        caller.stdout.readline()
        mapped = segments_of(worker) & segments_of(caller.pid)
        caller.kill()
    assert len(mapped) >= 2
    assert eventually(lambda: not mapped & segments_of(worker))


QUIET_THEN_LOUD = """
client = connect(**key)
print(all(torch.equal(client.predict("probe", ("echo", x)), x) for _ in range(3)))
try: connect(shared_memory=True, **key).predict("probe", ("echo", x))
except tensorferry.Unavailable as error: print(error)
"""


@only_the_client
@each_protocol
def test_without_space_it_takes_the_wire_or_says_why(server, direct):
    limit = "key = {}; resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))"
    with caller_process(server, direct, limit + QUIET_THEN_LOUD) as caller:
        assert caller.stdout.read().splitlines() == [
            "True",
            "shared_memory=True, but no segment could be made: File too large",
        ]


@each_protocol
def test_from_another_container_it_takes_the_wire_or_says_why(server, direct):
    container = ["unshare", "--user", "--pid", "--fork"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a pid namespace")
    script = f"""
import torch, tensorferry
def connect(**options): return tensorferry.Client({server.address!r}, direct={direct}, **options)
x, key = torch.rand(2**20), {{}}
{QUIET_THEN_LOUD}"""
    output = subprocess.check_output([*container, sys.executable, "-c", script], text=True)
    assert output.startswith("True\nshared_memory=True, but the worker cannot reach")


def test_the_server_can_turn_it_off(probe_archive, engine):
    large = noise(torch.uint8, 2 * MIB)
    with tensorferry.serve(probe_archive, shared_memory=False, engine=engine) as server:
        for direct in (None, False):
            client, timing = server.client(direct=direct), {}
            for _ in range(3):
                assert_same(client.predict("probe", ("echo", large), timing=timing), large)
                assert not timing["shared_memory"]
            with pytest.raises(tensorferry.Unavailable, match="the server has turned it off"):
                server.client(shared_memory=True, direct=direct).predict("probe", ("echo", 1))

        # A client that had reason to think otherwise, as behind a load balancer.
        client = server.client(direct=False)
        route_of(client, "probe")._shares = True
        assert_same(client.predict("probe", ("echo", large)), large)


@pytest.mark.filterwarnings("ignore:.*multi-threaded", "ignore:gRPC may abort")
@only_the_client
@each_protocol
def test_a_forked_childs_result_is_neither_written_nor_reused_under_it(shared):
    result = filled(shared, 1)
    readable, writable = os.pipe()
    if not (child := os.fork()):
        with contextlib.suppress(BaseException):
            os.read(readable, 1)
            os._exit(int(result.numpy().max() != 1 or result.numpy().min() != 1))
        os._exit(2)
    result.zero_()
    del result
    for _ in range(3):
        filled(shared, 2)
    os.write(writable, b"x")
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded", "ignore:gRPC may abort")
@only_the_client
@each_protocol
def test_a_forked_childs_write_stays_in_the_child(shared):
    result = [filled(shared, 1) for _ in range(2)][-1]
    if not (child := os.fork()):
        result.numpy()[:] = 0
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert bool((result == 1).all())


@only_the_client
@each_protocol
def test_kept_errors_keep_no_segments(shared):
    gc.collect()
    before, errors = holdings(os.getpid())[0], []
    for _ in range(40):
        with pytest.raises(tensorferry.InferenceError) as caught:
            shared.predict("probe", ("absent", torch.zeros(MIB)))
        errors.append(caught.value)
    assert holdings(os.getpid())[0] - before <= 4


@only_the_client
@each_protocol
def test_idle_segments_are_few_and_go_without_another_call(shared, monkeypatch):
    gc.collect()
    before = holdings(os.getpid())
    monkeypatch.setattr(pool, "_MAX_IDLE", 4)
    for step in range(1, 30):
        shared.predict("probe", ("echo", torch.zeros(step * 20_000)))
    assert 0 < holdings(os.getpid())[0] - before[0] <= 2 * (4 + 2)
    monkeypatch.setattr(pool, "_MAX_IDLE_S", 0)
    assert eventually(lambda: holdings(os.getpid()) <= before)


def test_another_handler_that_takes_over_never_answers_the_reference(by_grpc):
    large = noise(torch.uint8, 2 * MIB)
    route_of(by_grpc, "decoding")._shares = True
    assert_same(by_grpc.predict("decoding", large)[0], large)


@pytest.mark.engines("native")
def test_on_the_direct_protocol_any_handler_gets_shared_memory(client):
    large, timing = noise(torch.uint8, 2 * MIB), {}
    for _ in range(2):
        assert_same(client.predict("decoding", large, timing=timing)[0], large)
        assert timing["shared_memory"]
