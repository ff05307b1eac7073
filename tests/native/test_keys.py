"""The operator's key, and the keys that the server makes."""

import base64
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Client
from tensorferry.client import addresses
from tensorferry.engines.settings import reserve_port
from tests.paths import PROBE
from tests.served.helpers import eventually, http, key_of, log_so_far, worker_pid
from tests.stock_server import is_open
from tests.strangers import port_of, stranger

ECHO = "probe", ("echo", 1)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return archive(tmp_path_factory.mktemp("store"), "probe", PROBE)


@pytest.fixture(scope="module")
def secret(tmp_path_factory):
    path = tmp_path_factory.mktemp("secret") / "key"
    path.write_text("first\n")
    return path


@pytest.fixture(scope="module")
def following(probe, secret):
    with tensorferry.serve(probe, key=secret) as running:
        yield running


@pytest.fixture(scope="module")
def own_keys(probe):
    with tensorferry.serve(probe) as running:
        yield running


def takes(server, key):
    """Whether the server takes the key. Every protocol has to agree."""
    verdicts = set()
    for direct in (True, False):
        with Client(server.address, token=key, direct=direct, retries=0) as client:
            try:
                verdicts.add(client.predict(*ECHO) == 1)
            except tensorferry.Unauthorized:
                verdicts.add(False)
    url = f"{server.http_address}/predictions/probe"
    verdicts.add(http(url, key, tensorferry.encode(ECHO[1]))[0] == 200)
    [verdict] = verdicts
    return verdict


def replace(server, kind, key=None):
    return http(f"{server.management_address}/token?type={kind}", key or key_of(server, "API"))


def open_connections(client, count=8):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: client.predict("probe", ("sleep", 0.03)), range(count)))


@pytest.mark.parametrize(
    ("key", "content"),
    [
        ("printf", b"printf"),
        ("q8+Zx/0w==", b"q8+Zx/0w==\n"),
        ("notepad", "notepad\r\n".encode("utf-8-sig")),
        ("powershell", "powershell\r\n".encode("utf-16")),
        ("pasted", b"  pasted \n\n"),
        ("123456", b"123456\n"),
        ("json", b'{"inference": {"key": "json"}, "API": {"key": "other"}}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_file_as_users_save_it(following, secret, key, content):
    secret.write_bytes(content)
    assert takes(following, key)
    with Client(following.address, key_file=secret) as client:
        assert client.predict(*ECHO) == 1


def test_a_changed_file_ends_the_old_key_on_open_connections_too(following, secret):
    secret.write_text("old")
    with (
        Client(following.address, token="old", direct=True, retries=0) as stale,
        Client(following.address, key_file=secret, direct=True, retries=0) as rereading,
        following.client(direct=True, retries=0) as own,
    ):
        for client in (stale, rereading, own):
            open_connections(client)
        pid = worker_pid(own)
        secret.write_text("new")
        assert eventually(lambda: key_of(following) == "new")
        with pytest.raises(tensorferry.Unauthorized, match="native server"):
            stale.predict(*ECHO)
        assert worker_pid(rereading) == worker_pid(own) == pid
    assert (takes(following, "old"), takes(following, "new")) == (False, True)


def test_a_file_that_is_swapped_by_a_link_as_kubernetes_does(following, secret):
    for key in ("mounted", "remounted"):
        secret.with_name(key).write_text(key)
        secret.with_name("link").symlink_to(key)
        secret.with_name("link").replace(secret)
        assert takes(following, key)


@pytest.mark.parametrize("damage", ["missing", "empty", "two lines", "a pipe"])
def test_while_the_file_is_unusable_the_old_key_stays(following, secret, damage):
    key = f"before-{len(damage)}"
    secret.write_text(key)
    assert eventually(lambda: key_of(following) == key)
    warnings = log_so_far(following).count("so the old key stays")
    secret.unlink()
    try:
        if damage == "a pipe":
            os.mkfifo(secret)
        elif damage != "missing":
            secret.write_text("" if damage == "empty" else "top\nsecret")
        assert not takes(following, "top")
        assert takes(following, key)
        assert eventually(lambda: following.log().count("so the old key stays") > warnings)
    finally:
        secret.unlink(missing_ok=True)
        secret.write_text(key)
    assert key not in log_so_far(following)


def test_the_operators_key_opens_nothing_else_and_is_not_replaced(following, secret):
    secret.write_text("inference-only")
    assert takes(following, "inference-only")
    assert http(f"{following.management_address}/models", "inference-only")[0] in (400, 403)
    status, _, reply = replace(following, "inference")
    assert (status, b"--key-file" in reply) == (400, True)
    assert takes(following, "inference-only")


def test_replicas_share_a_key_and_a_restart_keeps_it(following, secret, probe, monkeypatch):
    secret.write_text("shared\n")
    with reserve_port("127.0.0.1") as listener:
        port = listener.getsockname()[1]
    both = [following.address, f"127.0.0.1:{port}"]
    command = [sys.executable, "-m", "tensorferry", "serve", probe, "--port", str(port)]
    command += ["--set", "grpc_management_port=0"]  # other tests take the usual ports
    for listener in ("inference", "management", "metrics"):
        command += ["--set", f"{listener}_address=http://127.0.0.1:0"]
    with Client(both, token="shared", retries=0) as client:

        def both_answer():
            return len({worker_pid(client) for _ in range(2)}) == 2

        with subprocess.Popen([*command, "--key-file", secret]) as replica:
            try:
                assert eventually(both_answer, 90)
            finally:
                replica.terminate()
        monkeypatch.setenv("TENSORFERRY_KEY", "shared")
        with tensorferry.serve(probe, port=port):
            assert eventually(both_answer)
            with Client(both[1]) as single:
                assert "TENSORFERRY_KEY" not in psutil.Process(worker_pid(single)).environ()


def test_a_client_takes_its_key_from_the_environment(following, secret, monkeypatch):
    secret.write_text("exported")
    monkeypatch.setenv("TENSORFERRY_KEY", "another")
    with Client(following.address) as client:  # the key of this user's own server comes first
        assert client.predict(*ECHO) == 1
    monkeypatch.setattr(addresses, "key_file_at", lambda _: None)  # as on another host
    with (
        Client(following.address) as client,
        pytest.raises(tensorferry.Unauthorized, match="TENSORFERRY_KEY is not this server's"),
    ):
        client.predict(*ECHO)
    monkeypatch.setenv("TENSORFERRY_KEY", "exported\n")
    for direct in (True, False):
        with Client(following.address, direct=direct) as client:
            assert client.predict(*ECHO) == 1
    monkeypatch.setenv("TENSORFERRY_KEY", "top secret")
    with pytest.raises(tensorferry.Unauthorized, match="TENSORFERRY_KEY") as caught:
        Client(following.address)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "neither one key"),
        ("top\nsecret\n", "neither one key"),
        pytest.param('{"inference":' + "[" * 4000, "neither one key", id="deep"),
    ],
)
def test_a_bad_key_file_is_refused_at_the_start(probe, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "key").write_text(content)
    with pytest.raises(tensorferry.Error, match=f"the key file .*{cause}") as caught:
        tensorferry.serve(probe, key=tmp_path / "key")
    assert "secret" not in str(caught.value)


