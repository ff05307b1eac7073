"""What a client does before, or without, a server."""

import json
import socket
import subprocess
import sys

import pytest
import torch

import tensorferry
from tensorferry import Client
from tensorferry.client import loopback
from tensorferry.client.auth import Auth
from tensorferry.client.runtimes import run_now


@pytest.fixture
def nobody():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{reserved.getsockname()[1]}") as client:
            yield client


def test_no_server(nobody):
    with pytest.raises(tensorferry.Unavailable, match=r"cannot reach the server at 127\.0\.0\.1"):
        nobody.predict("m", 1)
    with pytest.raises(tensorferry.Timeout, match=r"not ready within 0\.3 s: cannot reach"):
        nobody.wait_ready("m", timeout=0.3)


def test_a_closed_client(nobody):
    nobody.close()
    for call in (lambda: nobody.predict("m", 1), lambda: nobody.wait_ready("m")):
        with pytest.raises(tensorferry.Unavailable, match="closed"):
            call()


def test_mistakes_are_caught_before_the_call(nobody):
    with pytest.raises(tensorferry.TooLarge, match="2 GiB"):
        nobody.predict("m", torch.zeros(1).expand(2**40))
    with pytest.raises(tensorferry.InvalidInput, match='device "gpu"'):
        nobody.predict("m", 1, device="gpu")
    with pytest.raises(tensorferry.EncodeError, match='field "data"'):
        nobody.predict("m", fields={"data": torch.ones(1)})
    with pytest.raises(TypeError, match="either a value"):
        nobody.predict("m")
    with pytest.raises(TypeError, match="model's name first"):
        nobody.predict(torch.ones(1), "m")
    with pytest.raises(TypeError, match="timing to be a dict"):
        nobody.predict("m", 1, timing=True)
    with pytest.raises(TypeError, match="timeout to be seconds"):
        nobody.predict("m", 1, timeout="5")
    with pytest.raises(TypeError, match=r"split\(1\)"):
        nobody.map("m", torch.ones(2, 3))
    with pytest.raises(ValueError, match="gRPC address"):
        Client("http://localhost:8080")


def test_a_malformed_token_is_not_shown():
    with pytest.raises(tensorferry.Unauthorized) as caught:
        Client(token="sec\nret")
    assert "sec" not in str(caught.value)


@pytest.mark.parametrize(
    ("bound", "address", "sent"),
    [
        ("127.0.0.1:7", "localhost:7", True),
        ("127.0.0.1:7", "127.0.0.1:7", True),
        ("127.0.0.1:7", "127.0.0.2:7", False),
        ("127.0.0.1:7", "[::1]:7", False),
        ("127.0.0.1:8", "127.0.0.1:7", False),
        ("0.0.0.0:7", "127.0.0.2:7", True),
        ("0.0.0.0:7", "[::1]:7", False),
        ("[::]:7", "127.0.0.1:7", True),
        ("[::1]:7", "localhost:7", True),
        ("[::1]:7", "127.0.0.1:7", False),
        ("10.0.0.1:7", "localhost:7", False),
        ("0.0.0.0:7", "models.example:7", False),
        ("0.0.0.0:7", "localhost.example:7", False),
    ],
)
def test_a_key_that_was_not_named_is_only_for_its_servers_address(
    tmp_path, monkeypatch, bound, address, sent
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "key_file.json").write_text(json.dumps({"inference": {"key": "k"}}))
    loopback.record_address(tmp_path, bound)
    loopback.key_links().mkdir(parents=True)
    (loopback.key_links() / "7.json").symlink_to(tmp_path / "key_file.json")
    endpoint = loopback.endpoint_of(address)
    found = Auth(address, None, None, endpoint and (lambda: loopback.key_file_at(endpoint)))
    assert bool(run_now(found.metadata())) == sent
    assert run_now(Auth(address, None, "key_file.json").metadata()) == (
        ("authorization", "Bearer k"),
    )


def test_grpc_does_not_shut_down_with_its_last_channel(nobody):
    """It would do so in the background, and a child forked meanwhile hangs in its first call."""
    script = """
import contextlib, psutil, sys, time, tensorferry
client = tensorferry.Client(sys.argv[1], retries=0, arrays="numpy", direct=False)
process = psutil.Process()
before = process.num_threads()
with client, contextlib.suppress(tensorferry.Unavailable):
    client.predict("m", 1)
time.sleep(1.5)
print(process.num_threads() > before)
"""
    command = [sys.executable, "-c", script, nobody._arguments["address"]]
    assert subprocess.check_output(command, timeout=60) == b"True\n"
