"""Two servers on one port, at 127.0.0.1 and 127.0.0.2, and TorchServe with TLS."""

import contextlib
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import psutil
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import tensorferry
from tensorferry import Client
from tensorferry.client import replicas
from tensorferry.engines.settings import reserve_port
from tests.served.helpers import (
    each_protocol,
    eventually,
    health,
    http,
    key_of,
    log_so_far,
    worker_pid,
)

pytestmark = pytest.mark.engines("native", "torchserve")

HOSTS = ["127.0.0.1", "127.0.0.2"]


@contextlib.contextmanager
def two_servers(archive, **settings):
    with reserve_port(HOSTS[0]) as probe:
        port = probe.getsockname()[1]

    def start(host):
        return tensorferry.serve(
            archive, port=port, settings={"grpc_inference_address": host, **settings}
        )

    with start(HOSTS[0]) as first, start(HOSTS[1]) as second:
        yield [first, second], port


@contextlib.contextmanager
def name_server():
    """Says that every name has both hosts."""

    def answer():
        while query := (received := listener.recvfrom(512))[0]:
            question = query[12 : query.index(b"\0", 12) + 5]
            hosts = HOSTS if question[-4:-2] == b"\0\1" else []
            reply = query[:2] + struct.pack("!5H", 0x8580, 1, len(hosts), 0, 0) + question
            for host in hosts:
                reply += struct.pack("!3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(host)
            listener.sendto(reply, received[1])

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((HOSTS[0], 0))
        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield f"{HOSTS[0]}:{listener.getsockname()[1]}"
        finally:
            listener.sendto(b"", listener.getsockname())
            thread.join()


def assert_balanced(client):
    assert eventually(lambda: len({worker_pid(client) for _ in range(2)}) == 2)
    pids = [worker_pid(client) for _ in range(20)]
    assert pids.count(pids[0]) == 10


def test_calls_are_spread_over_a_list_or_a_name_and_fail_over(probe_archive):
    with (
        two_servers(probe_archive, disable_token_authorization=True) as (servers, port),
        name_server() as dns,
    ):
        listed = Client([server.address for server in servers], token="unused")
        named = Client(f"dns://{dns}/models.test:{port}", options={"grpc.enable_http_proxy": 0})
        with listed, named, ThreadPoolExecutor(4) as pool:
            for client in (listed, named):
                assert_balanced(client)
            calls = [
                pool.submit(c.predict, "probe", ("fill", (0.5, 7, 1))) for c in (listed, named) * 2
            ]
            assert eventually(calls[-1].running)
            servers[0]._process.stop(drain=False)
            assert [call.result() for call in calls] == [7] * 4
            assert len({worker_pid(client) for client in (listed, named) * 5}) == 1


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "grpc"])
def test_replicas_with_different_keys(probe_archive, monkeypatch, direct):
    with two_servers(probe_archive) as (servers, port):
        addresses = [server.address for server in servers]
        keys = {server.address: key_of(server) for server in servers}
        records = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, 0)) for host in HOSTS]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
        options = {"retries": 0, "direct": direct}
        clients = [
            Client(addresses, key_file=[server.key_file for server in servers], **options),
            Client(addresses, token=keys.get, **options),
            Client(addresses, **options),
            Client(f"models.test:{port}", token=lambda address: keys[address], **options),
        ]
        for client in clients:
            assert_balanced(client)
        hung = psutil.Process(worker_pid(servers[1].client()))
        hung.suspend()
        outcomes = list(
            clients[0].map("probe", [("echo", 1)] * 12, in_flight=1, timeout=3, return_errors=True)
        )
        hung.resume()
        assert outcomes.count(1) == 11
        servers[1].stop()
        assert len({worker_pid(client) for client in clients * 4}) == 1
        for client in clients:
            client.close()


@pytest.fixture(scope="module")
def other(probe_archive):
    """A native server, so that a list of replicas may mix engines."""
    with tensorferry.serve(probe_archive) as running:
        yield running


