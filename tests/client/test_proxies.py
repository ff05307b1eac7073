"""A proxy on loopback that refuses everything, so no call gets further."""

import socket
import socketserver
import threading

import pytest

import tensorferry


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
    ("host", "variables", "options", "is_proxied"),
    [
        ("models.test", {}, {}, True),
        ("models.test", {"https_proxy": ""}, {}, False),
        ("models.test", {"grpc_proxy": ""}, {}, False),
        ("models.test", {"https_proxy": "http://me:secret@PROXY/"}, {}, True),
        ("models.test", {"https_proxy": "https://PROXY"}, {}, False),
        ("models.test", {"https_proxy": "PROXY"}, {}, False),
        ("models.test", {"NO_PROXY": "models.test"}, {}, True),
        ("models.test", {"no_proxy": "other, MODELS.test"}, {}, False),
        ("models.test", {"no_proxy": ".test"}, {}, False),
        ("models.test", {"no_proxy": "*,,"}, {}, True),
        ("models.test", {"no_proxy": "*"}, {}, False),
        ("models.test", {"no_proxy": "models.test", "no_grpc_proxy": ""}, {}, True),
        ("dns:///models.test", {"no_proxy": "models.test"}, {}, False),
        ("0.0.0.0", {"no_proxy": "0.0.0.0/8"}, {}, False),
        ("0.0.0.0", {"no_proxy": "0.0.1.0/24"}, {}, True),
        ("ipv4:127.0.0.1", {}, {}, True),
        ("models.test", {}, {"grpc.enable_http_proxy": 0}, False),
        ("models.test", {"grpc_proxy": ""}, {"grpc.http_proxy": "http://PROXY"}, True),
        # A key that the client finds is for a loopback address, so nothing sends that to a proxy.
        ("localhost", {}, {}, False),
        ("[::1]", {}, {}, False),
        ("127.0.0.1", {}, {"grpc.enable_http_proxy": 1, "grpc.http_proxy": "http://PROXY"}, False),
    ],
)
def test_which_calls_go_through_it(
    proxy, closed_port, monkeypatch, host, variables, options, is_proxied
):
    for name, value in {"http_proxy": "http://PROXY", **variables}.items():
        monkeypatch.setenv(name, value.replace("PROXY", proxy.address))
    options = {
        k: v.replace("PROXY", proxy.address) if type(v) is str else v for k, v in options.items()
    }
    records = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
    for direct in (None, False):
        proxy.requests.clear()
        client = tensorferry.Client(
            f"{host}:{closed_port}", retries=0, direct=direct, options=options
        )
        with client, pytest.raises(tensorferry.Unavailable) as caught:
            client.predict("pose", 1)
        assert bool(proxy.requests) == is_proxied
        assert (f"proxy {proxy.address}," in str(caught.value)) == is_proxied
