"""Nothing that one caller sends, or fails to read, stops the front or another caller."""

import asyncio
import contextlib
import json
import math
import os
import random
import socket
import threading
from pathlib import Path

import grpc
import psutil
import pytest

from tensorferry.front.transfers import Transfer, Transfers
from tests.native.helpers import (
    CLOSING,
    MAX_REQUEST,
    MIB,
    REPLY,
    SHARED,
    Memory,
    Raw,
    call_frame,
    frame,
    front_of,
    http_port_of,
    many_descriptors,
    message,
    port_of,
    posted,
    ready_workers,
    upgrade_head,
    upgraded,
    value_in,
)
from tests.served.helpers import eventually, key_of, log_so_far

PREDICTIONS = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_STRANGERS = 1024
ECHO = message(("echo", 1))
TO_PROBE = {"model": "probe"}


class Front:
    def __init__(self, server):
        self._server = server
        self.process = front_of(server)

    def assert_serves(self):
        for direct in (True, False):
            with self._server.client(direct=direct, retries=0) as client:
                assert client.predict("probe", ("echo", 7)) == 7
        with posted(self._server, "probe", message(("echo", 7))) as connection:
            assert value_in(connection.getresponse().read()) == 7

    def descriptors(self):
        """Without its segments, of which it keeps some for later calls."""
        count = 0
        for link in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                count += "memfd:" not in str(link.readlink())
        return count

    def memory(self, field="RssAnon"):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    def held(self):
        return self.memory() + self.memory("RssShmem")


@pytest.fixture
def front(server):
    """After the test, other callers are served, and the front holds no more than before."""
    front = Front(server)
    front.assert_serves()
    workers, descriptors, memory = (
        ready_workers(server, "probe"),
        front.descriptors(),
        front.memory(),
    )
    tracebacks = server.log().count("ERROR front -   Traceback")  # a handler's is a WARNING
    yield front
    front.assert_serves()
    assert log_so_far(server).count("ERROR front -   Traceback") <= tracebacks
    assert ready_workers(server, "probe") == workers
    assert eventually(lambda: front.descriptors() <= descriptors)
    assert eventually(lambda: front.memory() < memory + 32 * MIB)


@pytest.fixture(scope="module")
def silent(server):
    """Opened before the module's other tests, so that its wait costs no time."""
    with Raw(port_of(server)) as raw:
        raw.send(b"GET /v2/health/live HTTP/1.1\r\n")
        yield raw


pytestmark = pytest.mark.usefixtures("silent")


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"GET / HTTP/1.1\r\n" * 9, "expected a frame"),
        (b"TFd1" + frame(ECHO, TO_PROBE)[4:], "expected a frame"),
        (frame(ECHO, b" " * 4097), "expected a frame"),
        (frame(ECHO, TO_PROBE, kind=0), "expected the frame of a call"),
        (frame(ECHO, TO_PROBE, kind=REPLY), "expected the frame of a call"),
        (frame(ECHO, TO_PROBE, seconds=math.nan), "expected the frame of a call"),
        (frame(ECHO, TO_PROBE, size=MAX_REQUEST + 1), "larger than max_request_size"),
        (frame(ECHO, TO_PROBE, size=2**64 - 1), "larger than max_request_size"),
        (frame(ECHO, TO_PROBE) * 2, "a second call"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_bytes_that_are_no_call_cost_only_their_connection(server, front, data, why):
    with upgraded(server, data) as raw:
        assert why in raw.failure()["message"]
        assert raw.frame().kind == CLOSING


def test_damaged_frames(server, front):
    chance, whole = random.Random(0), call_frame(("echo", [1, b"bytes"]))
    for _ in range(200):
        damaged = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(chance.choice([24, 48, len(whole)]))] = chance.randrange(256)
        with upgraded(server, damaged) as raw:
            raw.socket.shutdown(socket.SHUT_WR)
            raw.read()


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (bytes(64), "expected gRPC or HTTP/1.1"),
        (b"\x16\x03\x01\x02\x00\x01", "expected gRPC or HTTP/1.1"),
        (b"\r\n\r\n", "expected gRPC or HTTP/1.1"),
        (call_frame(("echo", 1)), "expected gRPC or HTTP/1.1"),
        (b"GET / HTTP/1.1\r\nno colon\r\n\r\n", "expected gRPC or HTTP/1.1"),
        (upgrade_head("key", filler="x" * 2**14)[: 2**14], "under 16,384 bytes"),
    ],
    ids=range(6),
)
def test_a_malformed_opening_is_told_why(server, front, data, why):
    with Raw(port_of(server)) as raw:
        raw.send(data)
        status, _, document = raw.response()
        assert (status, why in document["error"]) == (400, True)
        assert raw.read() == b""


