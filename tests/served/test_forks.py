import pickle
import subprocess
import sys

import pytest
import torch

PRELUDE = """
import asyncio, os, signal, sys, threading, time, torch, tensorferry
client = tensorferry.Client(sys.argv[1])
x = torch.arange(300_000)

def echo():
    return bool((client.predict("probe", ("echo", x.numpy())).numpy() == x.numpy()).all())

def in_child():
    if not (child := os.fork()):
        signal.alarm(20)
        try: print(echo(), flush=True)
        except tensorferry.Error as error: print(error, flush=True)
        client.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def lines_of(server, code):
    command = [sys.executable, "-c", PRELUDE + code, server.address]
    return subprocess.check_output(command, text=True, timeout=120).splitlines()


def test_a_child_of_an_idle_parent_works_and_any_other_is_told_why_not(server):
    code = """
in_child()
echo(), echo()
in_child()
loader = torch.utils.data.DataLoader(range(6), num_workers=2, collate_fn=lambda _: echo())
print(all(loader), flush=True)

busy = threading.Thread(target=client.predict, args=("probe", ("sleep", 1)))
busy.start(), time.sleep(0.3)
in_child()
busy.join()
asyncio.run(tensorferry.AsyncClient(sys.argv[1]).wait_ready("probe"))
in_child()
print(echo())
"""
    *idle, busy, after_asyncio, parent = lines_of(server, code)
    assert [*idle, parent] == ["True"] * 4
    assert 'multiprocessing_context="spawn"' in busy
    assert after_asyncio == busy


def test_a_client_can_be_sent_to_a_spawned_worker(server):
    with server.client(timeout=7) as client, pickle.loads(pickle.dumps(client)) as copy:
        client.close()
        assert copy.predict("probe", ("echo", torch.ones(1))) == 1
        assert copy._timeout == 7


def test_without_grpcs_fork_support_a_child_is_told_why(server, monkeypatch):
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    assert "GRPC_ENABLE_FORK_SUPPORT is off" in lines_of(server, "echo(), in_child()")[0]


def test_children_forked_during_async_calls_live(server, monkeypatch):
    monkeypatch.delenv("GRPC_POLL_STRATEGY", raising=False)
    code = """
async def main():
    twin = tensorferry.AsyncClient(sys.argv[1])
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
    assert lines_of(server, code) == ["0"] * 40


def test_other_libraries_can_use_grpc_in_the_child_of_an_async_caller(server):
    code = """
import grpc
asyncio.run(tensorferry.AsyncClient(sys.argv[1]).wait_ready("probe"))
if not (child := os.fork()):
    signal.alarm(20)
    ping = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Ping"
    try: grpc.insecure_channel(sys.argv[1]).unary_unary(ping)(b"", timeout=15)
    except grpc.RpcError as error: print(error.code().name, flush=True)
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert lines_of(server, code) == ["PERMISSION_DENIED", "0"]  # the server's own answer


def test_a_caller_can_run_other_programs(server, monkeypatch):
    monkeypatch.delenv("GRPC_POLL_STRATEGY", raising=False)
    code = """
import subprocess
echo()
print(*{subprocess.run(["true"]).returncode for _ in range(300)})
client.close()
print(*{subprocess.run(["true"]).returncode for _ in range(300)})
"""
    assert lines_of(server, code) == ["0", "0"]


@pytest.mark.skipif(sys.version_info < (3, 10), reason="tensorferry always chooses the poller here")
def test_a_fork_warns_if_grpc_began_with_its_default_poller(server, monkeypatch):
    monkeypatch.delenv("GRPC_POLL_STRATEGY", raising=False)
    code = """
import warnings
echo()
asyncio.run(tensorferry.AsyncClient(sys.argv[1]).wait_ready("probe"))
with warnings.catch_warnings(record=True) as caught:
    if not (child := os.fork()):
        os._exit(0)
os.waitpid(child, 0)
print(*(warning.message for warning in caught))
"""
    assert "set GRPC_POLL_STRATEGY=poll" in lines_of(server, code)[0]
