"""Replicas with one key, behind a real HAProxy or in a client's own list."""

import collections
import contextlib
import csv
import functools
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import grpc
import pytest

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Client
from tensorferry.engines.settings import reserve_port
from tests.paths import PROBE
from tests.served.helpers import eventually, http, key_of, worker_pid
from tests.stock_server import is_open
from tests.strangers import port_of

KEY = "the-key-of-every-replica"
STATUS = ("status",)
AGE = "grpc_inference_max_connection_age_ms"

HAPROXY = """
global
    nbthread 1
    maxconn 200
    stats socket {folder}/stats

defaults
    timeout connect 5s
    timeout client 5m
    timeout server 5m
    retries 3
    option redispatch 1
    option httpchk GET /v2/health/ready
    default-server check inter 500ms fall 2 rise 1
    balance leastconn

listen tcp
    mode tcp
    bind 127.0.0.1:{tcp}
    server a 127.0.0.1:{grpc[0]}
    server b 127.0.0.1:{grpc[1]}

listen http2
    mode http
    bind 127.0.0.1:{http2} proto h2
    server a 127.0.0.1:{grpc[0]} proto h2 check-proto h1
    server b 127.0.0.1:{grpc[1]} proto h2 check-proto h1

listen web
    mode http
    bind 127.0.0.1:{web}
    server a 127.0.0.1:{http[0]}
    server b 127.0.0.1:{http[1]}
"""

SLOW_TO_LOAD = """

class Slow(Probe):
    def load(self, model_dir):
        self.do_await_file({path!r})

del Probe
"""


def free_port():
    with reserve_port("127.0.0.1") as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {v: archive(tmp_path_factory.mktemp("release"), "probe", PROBE, v) for v in ("1", "2")}


@pytest.fixture(scope="module")
def aging(releases):
    with tensorferry.serve(releases["1"], key=KEY, settings={AGE: 200}) as running:
        yield running


@contextlib.contextmanager
def our_client(address, *, goes_direct, **options):
    def call():
        timing = {}
        answer = client.predict("probe", STATUS, timing=timing)
        assert goes_direct in (timing["direct"], None)
        return answer

    with Client(address, token=KEY, retries=0, **options) as client:
        yield call


@contextlib.contextmanager
def stub(address, generated):
    messages, services = generated
    request = messages.PredictionsRequest(
        model_name="probe", input={"data": tensorferry.encode(STATUS)}
    )
    metadata = [("authorization", f"Bearer {KEY}")]
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        predictions = services.InferenceAPIsServiceStub(channel).Predictions
        yield lambda: tensorferry.decode(predictions(request, 30, metadata).prediction)


@contextlib.contextmanager
def kept_alive(port):
    """An HTTP caller that never sends a request twice."""

    def call():
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/octet-stream"}
        connection.request("POST", "/predictions/probe", tensorferry.encode(STATUS), headers)
        return tensorferry.decode(connection.getresponse().read())

    with contextlib.closing(HTTPConnection("127.0.0.1", port, 30)) as connection:
        yield call


class Load:
    """Keeps each caller calling, on a thread of its own."""

    def __init__(self, callers):
        self._callers = callers
        self._stop = threading.Event()
        self.failures = []
        self.longest_wait = dict.fromkeys(callers, 0.0)
        self.answers = {name: collections.Counter() for name in callers}  # by version

    def __enter__(self):
        self._pool = ThreadPoolExecutor(len(self._callers))
        self._threads = [self._pool.submit(self._keep_calling, name) for name in self._callers]
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._pool.shutdown()
        for thread in self._threads:
            thread.result()

    def await_answers(self, version, count):
        def has_enough():
            return self.failures or all(each[version] >= count for each in self.answers.values())

        assert eventually(has_enough, 60), self.answers

    def _keep_calling(self, name):
        with self._callers[name] as call:
            while not self._stop.wait(0.01):
                started = time.monotonic()
                try:
                    self.answers[name][call()["version"]] += 1
                except Exception as error:
                    self.failures.append((name, repr(error)))
                self.longest_wait[name] = max(self.longest_wait[name], time.monotonic() - started)


