"""The front and the zygote: what they load, and that nothing outlives them."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import tensorferry
from tensorferry.engines.native.zygote import Zygote
from tests.native.helpers import (
    CLOSING,
    MIB,
    await_queued,
    busy,
    call_frame,
    front_of,
    has_ended,
    many_descriptors,
    plain_call,
    ready_workers,
    route,
    upgraded,
)
from tests.served.helpers import eventually, holdings


def zygote_of(server):
    [zygote] = [
        p for p in front_of(server).children() if "tensorferry.worker.zygote" in p.cmdline()
    ]
    return zygote


def test_the_front_never_imports_torch(server):
    with server.client() as direct, server.client(direct=False) as by_grpc:
        for client in (direct, by_grpc):
            client.predict("probe", ("echo", bytes(MIB)))
    assert plain_call(server, "plain")["pid"]
    assert server.status()
    assert "libtorch" not in Path(f"/proc/{front_of(server).pid}/maps").read_text()
    assert "libtorch" in Path(f"/proc/{zygote_of(server).pid}/maps").read_text()


def test_the_zygote_has_started_nothing_that_a_fork_would_break(server):
    assert plain_call(server, "plain")["inherited"] == {"base_handler": False, "cuda": False}
    assert zygote_of(server).num_threads() == 1


def test_a_worker_holds_no_socket_but_its_own(server):
    for pid in ready_workers(server, "pair"):
        links = [str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()]
        assert sum(link.startswith("socket:") for link in links) == 1


FAILS_THE_THIRD_FORK = """
import itertools, os
def fork(real=os.fork, numbers=itertools.count(1)):
    if next(numbers) == 3:
        raise BlockingIOError(11, "no room")
    return real()
os.fork = fork
"""


def test_a_zygote_outlasts_a_full_socket_and_a_failed_fork(tmp_path, monkeypatch, capfd):
    """Its socket also has a high number, as it has in a front with many connections."""
    (tmp_path / "sitecustomize.py").write_text(FAILS_THE_THIRD_FORK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    class Child:
        def __init__(self):
            self.code = asyncio.get_running_loop().create_future()

        def forked(self, pid):
            assert pid > 0

        def ended(self, code):
            self.code.set_result(code)

    async def main():
        with contextlib.ExitStack() as stack:
            for _ in range(1100):
                stack.enter_context(socket.socket())
            connection = (zygote := Zygote()).start()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        children, (near, far) = [Child() for _ in range(20)], socket.socketpair()
        near.close()  # so each worker ends at once
        with far, open(os.devnull, "wb") as output:  # noqa: PTH123
            os.write(page := os.memfd_create("page"), bytes(2))
            for child in children:
                zygote.fork(child, [far.fileno(), page, output.fileno()])
            os.close(page)
        try:
            return await asyncio.wait_for(asyncio.gather(*(c.code for c in children)), 120)
        finally:
            connection.close()
            zygote._process.wait(60)

    with many_descriptors():
        assert asyncio.run(main()) == [0, 0, os.EX_OSERR] + [0] * 17
    assert "no process could be started for a worker: [Errno 11] no room" in capfd.readouterr().err


def test_a_killed_zygote_is_replaced_and_a_killed_front_leaves_nothing(probe_archive, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with tensorferry.serve(probe_archive) as server:
        assert zygote_of(server).num_threads() == 1
        [worker] = zygote_of(server).children()
        with busy(server) as started, upgraded(server, call_frame(("route",))) as waiting:
            await_queued(server, "probe", 1)
            zygote_of(server).kill()
            assert "Worker died" in started.failure()["message"]
            assert waiting.reply()["pid"] != worker.pid
        assert eventually(lambda: has_ended(worker))

        with server.client() as client:
            orphan = psutil.Process(client.predict("probe", ("fork",)))
            orphan.parent().kill()
            client.predict("probe", ("fork",))
            client.predict("probe", ("echo", bytes(MIB)))
            assert any(holdings(route(client)["pid"]))
        with busy(server):
            family = [orphan, zygote_of(server), *zygote_of(server).children(recursive=True)]
            front_of(server).kill()
            # A segment has no name, so it ends with the last process that holds it.
            assert eventually(lambda: all(map(has_ended, family)))


def test_nothing_outlives_the_process_that_called_serve(probe_archive):
    script = """
import sys, tensorferry
server = tensorferry.serve(sys.argv[1])
with server.client() as client:
    client.predict("probe", ("fork",))
    print(server.key_file.parent, flush=True)
    client.predict("probe", ("sleep", 600), timeout=600)
"""
    command = [sys.executable, "-c", script, probe_archive]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        try:
            folder = Path(parent.stdout.readline().strip())
            family = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert len(family) >= 4
    assert eventually(lambda: all(map(has_ended, family)))
    assert not folder.exists()


def test_stopping_answers_the_calls_that_have_come_and_leaves_nothing(probe_archive):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        server = stack.enter_context(tensorferry.serve(probe_archive))
        family = [front_of(server), *front_of(server).children(recursive=True)]
        ways = [{}, {"shared_memory": False}, {"direct": False}]
        clients = [stack.enter_context(server.client(retries=0, **way)) for way in ways]
        idle, large = stack.enter_context(upgraded(server)), bytes(range(256)) * 2**15
        with busy(server) as started:
            calls = [pool.submit(client.predict, "probe", ("echo", large)) for client in clients]
            await_queued(server, "probe", 3)
            stopping = pool.submit(server.stop)
            assert idle.frame().kind == CLOSING
        assert started.frames_read
        assert [call.result() == large for call in calls] == [True] * 3
        stopping.result()
    assert all(map(has_ended, family))


@pytest.mark.parametrize("source", ["a worker", "front"])
def test_a_log_that_nobody_reads_is_dropped_and_says_so(source):
    script = """
import logging, sys
from tensorferry.engines.native.reporting import log
with log.to_stdout("text"):
    own = logging.getLogger("tensorferry")
    for _ in range(1000):
        own.info("x" * 2**16, extra={"source": sys.argv[1]})
    print(file=sys.stderr, flush=True)
    while sys.stdin.readline():
        own.info("the end", extra={"source": sys.argv[1]})
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, source], text=True, **pipes) as front:
        assert front.stderr.readline() == "\n"  # so it was not held up
        lines = [front.stdout.readline() for _ in range(100)]
        front.stdin.write("\n")
        front.stdin.close()
        lines += front.stdout.readlines()
    *kept, note, last = lines
    assert len(kept) < 300
    assert f"WARNING front - {1000 - len(kept)} lines were dropped" in note
    assert last.endswith(f"INFO {source} - the end\n")
