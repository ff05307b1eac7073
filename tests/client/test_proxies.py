"""A proxy on loopback that refuses everything, so no call gets further."""

import contextlib
import socket
import socketserver
import threading

import grpc
import pytest

import tensorferry
from tensorferry.client.grpc.proxies import proxy_for


class Refusing(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.requests.append(self.request.recv(4096))
        self.request.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")


@pytest.fixture
def proxy(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socketserver.TCPServer(("127.0.0.1", 0), Refusing) as server:
        server.requests, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_the_error_names_the_proxy_and_the_way_out(proxy, closed_port, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://me:secret@{proxy.address}")
    with tensorferry.Client("pose:7070", retries=0) as client:
        with pytest.raises(
            tensorferry.Unavailable, match=f"proxy {proxy.address}.*no_proxy"
        ) as caught:
            client.predict("pose", 1)
        with pytest.raises(tensorferry.Timeout, match=f"proxy {proxy.address}"):
            client.wait_ready("pose", 0.5)
    assert proxy.requests[0].startswith(b"CONNECT pose:7070")
    assert "secret" not in str(caught.value)
    with tensorferry.Client(f"127.0.0.1:{closed_port}", retries=0) as client:
        with pytest.raises(tensorferry.Unavailable) as caught:
            client.predict("pose", 1)
        assert "proxy" not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "variables", "options"),
    [
        ("localhost", {}, {}),
        ("localhost", {"https_proxy": ""}, {}),
        ("localhost", {"grpc_proxy": ""}, {}),
        ("localhost", {"https_proxy": "http://me:secret@PROXY/"}, {}),
        ("localhost", {"https_proxy": "http://me:se@cret@PROXY"}, {}),
        ("localhost", {"https_proxy": "https://PROXY"}, {}),
        ("localhost", {"https_proxy": "PROXY"}, {}),
        ("localhost", {"NO_PROXY": "localhost"}, {}),
        ("localhost", {"no_proxy": "other, LOCALHOST"}, {}),
        ("localhost", {"no_proxy": ".localhost"}, {}),
        ("localhost", {"no_proxy": "*,,"}, {}),
        ("localhost", {"no_proxy": "localhost", "no_grpc_proxy": ""}, {}),
        ("dns:///localhost", {"no_proxy": "localhost"}, {}),
        ("127.0.0.1", {"no_proxy": "127.0.0.0/8"}, {}),
        ("127.0.0.1", {"no_proxy": "127.0.1.0/24"}, {}),
        ("ipv4:127.0.0.1", {}, {}),
        ("[::1]", {"no_proxy": "::1"}, {}),
        ("localhost", {}, {"grpc.enable_http_proxy": 0}),
        ("localhost", {"grpc_proxy": ""}, {"grpc.http_proxy": "http://PROXY"}),
    ],
)
def test_the_rules_are_those_of_grpc(proxy, closed_port, monkeypatch, host, variables, options):
    for name, value in {"http_proxy": "http://PROXY", **variables}.items():
        monkeypatch.setenv(name, value.replace("PROXY", proxy.address))
    options = {k: v.replace("PROXY", proxy.address) if v else v for k, v in options.items()}
    address = f"{host}:{closed_port}"
    with (
        grpc.insecure_channel(address, list(options.items())) as channel,
        contextlib.suppress(grpc.RpcError),
    ):
        channel.unary_unary("/any/method")(b"", timeout=10)
    assert proxy_for(address, options) == (proxy.address if proxy.requests else None)
