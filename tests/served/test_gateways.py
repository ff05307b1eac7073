"""A real server, behind something that fails calls in its own ways."""

import asyncio
import contextlib
import gc
import itertools
import select
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import tensorferry
from tensorferry.client.grpc.envelope import SERVICE
from tests.served.helpers import each_protocol, eventually, key_of
from tests.strangers import grpc_listener, port_of

pytestmark = pytest.mark.engines("native")  # the server has no part in these failures

DATA, RST_STREAM, CANCEL, INTERNAL_ERROR = 0, 3, 8, 2


@contextlib.contextmanager
def resetting_once(server, code):
    """Relays one connection, and turns its first large reply into a reset."""
    host, port = server.address.split(":")

    def relay(listener):
        with listener.accept()[0] as near, socket.create_connection((host, port)) as far:
            answers = threading.Thread(target=relay_answers, args=(far, near))
            answers.start()
            with contextlib.suppress(OSError):
                while data := near.recv(2**16):
                    far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)
            answers.join()

    def relay_answers(far, near):
        has_reset = False
        with contextlib.suppress(OSError), far.makefile("rb") as frames:
            while head := frames.read(9):
                body = frames.read(int.from_bytes(head[:3], "big"))
                if head[3] == DATA and len(body) > 1000 and not has_reset:
                    head = bytes([0, 0, 4, RST_STREAM, 0]) + head[5:]
                    body, has_reset = struct.pack("!I", code), True
                near.sendall(head + body)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("code", [CANCEL, INTERNAL_ERROR])
def test_a_reset_is_not_too_large_and_is_tried_again(server, token, code):
    request = ("echo", bytes(10_000))
    with (
        resetting_once(server, code) as address,
        tensorferry.Client(address, token=token, retries=0, direct=False) as client,
        pytest.raises(tensorferry.Unavailable, match="RST_STREAM"),
    ):
        client.predict("probe", request)
    with (
        resetting_once(server, code) as address,
        tensorferry.Client(address, token=token, direct=False) as client,
    ):
        assert client.predict("probe", request) == request[1]


@contextlib.contextmanager
def gateway(server, check):
    """Yields its address. It forwards each call, with the key, unless `check` aborts it."""

    def forward(request, context):
        check(context)
        metadata = [("authorization", f"Bearer {key_of(server)}")]
        return channel.unary_unary(f"{SERVICE}/Predictions")(request, metadata=metadata)

    with (
        grpc.insecure_channel(server.address) as channel,
        grpc_listener("127.0.0.1:0", forward) as port,
    ):
        yield f"127.0.0.1:{port}"


def test_wait_ready_without_a_timeout_outlasts_a_gateways_deadline(server):
    tries = itertools.count()

    def check(context):
        if next(tries) < 2:
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "upstream timeout")

    with gateway(server, check) as address, tensorferry.Client(address, timeout=None) as client:
        with pytest.raises(tensorferry.Timeout, match="no answer in time"):
            client.predict("probe", ("echo", 1))
        client.wait_ready("probe", timeout=None)
    assert next(tries) == 3


def test_unauthenticated_is_a_refused_key(server):
    current = {"token": "old"}

    def check(context):
        if dict(context.invocation_metadata())["authorization"] != "Bearer new":
            current["token"] = "new"
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "Jwt is expired")

    with gateway(server, check) as address:
        with tensorferry.Client(address, token=lambda: current["token"], retries=0) as client:
            assert client.predict("probe", ("echo", 1)) == 1
        with (
            tensorferry.Client(address, token="old") as client,
            pytest.raises(tensorferry.Unauthorized, match="token is wrong or has expired"),
        ):
            client.wait_ready("probe")


class Middlebox(socketserver.ThreadingTCPServer):
    """Relays connections. After `forget`, those that are open carry nothing, and stay open."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.far = "127.0.0.1", port_of(server.address)
        self.open, self.forgotten = set(), set()

    def forget(self):
        self.forgotten |= self.open

    def has_one_connection(self):
        gc.collect()  # a failed RPC keeps its connection for as long as its exception lives
        return len(self.open) == 1

    def finish_request(self, near, _):
        self.open.add(near)
        with contextlib.suppress(OSError), socket.create_connection(self.far) as far:
            other = {near: far, far: near}
            while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                if near not in self.forgotten:
                    other[source].sendall(data)
        self.open.discard(near)


@pytest.fixture
def middlebox(server):
    with Middlebox(server) as box:
        threading.Thread(target=box.serve_forever, args=[0.01]).start()
        yield box
        box.shutdown()


@pytest.mark.parametrize("way", ["predict", "stream"])
@each_protocol
def test_a_dropped_connection_costs_one_call(middlebox, token, way, direct):
    def echo(timeout):
        answer = getattr(client, way)("probe", ("echo", 1), timeout=timeout)
        return answer if way == "predict" else list(answer).pop()

    with tensorferry.Client(middlebox.address, token=token, direct=direct, retries=0) as client:
        for _ in range(2):
            assert echo(10) == 1
            middlebox.forget()
            with pytest.raises(tensorferry.Timeout):
                echo(0.2)
        assert echo(10) == 1
        assert eventually(middlebox.has_one_connection)


@pytest.mark.parametrize("way", ["predict", "stream", "wait_for"])
@each_protocol
def test_a_dropped_connection_costs_one_async_call(middlebox, token, way, direct):
    async def echo(client, timeout):
        if way == "stream":
            return [x async for x in client.stream("probe", ("echo", 1), timeout=timeout)].pop()
        if way == "wait_for":
            return await asyncio.wait_for(client.predict("probe", ("echo", 1), timeout=2), timeout)
        return await client.predict("probe", ("echo", 1), timeout=timeout)

    async def main():
        async with tensorferry.AsyncClient(middlebox.address, token=token, direct=direct) as client:
            assert await echo(client, 10) == 1
            middlebox.forget()
            with pytest.raises((tensorferry.Timeout, asyncio.TimeoutError)):
                await echo(client, 0.2)
            assert await echo(client, 10) == 1
            assert await asyncio.to_thread(eventually, middlebox.has_one_connection)

    asyncio.run(main())


@each_protocol
def test_a_timeout_leaves_the_other_calls_on_its_connection_running(
    middlebox, token, tmp_path, direct
):
    began, go = tmp_path / "began", tmp_path / "go"
    with (
        tensorferry.Client(middlebox.address, token=token, direct=direct, retries=0) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        client.wait_ready("probe")
        slow = pool.submit(
            client.predict,
            "probe",
            ("yield", [("mark", (str(began), 0, 1)), ("await_file", str(go))]),
        )
        assert eventually(began.exists)
        with pytest.raises(tensorferry.Timeout):
            client.predict("batched", ("echo", 1), timeout=0.2)
        assert client.predict("decoding", 1)[0] == 1
        assert eventually(lambda: len(middlebox.open) == 2)
        go.touch()
        assert slow.result()[-1] is None
        assert direct or eventually(middlebox.has_one_connection)