def test_noise_after_grpcs_preface(server, front):
    chance = random.Random(0)
    for _ in range(30):
        with Raw(port_of(server)) as raw:
            raw.send(HTTP2_PREFACE[: chance.choice([4, 24])] + chance.randbytes(2000))
            with contextlib.suppress(OSError):
                raw.socket.shutdown(socket.SHUT_WR)
            raw.read()


@pytest.mark.parametrize("port", [port_of, http_port_of])
@pytest.mark.parametrize(
    ("start", "filler"),
    [(b"GET /", b"a"), (b"GET / HTTP/1.1\r\nname: ", b"a"), (b"GET / HTTP/1.1\r\n", b"a: b\r\n")],
    ids=["path", "header", "headers"],
)
def test_an_endless_head_is_hung_up_on(server, front, port, start, filler):
    with Raw(port(server)) as raw:
        raw.send(start)
        with pytest.raises(ConnectionError):
            raw.socket.sendall(filler * (64 * MIB // len(filler)))


def test_requests_without_a_key_that_never_read_their_answers(server, front):
    before = front.memory()
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            raw = stack.enter_context(Raw(http_port_of(server)))
            raw.socket.setblocking(False)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                raw.socket.send(b"GET / HTTP/1.1\r\n\r\n" * 2**16)
        front.assert_serves()
        assert front.memory() < before + 32 * MIB


def post_head(server, framing):
    head = f"POST /predictions/probe HTTP/1.1\r\nauthorization: Bearer {key_of(server)}\r\n"
    return f"{head}{framing}\r\n\r\n".encode()


def test_bodies_past_the_limit(server, front):
    with Raw(http_port_of(server)) as raw:
        raw.send(post_head(server, f"content-length: {MAX_REQUEST + 1}"))
        assert raw.response()[0] == 413
    with Raw(http_port_of(server)) as raw:
        raw.send(post_head(server, "transfer-encoding: chunked"))
        for _ in range(MAX_REQUEST // MIB + 1):
            raw.send(b"%x\r\n%s\r\n" % (MIB, bytes(MIB)))
        assert raw.response()[0] == 413
    with grpc.insecure_channel(server.address) as channel:
        key = [("authorization", f"Bearer {key_of(server)}")]
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(PREDICTIONS)(bytes(MAX_REQUEST + MIB), metadata=key, timeout=60)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_large_grpc_request_without_a_key_is_not_taken_in(server, front):
    Path(f"/proc/{front.process.pid}/clear_refs").write_text("5")  # resets the peak
    before = front.memory("VmHWM")
    for method, code in [
        (PREDICTIONS, grpc.StatusCode.PERMISSION_DENIED),
        ("/grpc.health.v1.Health/Check", grpc.StatusCode.UNAVAILABLE),
    ]:
        options = [("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.insecure_channel(server.address, options)
        with channel, pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(method)(bytes(MAX_REQUEST), timeout=60)
        assert caught.value.code() == code
    assert front.memory("VmHWM") < before + MAX_REQUEST * 3 // 4


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_request_is_inflated_only_with_a_key(server, front, generated, compression):
    messages, services = generated
    Path(f"/proc/{front.process.pid}/clear_refs").write_text("5")
    before = front.memory("VmHWM")
    with grpc.insecure_channel(server.address, compression=compression) as channel:
        with pytest.raises(grpc.RpcError, match="no such model"):
            channel.unary_unary("/grpc.health.v1.Health/Check")(bytes(MAX_REQUEST), timeout=60)
        assert front.memory("VmHWM") < before + MAX_REQUEST // 2

        def echo(value):
            data = {"data": message(("echo", value))}
            return services.InferenceAPIsServiceStub(channel).Predictions(
                messages.PredictionsRequest(model_name="probe", input=data),
                metadata=[("authorization", f"Bearer {key_of(server)}")],
                timeout=60,
            )

        assert value_in(echo(bytes(MIB)).prediction) == bytes(MIB)
        with pytest.raises(grpc.RpcError, match="max_request_size"):
            echo(bytes(MAX_REQUEST))


def test_a_large_grpc_request_with_a_wrong_key_does_not_spoil_its_channel(server, front, generated):
    messages, services = generated
    request = messages.PredictionsRequest(
        model_name="probe", input={"data": message(("echo", large := bytes(2 * MIB)))}
    )
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        rpc = services.InferenceAPIsServiceStub(channel).Predictions
        for _ in range(5):
            with pytest.raises(grpc.RpcError) as caught:
                rpc(request, metadata=[("authorization", "Bearer wrong")], timeout=60)
            assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED
        reply = rpc(request, metadata=[("authorization", f"Bearer {key_of(server)}")], timeout=60)
    assert value_in(reply.prediction) == large


def test_stalled_senders_hold_up_no_one_and_a_claimed_size_takes_no_memory(server, front):
    before, whole = front.held(), call_frame(("echo", large := bytes(range(256)) * 2**12))
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(upgraded(server, frame(b"x", TO_PROBE, size=MAX_REQUEST)))
            raw = stack.enter_context(Raw(http_port_of(server)))
            raw.send(post_head(server, f"content-length: {MAX_REQUEST}") + b"x")
        slow = [stack.enter_context(upgraded(server, whole[:cut])) for cut in (3, 30, 50_000)]
        front.assert_serves()
        assert front.held() < before + 32 * MIB
        for raw, cut in zip(slow, (3, 30, 50_000)):
            raw.send(whole[cut:])
            assert raw.reply() == large


def test_a_callers_empty_segment_takes_no_memory(server, front):
    memory = Memory(512 * MIB)
    with upgraded(server, tensorferry_segment=memory.header) as raw:
        raw.send(call_frame(("zeros", MIB), reply_to=memory.reference))
        assert raw.frame().kind == SHARED
    assert os.fstat(memory.reference[1]).st_blocks * 512 < 8 * MIB


def test_stalled_readers_hold_up_no_one_and_their_replies_are_bounded(server, front):
    size, before = 250 * MIB, front.held()
    with contextlib.ExitStack() as stack:
        waiting = stack.enter_context(upgraded(server))
        readers = []
        for _ in range(5):
            call = call_frame(("zeros", size), "short")
            readers.append(stack.enter_context(upgraded(server, call)))
            readers[-1].await_bytes()
        front.assert_serves()
        assert eventually(lambda: is_closed_by(front, readers[0]))
        assert readers[0].frame() is None
        assert len(readers[-1].reply()) == size
        assert waiting.call(("echo", 7), "short") == 7
    [worker] = ready_workers(server, "short")
    psutil.Process(worker).kill()  # it would keep its segments for half a minute
    assert eventually(lambda: front.held() < before + 32 * MIB)
    assert eventually(lambda: ready_workers(server, "short") - {worker})


@contextlib.contextmanager
def stalling(server, after):
    """A way to the server that carries only `after` bytes in each direction, and then stalls."""

    def carry(source, target):
        left = after
        with contextlib.suppress(OSError):
            while left > 0 and (data := source.recv(min(left, MIB))):
                target.sendall(data)
                left -= len(data)
        stalled.set()

    def accept():
        near = stack.enter_context(listener.accept()[0])
        threading.Thread(target=carry, args=(raw.socket, near), daemon=True).start()
        carry(near, raw.socket)

    def hang_up():
        with contextlib.suppress(OSError):
            raw.socket.shutdown(socket.SHUT_RDWR)

    stalled = threading.Event()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        raw = stack.enter_context(Raw(port_of(server)))
        stack.callback(hang_up)
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", raw, stalled


@contextlib.contextmanager
def stalled_calls(server, generated, value, count, after):
    """Yields each gRPC call, with its socket to the server."""
    key = [("authorization", f"Bearer {key_of(server)}")]
    data = {"data": message(value, {"accept": 2**28})}
    request = generated[0].PredictionsRequest(model_name="short", input=data).SerializeToString()
    with contextlib.ExitStack() as stack:
        calls = []
        for _ in range(count):
            address, raw, stalled = stack.enter_context(stalling(server, after))
            channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
            predictions = stack.enter_context(channel).unary_unary(PREDICTIONS)
            calls.append((predictions.future(request, 120, key), raw))
            assert stalled.wait(30)
        yield calls


def test_stalled_grpc_requests_are_bounded_and_their_connections_stay(server, front, generated):
    with stalled_calls(server, generated, ("keep", bytes(49 * MIB)), 23, 48 * MIB) as calls:
        first, connection = calls[0]
        assert "no room for its request" in first.exception(30).details()
        assert not is_closed_by(front, connection)
        assert not calls[-1][0].done()


def test_unread_grpc_replies_are_bounded(server, front, generated):
    with stalled_calls(server, generated, ("zeros", 250 * MIB), 5, MIB) as calls:
        assert eventually(lambda: is_closed_by(front, calls[0][1]))
        assert not is_closed_by(front, calls[-1][1])


def is_closed_by(front, raw):
    own = raw.socket.getsockname()
    return own not in {each.raddr for each in front.process.net_connections("tcp")}


def test_a_connection_that_never_says_what_it_wants_is_ended(silent):
    status, _, document = silent.response()
    assert (status, "within 10 s" in document["error"]) == (408, True)
    assert silent.read() == b""


@pytest.mark.parametrize(
    ("port", "first"), [(port_of, b""), (port_of, HTTP2_PREFACE), (http_port_of, b"GET /")]
)
def test_a_flood_without_a_key_pushes_out_only_its_own_kind(server, front, port, first):
    before = front.descriptors()
    with many_descriptors(), contextlib.ExitStack() as stack:
        direct = stack.enter_context(upgraded(server))
        by_http = stack.enter_context(posted(server, "probe", ECHO))
        assert by_http.getresponse().read()
        strangers = []
        for _ in range(MAX_STRANGERS + 100):
            strangers.append(stack.enter_context(Raw(port(server))))
            strangers[-1].send(first)
        front.assert_serves()
        assert eventually(lambda: is_closed_by(front, strangers[0]))
        assert front.descriptors() < before + (3 if first == HTTP2_PREFACE else 1) * MAX_STRANGERS
        assert direct.call(("echo", 7)) == 7
        by_http.request("GET", "/v2/health/live")
        assert json.loads(by_http.getresponse().read()) == {"live": True}


def test_a_front_that_ran_out_of_descriptors_recovers(server, front):
    limits = front.process.rlimit(psutil.RLIMIT_NOFILE)
    with upgraded(server) as before, contextlib.ExitStack() as stack:
        front.process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        try:
            during = stack.enter_context(Raw(port_of(server)))
            during.send(upgrade_head(key_of(server)))
            assert before.call(("echo", 7)) == 7
            assert before.call(("keep", large := bytes(range(256)) * 30_001)) is None
        finally:
            front.process.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert during.response()[0] == 101
        assert before.call(("kept",)) == large


@pytest.mark.parametrize(
    ("transfers", "dropped"),
    [
        # Each is an upload or not, the MiB that it holds, and the seconds since it last moved.
        ([(True, 500, 99), (False, 500, 99)], []),
        ([(False, 600, 5), (False, 600, 9), (True, 9, 0)], [1]),
        ([(False, 2000, 0), (True, 9, 0), (True, 0.01, 0)], [1]),
        ([(False, 0, 9), (False, 2000, 5)], [1]),
        ([(False, 0, 999), (False, 1, 999), (True, 0, 999)], [1, 2]),
    ],
    ids=["room for all", "longest pause", "large uploads", "a quiet stream", "ten minutes"],
)
def test_which_transfers_are_dropped(transfers, dropped):
    async def main():
        budget, gone = Transfers(MIB), []
        for number, (is_upload, size, pause) in enumerate(transfers):
            transfer = Transfer(lambda number=number: gone.append(number), is_upload=is_upload)
            transfer.held = size * MIB
            transfer.moved_at -= pause
            budget.add(transfer)
        await asyncio.sleep(0.15)
        return sorted(gone)

    assert asyncio.run(main()) == dropped