def test_a_replica_that_lacks_the_model_is_passed_over(server, other):
    with Client([other.address, server.address]) as client:
        assert [client.predict("decoding", n)[0] for n in range(4)] == [0, 1, 2, 3]
        with pytest.raises(tensorferry.ModelNotFound):
            client.predict("posy", 1)


@each_protocol
def test_a_rotated_key_is_read_again(server, direct):
    with (
        server.client(retries=0, direct=direct) as from_file,
        Client(server.address, token=lambda: key_of(server), direct=direct) as asking,
    ):
        old, pid = key_of(server), worker_pid(from_file)
        assert worker_pid(asking) == pid
        rotate = f"{server.management_address}/token?type=inference"
        assert http(rotate, key_of(server, "API"))[0] == 200
        assert worker_pid(from_file) == worker_pid(asking) == pid
    with (
        Client(server.address, token=old, direct=direct) as stale,
        pytest.raises(tensorferry.Unauthorized),
    ):
        worker_pid(stale)


@pytest.mark.engines("torchserve")
def test_tls(probe_archive, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    certificate = authority.issue_cert("models.test", "127.0.0.1", key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path("ca.pem")
    trustme.CA().cert_pem.write_to_path("other.pem")
    certificate.cert_chain_pems[0].write_to_path("server.pem")
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
    (tmp_path / "server.key").write_bytes(key.private_bytes(*pkcs8))
    settings = {
        "enable_grpc_ssl": True,
        "certificate_file": "server.pem",
        "private_key_file": "server.key",
    }

    with tensorferry.serve(probe_archive, engine="torchserve", settings=settings) as secure:
        trusting = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        clients = [
            secure.client(),
            *(Client(secure.address, credentials=c) for c in ("ca.pem", trusting)),
        ]
        for client in clients:
            with client:
                assert list(client.stream("probe", ("yield", [1, 2]))) == [1, 2]
        assert health("probe", "--address", secure.address, "--ca-file", "ca.pem")[0] == 0

        other_name = {"grpc.ssl_target_name_override": "other.test"}
        for client, cause in [
            (Client(secure.address), "needs credentials= for TLS"),
            (Client(secure.address, credentials="other.pem"), "TLS with .* failed"),
            (
                Client(secure.address, credentials="ca.pem", options=other_name),
                "TLS with .* failed",
            ),
            (Client(server.address, credentials="ca.pem"), "TLS with .* failed"),
            (Client(secure.address, credentials="ca.pem", direct=True), "serve --ts-config"),
        ]:
            with client, pytest.raises(tensorferry.Unavailable, match=cause):
                client.predict("probe", ("echo", 1))


def test_threads_never_retry_on_the_replica_that_lacks_the_model(server, other):
    with (
        Client(
            [other.address, server.address], key_file=[other.key_file, server.key_file], retries=0
        ) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = pool.map(lambda number: client.predict("decoding", number)[0], range(200))
        assert list(answers) == list(range(200))


def nine_minutes_on():
    return time.monotonic() + 540


@pytest.mark.engines("torchserve")
def test_a_client_looks_for_the_direct_protocol_once_and_quietly(server, monkeypatch):
    asked = []  # for the key: by each look for the direct protocol, and by each RPC
    with Client(
        server.address, retries=0, token=lambda: asked.append(1) or key_of(server)
    ) as client:
        assert len({worker_pid(client) for _ in range(5)}) == 1
        monkeypatch.setattr(replicas, "time", SimpleNamespace(monotonic=nine_minutes_on))
        worker_pid(client)
    assert len(asked) == 1 + 6
    with server.client(direct=True) as client, pytest.raises(tensorferry.Unavailable) as caught:
        worker_pid(client)
    assert "is not a native server" in str(caught.value)
    assert "tensorferry serve --ts-config config.properties" in str(caught.value)
    assert "/tensorferry/direct" not in log_so_far(server, "probe")
