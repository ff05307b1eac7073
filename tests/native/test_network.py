"""What lies between a client and a server on another host."""

import contextlib
import json
import socket
import subprocess
import sys
import threading

import pytest

import tensorferry
from tests.native.helpers import port_of, route
from tests.paths import ROOT
from tests.served.helpers import eventually, key_of

SECRET = b"a tensor that no one else may see"


@contextlib.contextmanager
def impostor(answer):
    """Gives its address, and all that it was sent."""
    heard = bytearray()

    def listen():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller, contextlib.suppress(ConnectionError):
                    heard.extend(caller.recv(9999))
                    caller.sendall(answer)
                    while data := caller.recv(9999):
                        heard.extend(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=listen, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", heard
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("answer", [bytes(16), b"HTTP/1.1 101 Switching Protocols\r\n\r\n"])
def test_a_port_that_is_not_a_native_servers_gets_no_frame(answer):
    with (
        impostor(answer) as (address, heard),
        tensorferry.Client(address, token="unused", direct=True, retries=0) as client,
        pytest.raises(tensorferry.Unavailable, match=r"direct=True, but .*not a native server"),
    ):
        client.predict("probe", ("echo", SECRET))
    assert heard.startswith(b"GET /tensorferry/direct ")
    assert SECRET not in heard


def test_a_replica_that_never_answers_is_given_up_on(server):
    with (
        impostor(b"") as (address, heard),
        tensorferry.Client([address, server.address], token=key_of(server)) as client,
    ):
        assert {client.predict("probe", ("echo", SECRET)) for _ in range(6)} == {SECRET}
    assert heard
    assert SECRET not in heard


def test_the_client_takes_turns_among_replicas(server, probe_archive, monkeypatch):
    def is_balanced(client):
        routes = [route(client) for _ in range(10)]
        return sum(r["direct"] and r["pid"] == routes[0]["pid"] for r in routes) == 5

    def look_up(host, *rest, **how):
        hosts = ["127.0.0.1", "127.0.0.2"] if host == "models.test" else [host]
        return [record for each in hosts for record in real(each, *rest, **how)]

    key, port, real = key_of(server), port_of(server), socket.getaddrinfo
    with tensorferry.serve(probe_archive, host="127.0.0.2", port=port, key=key) as second:
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        options = {"token": key, "options": {"grpc.enable_http_proxy": 0}}
        with (
            tensorferry.Client([server.address, second.address], **options) as listed,
            tensorferry.Client(f"models.test:{port}", direct=True, **options) as named,
        ):
            for client in (listed, named):
                assert eventually(lambda client=client: is_balanced(client))
            second.stop()
            assert len({route(client)["pid"] for client in (listed, named) * 10}) == 1


@pytest.mark.parametrize("security", ["plain", "tls"])
def test_between_two_network_namespaces_through_one_port(probe_archive, tmp_path, security):
    own_network = ["unshare", "--user", "--map-root-user", "--net"]
    pair = "ip link add near type veth peer name far && ip rule add sport 1 blackhole"
    if subprocess.run([*own_network, "sh", "-c", pair], capture_output=True).returncode:
        pytest.skip("this user cannot join two network namespaces")
    command = [sys.executable, "-m", "tests.native.two_hosts", security, probe_archive, tmp_path]
    said = subprocess.check_output([*own_network, *command], cwd=ROOT, timeout=300)
    assert json.loads(said) == [{"whole": True, "direct": True}, {"whole": True, "direct": False}]