@contextlib.contextmanager
def haproxy(folder, **ports):
    """Yields a function that says whether HAProxy takes both servers for ready."""

    def has_both():
        with socket.socket(socket.AF_UNIX) as stats:
            if stats.connect_ex(str(folder / "stats")):
                return False
            stats.sendall(b"show stat\n")
            with stats.makefile() as lines:
                rows = [row for row in csv.DictReader(lines) if row["svname"] in ("a", "b")]
        return {(row["status"], row["check_status"]) for row in rows} == {("UP", "L7OK")}

    (folder / "haproxy.cfg").write_text(HAPROXY.format(folder=folder, **ports))
    with subprocess.Popen([find_haproxy(), "-db", "-f", folder / "haproxy.cfg"]) as process:
        try:
            yield has_both
        finally:
            process.terminate()


def find_haproxy():
    return shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")


@pytest.mark.skipif(
    not find_haproxy() and "TENSORFERRY_REQUIRE_HAPROXY" not in os.environ,
    reason="HAProxy is not installed",
)
def test_replicas_are_upgraded_in_turn_and_no_call_fails(releases, generated, tmp_path_factory):
    assert find_haproxy(), "TENSORFERRY_REQUIRE_HAPROXY is set, but HAProxy is not installed"
    ports = {name: [free_port(), free_port()] for name in ("grpc", "http")}
    fronts = {name: free_port() for name in ("tcp", "http2", "web")}
    tcp, http2 = (f"127.0.0.1:{fronts[name]}" for name in ("tcp", "http2"))
    both = [f"127.0.0.1:{port}" for port in ports["grpc"]]
    callers = {
        "client, TCP mode": our_client(tcp, goes_direct=True),
        "client, HTTP/2 mode": our_client(http2, goes_direct=False),
        "client, no balancer": our_client(both, goes_direct=True),
        "stub, TCP mode": stub(tcp, generated),
        "stub, HTTP/2 mode": stub(http2, generated),
        "HTTP": kept_alive(fronts["web"]),
    }

    def start(index, version, **settings):
        settings["inference_address"] = f"http://127.0.0.1:{ports['http'][index]}"
        port = ports["grpc"][index]
        server = tensorferry.serve(releases[version], port=port, key=KEY, settings=settings)
        return stack.enter_context(server)

    with contextlib.ExitStack() as stack:
        old = [start(index, "1") for index in range(2)]
        has_both = stack.enter_context(haproxy(tmp_path_factory.mktemp("lb"), **ports, **fronts))
        assert eventually(has_both)
        with Load(callers) as load:
            load.await_answers("1", 10)
            for index, server in enumerate(old):
                server.stop()
                start(index, "2", **{AGE: 500})  # so that connections also end of old age
                assert eventually(has_both)
            load.await_answers("2", 100)
    assert load.failures == []
    assert max(load.longest_wait.values()) < 10, load.longest_wait