def test_keys_that_cannot_be_honoured_are_refused(probe, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for options, cause in [
        ({"key": ""}, "printable ASCII"),
        ({"key": "two words"}, "printable ASCII"),
        ({"key": tmp_path / "pipe"}, "not a regular file.*TENSORFERRY_KEY"),
        ({"key": "k", "settings": {"disable_token_authorization": True}}, "of no use"),
        ({"key": "k", "engine": "torchserve"}, "makes its own keys"),
    ]:
        with pytest.raises(tensorferry.Error, match=cause):
            tensorferry.serve(probe, **options)


def test_made_keys_have_256_bits_and_one_use_each(own_keys, following):
    keys = {kind: key_of(own_keys, kind) for kind in ("inference", "management", "API")}
    assert {len(base64.urlsafe_b64decode(f"{key}=")) for key in keys.values()} == {32}
    assert len({*keys.values(), key_of(following, "management"), key_of(following, "API")}) == 5
    for kind, key in keys.items():
        assert takes(own_keys, key) == (kind == "inference")
        status = http(f"{own_keys.management_address}/models", key)[0]
        assert (status == 200) == (kind == "management")
        assert (replace(own_keys, "none", key)[2].count(b"type=") > 0) == (kind == "API")


@pytest.mark.parametrize("kind", ["inference", "management"])
def test_token_replaces_one_key_at_once(own_keys, kind):
    before = json.loads(own_keys.key_file.read_text())
    with own_keys.client(direct=True, retries=0) as client:
        open_connections(client)
        assert replace(own_keys, kind)[0] == 200
        assert client.predict(*ECHO) == 1
    after = json.loads(own_keys.key_file.read_text())
    assert [name for name in before if before[name] != after[name]] == [kind]
    assert takes(own_keys, before["inference"]["key"]) == (kind != "inference")
    status = http(f"{own_keys.management_address}/models", before["management"]["key"])[0]
    assert (status == 200) == (kind != "management")
    assert "probe" in own_keys.status()


def test_a_key_expires_and_is_sent_nowhere_once_its_server_has_gone(probe):
    def has_expired():
        try:
            client.predict(*ECHO)
        except tensorferry.Unauthorized as error:
            return "expired" in str(error)
        return False

    server = tensorferry.serve(probe, settings={"token_expiration_min": 0.1})
    with Client(server.address, retries=0) as client:
        with server:
            replace(server, "inference")
            open_connections(client)
            assert eventually(lambda: not is_taken_by_http(server))
            assert has_expired()
            assert not takes(server, key_of(server))
        assert eventually(lambda: not is_open(("127.0.0.1", port_of(server.address))))
        with (
            stranger("127.0.0.1", port_of(server.address)) as (_, keys),
            pytest.raises(tensorferry.Unauthorized),
        ):
            client.predict(*ECHO)
    assert keys == [None]


def is_taken_by_http(server):
    return http(f"{server.http_address}/ping", key_of(server))[0] == 200


def test_the_key_is_withdrawn_when_the_front_dies(probe):
    with tensorferry.serve(probe, key="lasting") as server:
        assert server.key_file.exists()
        psutil.Process(server._process.pid).kill()
        assert eventually(lambda: not server.key_file.exists())
