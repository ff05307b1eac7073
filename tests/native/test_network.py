"""What lies between a client and a worker on another host."""

import contextlib
import json
import socket
import subprocess
import sys
import threading

import grpc
import pytest

import tensorferry
from benchmarks.certificates import tls_settings
from benchmarks.timing import DIRECT_PORTS
from tests.native.helpers import go_direct, lease_from, live_lease, port_of, relay, route
from tests.paths import ROOT
from tests.served.helpers import eventually

SECRET = b"a tensor that no one else may see"


@contextlib.contextmanager
def closed(port):
    yield []


@contextlib.contextmanager
def impostor(port, answer=bytes(16)):
    """Gives what each connection sent."""
    heard = []

    def listen():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller:
                    heard.append(caller.recv(9999))
                    caller.sendall(answer)
                    heard[-1] += caller.recv(9999)

    with socket.create_server(("127.0.0.2", port)) as listener:
        threading.Thread(target=listen, daemon=True).start()
        yield heard
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("listening", "why"), [(closed, "Connection refused"), (impostor, "is not the worker")]
)
def test_a_port_that_is_not_the_workers(server, listening, why):
    lease, address = live_lease(server), f"127.0.0.2:{port_of(server)}"
    options = {"key_file": server.key_file, "shared_memory": False, "retries": 0}
    with relay(port_of(server)), listening(lease["workers"][0][1]) as heard:
        with tensorferry.Client(address, **options) as client:
            assert {client.predict("probe", ("echo", SECRET)) for _ in range(20)} == {SECRET}
        assert [len(greeting) for greeting in heard] == [52] * (listening is impostor)
        with (
            tensorferry.Client(address, direct=True, **options) as client,
            pytest.raises(tensorferry.Unavailable, match=f"direct=True, but .*{why}"),
        ):
            eventually(lambda: not route(client))


def test_a_listener_that_never_answers_is_given_up_on(server):
    port, options = live_lease(server)["workers"][0][1], {"shared_memory": False, "retries": 0}
    with relay(port_of(server)), impostor(port, answer=b"") as heard:
        address = f"127.0.0.2:{port_of(server)}"
        with (
            tensorferry.Client(address, key_file=server.key_file, direct=True, **options) as client,
            pytest.raises(tensorferry.Unavailable, match="never answers"),
        ):
            eventually(lambda: route(client)["direct"])
    assert {len(greeting) for greeting in heard} == {52}


def test_the_client_takes_turns_among_replicas_that_share_a_channel(probe_archive, monkeypatch):
    def start(host, port=None):
        settings = {"grpc_inference_address": host, "disable_token_authorization": True}
        ports = DIRECT_PORTS
        return tensorferry.serve(probe_archive, port=port, settings=settings, direct_ports=ports)

    def is_balanced(client):
        routes = [route(client) for _ in range(10)]
        return sum(r["direct"] and r["pid"] == routes[0]["pid"] for r in routes) == 5

    with start("127.0.0.1") as first, start("127.0.0.2", port_of(first)) as second:
        real, options = socket.getaddrinfo, {"token": "unused", "shared_memory": False}

        def look_up(host, *rest, **how):
            hosts = ["127.0.0.1", "127.0.0.2"] if host == "models.test" else [host]
            return [record for each in hosts for record in real(each, *rest, **how)]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        no_proxy = {"grpc.enable_http_proxy": 0}
        clients = [
            tensorferry.Client([first.address, second.address], **options),
            tensorferry.Client(
                f"models.test:{port_of(first)}", direct=True, options=no_proxy, **options
            ),
        ]
        for client in clients:
            assert eventually(lambda client=client: is_balanced(client))
        second.stop()
        assert len({route(client)["pid"] for client in clients * 10}) == 1


def test_with_tls_nothing_is_sent_in_the_clear(probe_archive, tmp_path, monkeypatch):
    settings, authority = tls_settings(tmp_path, "127.0.0.1", "127.0.0.2"), tmp_path / "ca.pem"
    with tensorferry.serve(probe_archive, settings=settings, direct_ports=DIRECT_PORTS) as server:
        with server.client(direct=True) as local:
            go_direct(local)
            large = bytes(range(256)) * 2**15
            assert local.predict("probe", ("echo", large)) == large
        trusting = grpc.ssl_channel_credentials(authority.read_bytes())
        with monkeypatch.context() as patch:
            patch.setattr(grpc, "insecure_channel", lambda to: grpc.secure_channel(to, trusting))
            port = lease_from(server)["workers"][0][1]

        address, options = f"127.0.0.2:{port_of(server)}", {"key_file": server.key_file}
        with relay(port_of(server)), relay(port) as seen:
            options |= {"shared_memory": False}
            with tensorferry.Client(address, credentials=authority, **options) as client:
                go_direct(client)
                echoed, about = client.predict("probe", ("yield", [SECRET, ("route", None)]))
            assert (echoed, about["direct"]) == (SECRET, True)
            assert seen.startswith(b"\x16\x03")
            assert not any(part in seen for part in (SECRET, b"TFg1", b"TFd1"))

            with tensorferry.Client(address, credentials=trusting, **options) as client:
                assert not any(route(client)["direct"] for _ in range(5))
            with (
                tensorferry.Client(address, credentials=trusting, direct=True, **options) as client,
                pytest.raises(tensorferry.Unavailable, match="needs credentials= to be a file"),
            ):
                route(client)


@pytest.mark.parametrize("security", ["plain", "tls"])
def test_between_two_network_namespaces(probe_archive, tmp_path, security):
    own_network = ["unshare", "--user", "--map-root-user", "--net"]
    pair = "ip link add near type veth peer name far && ip rule add sport 1 blackhole"
    if subprocess.run([*own_network, "sh", "-c", pair], capture_output=True).returncode:
        pytest.skip("this user cannot join two network namespaces")
    command = [sys.executable, "-m", "tests.native.two_hosts", security, probe_archive, tmp_path]
    said = subprocess.check_output([*own_network, *command], cwd=ROOT, timeout=300)
    open_port, dropped_port = map(json.loads, said.splitlines())
    assert open_port == {"whole": True, "direct": True, "required": None}
    assert dropped_port == {
        "whole": True,
        "direct": False,
        "required": "direct=True, but cannot connect to 10.9.0.1 port 7100: there is no answer",
    }