@contextlib.contextmanager
def far_away(address):
    """Yields an address that leads to this one, but every byte takes a while to arrive."""

    def carry(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(0.03)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def relay(near, *_):
        with contextlib.suppress(OSError), socket.socket() as far:
            far.connect(("127.0.0.1", port_of(address)))
            back = threading.Thread(target=carry, args=(far, near), daemon=True)
            back.start()
            carry(near, far)
            back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_calls_that_are_on_their_way_to_a_stopping_server_are_answered(releases, aging, generated):
    """There is no readiness check to warn the callers, so they call until they are told to move."""
    with tensorferry.serve(releases["2"], key=KEY) as leaving, far_away(leaving.address) as far:
        both, callers = [far, aging.address], {}
        for number in range(4):
            callers[f"client {number}"] = our_client(both, goes_direct=None)
            callers[f"gRPC {number}"] = our_client(both, goes_direct=False, direct=False)
            callers[f"stub {number}"] = stub(f"ipv4:{','.join(both)}", generated)
        with Load(callers) as load:
            load.await_answers("2", 5)
            leaving.stop()
            load.await_answers("1", 1 + max(each["1"] for each in load.answers.values()))
    assert load.failures == []


def connections_to(port):
    """The callers' ports, of the connections that are open."""
    with open("/proc/net/tcp") as table:  # noqa: PTH123
        rows = [row.split() for row in table]
    return {row[2] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "01"}


@pytest.mark.parametrize("protocol", ["direct", "gRPC", "stub", "HTTP"])
def test_old_connections_end_and_no_call_is_lost(aging, generated, protocol):
    port = port_of(aging.http_address if protocol == "HTTP" else aging.address)
    caller = {
        "direct": functools.partial(our_client, aging.address, goes_direct=True),
        "gRPC": functools.partial(our_client, aging.address, goes_direct=False, direct=False),
        "stub": functools.partial(stub, aging.address, generated),
        "HTTP": functools.partial(kept_alive, port),
    }[protocol]
    seen = set()
    with Load({number: caller() for number in range(3)}) as load:
        assert eventually(lambda: seen.update(connections_to(port)) or len(seen) >= 15)
    assert load.failures == []


@pytest.mark.parametrize("direct", [True, False])
def test_a_call_and_a_stream_outlast_the_age_of_their_connection(aging, direct):
    with aging.client(direct=direct, retries=0) as client:
        assert client.predict("probe", ("fill", (0.5, 7, 1))) == 7
        assert list(client.stream("probe", ("yield", [1, ("sleep", 0.5), 2]))) == [1, None, 2]


def test_a_caller_that_pauses_takes_the_same_path(aging):
    large = bytes(2**21)
    with aging.client(retries=0) as client:
        for _ in range(3):
            timing = {}
            assert client.predict("probe", ("echo", large), timing=timing) == large
            assert (timing["direct"], timing["shared_memory"]) == (True, True)
            time.sleep(0.4)  # until its connection has ended
        assert not client._channels._channels


def test_a_replica_that_is_loading_gets_no_call(aging, tmp_path):
    go, port = tmp_path / "go", free_port()
    (tmp_path / "slow.py").write_text(PROBE.read_text() + SLOW_TO_LOAD.format(path=str(go)))
    slow = archive(tmp_path, "probe", tmp_path / "slow.py")
    both = [f"127.0.0.1:{port}", aging.address]
    clients = [Client(both, token=KEY, retries=0, direct=direct) for direct in (True, False)]
    with ThreadPoolExecutor(1) as pool, clients[0], clients[1]:
        starting = pool.submit(tensorferry.serve, slow, port=port, key=KEY)
        try:
            assert eventually(lambda: is_open(("127.0.0.1", port)), 60)
            assert len({worker_pid(client) for client in clients * 4}) == 1
        finally:
            go.touch()
        with starting.result():
            for client in clients:
                assert eventually(lambda c=client: len({worker_pid(c) for _ in range(2)}) == 2)


def test_a_replica_with_no_workers_is_passed_over_and_not_waited_for(aging, tmp_path):
    with tensorferry.serve(archive(tmp_path, "probe", PROBE), key=KEY) as empty:
        url = f"{empty.management_address}/models/probe?min_worker=0&synchronous=true"
        assert http(url, key_of(empty, "management"), method="PUT")[0] == 200
        twice = [empty.address, f"localhost:{port_of(empty.address)}"]
        for direct in (True, False):
            with Client(
                [empty.address, aging.address], token=KEY, retries=0, direct=direct
            ) as both:
                assert len({worker_pid(both) for _ in range(4)}) == 1
            client = Client(twice, token=KEY, retries=0, direct=direct)
            with client, pytest.raises(tensorferry.Unavailable, match="it has no workers"):
                worker_pid(client)


@pytest.mark.parametrize("direct", [True, False])
def test_without_retries_a_call_runs_at_most_once(aging, tmp_path, direct):
    marks = tmp_path / "marks"
    request = ("yield", [("mark", (str(marks), 0, 1)), ("die", None)])
    both = [aging.address, f"localhost:{port_of(aging.address)}"]
    with Client(both, token=KEY, retries=0, direct=direct) as client:
        with pytest.raises(tensorferry.Unavailable, match="died during the call"):
            client.predict("probe", request)
        client.wait_ready("probe")
    assert marks.read_text() == "x"
