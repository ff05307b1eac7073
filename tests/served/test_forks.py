import pickle
import subprocess
import sys

import pytest
import torch

from tests.served.helpers import each_protocol

pytestmark = pytest.mark.engines("native")  # what gRPC does at a fork is the same on any engine

PRELUDE = """
import asyncio, functools, os, signal, sys, threading, time, numpy, tensorferry
options = {"direct": {"True": True, "False": False}.get(sys.argv[2]), "arrays": "numpy"}
Client = functools.partial(tensorferry.Client, sys.argv[1], **options)
AsyncClient = functools.partial(tensorferry.AsyncClient, sys.argv[1], **options)
client = Client()
x = numpy.arange(300_000)

def echo():
    return bool((client.predict("probe", ("echo", x)) == x).all())

def in_child():
    if not (child := os.fork()):
        signal.alarm(20)
        try: print(echo(), flush=True)
        except tensorferry.Error as error: print(error, flush=True)
        client.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def lines_of(server, code, direct):
    command = [sys.executable, "-c", PRELUDE + code, server.address, str(direct)]
    return subprocess.check_output(command, text=True, timeout=120).splitlines()


FORKS_AT_ANY_TIME = """
import torch
in_child()
echo(), echo()
in_child()
loader = torch.utils.data.DataLoader(range(6), num_workers=2, collate_fn=lambda _: echo())
print(all(loader), flush=True)

results = []
slow = lambda: results.append(client.predict("probe", ("fill", (1, 7, 2**21))).min())
busy = threading.Thread(target=slow)
busy.start(), time.sleep(0.3)
in_child()
busy.join()
print(*results)
asyncio.run(AsyncClient().wait_ready("probe"))
sys.stdout.flush()
in_child()
print(echo())
"""


def test_on_the_native_server_a_child_works_whenever_it_is_forked(server):
    assert sorted(lines_of(server, FORKS_AT_ANY_TIME, None)) == ["7", *["True"] * 6]


def test_by_grpc_a_child_of_an_idle_parent_works_and_any_other_is_told_why_not(server):
    lines = lines_of(server, FORKS_AT_ANY_TIME, False)
    lines.remove("7")
    *idle, busy, after_asyncio, parent = lines
    assert [*idle, parent] == ["True"] * 4
    assert 'multiprocessing_context="spawn"' in busy
    assert after_asyncio == busy


def test_on_the_native_server_children_forked_amid_calls_spoil_none(server, monkeypatch):
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # so that any use of gRPC would fail
    code = """
async def main():
    twin, wrong = AsyncClient(retries=0), []
    async def keep_calling(number):
        while True:
            answer = await twin.predict("probe", ("echo", x + number))
            wrong.extend(numpy.flatnonzero(answer != x + number)[:1])
    tasks = [asyncio.create_task(keep_calling(number)) for number in range(3)]
    for _ in range(10):
        await asyncio.sleep(0.02)
        in_child()
    print(len(wrong), any(task.done() for task in tasks))
values = client.stream("probe", ("yield", [1, 2, 3]))
next(values)
asyncio.run(main())
print(*values)
"""
    assert lines_of(server, code, None) == [*["True"] * 10, "0 False", "2 3"]


def test_a_child_can_go_on_with_its_parents_async_client(server):
    code = """
twin = AsyncClient(retries=0)
ask = lambda number: print(asyncio.run(twin.predict("probe", ("echo", number))), flush=True)
ask(1)
if not (child := os.fork()):
    signal.alarm(20), ask(2), os._exit(0)
os.waitpid(child, 0)
ask(3)
"""
    assert lines_of(server, code, None) == ["1", "2", "3"]


def test_a_client_can_be_sent_to_a_spawned_worker(server):
    with server.client(timeout=7) as client, pickle.loads(pickle.dumps(client)) as copy:
        client.close()
        assert copy.predict("probe", ("echo", torch.ones(1))) == 1
        assert copy._timeout == 7


def test_without_grpcs_fork_support_a_child_is_told_why(server, monkeypatch):
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    assert "GRPC_ENABLE_FORK_SUPPORT is off" in lines_of(server, "echo(), in_child()", False)[0]


def test_children_forked_during_async_calls_live(server, monkeypatch):
    monkeypatch.delenv("GRPC_POLL_STRATEGY", raising=False)
    code = """
async def main():
    twin = AsyncClient()
    await twin.predict("probe", ("echo", 1))  # a fork while gRPC connects is a documented limit
    async def keep_calling():
        while True: await twin.predict("probe", ("echo", 1))
    tasks = [asyncio.create_task(keep_calling()) for _ in range(4)]
    for _ in range(40):
        await asyncio.sleep(0.02)
        if not (child := os.fork()):
            time.sleep(0.02), os._exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
asyncio.run(main())
"""
    assert lines_of(server, code, False) == ["0"] * 40


def test_other_libraries_can_use_grpc_in_the_child_of_an_async_caller(server):
    code = """
import grpc
asyncio.run(AsyncClient().wait_ready("probe"))
if not (child := os.fork()):
    signal.alarm(20)
    ping = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Ping"
    try: grpc.insecure_channel(sys.argv[1]).unary_unary(ping)(b"", timeout=15)
    except grpc.RpcError as error: print(error.code().name, flush=True)
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert lines_of(server, code, False) == ["PERMISSION_DENIED", "0"]  # the server's own answer


@each_protocol
def test_a_caller_can_run_other_programs(server, monkeypatch, direct):
    monkeypatch.delenv("GRPC_POLL_STRATEGY", raising=False)
    code = """
import subprocess
echo()
print(*{subprocess.run(["true"]).returncode for _ in range(300)})
client.close()
print(*{subprocess.run(["true"]).returncode for _ in range(300)})
"""
    assert lines_of(server, code, direct) == ["0", "0"]


@pytest.mark.skipif(sys.version_info < (3, 10), reason="tensorferry always chooses the poller here")
def test_a_fork_warns_if_grpc_began_with_its_default_poller(server, monkeypatch):
    monkeypatch.delenv("GRPC_POLL_STRATEGY", raising=False)
    code = """
import warnings
echo()
asyncio.run(AsyncClient().wait_ready("probe"))
with warnings.catch_warnings(record=True) as caught:
    if not (child := os.fork()):
        os._exit(0)
os.waitpid(child, 0)
print(*(warning.message for warning in caught))
"""
    assert "set GRPC_POLL_STRATEGY=poll" in lines_of(server, code, False)[0]
