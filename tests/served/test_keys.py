"""Where a key that the client finds by itself goes, and where `localhost` leads."""

import asyncio
import shutil
import stat

import pytest

import tensorferry
from tensorferry import AsyncClient, Client
from tensorferry.client.loopback import KEY_FILE, key_links, record_address
from tests.served.helpers import health
from tests.strangers import port_of, require_ipv6, stranger

ECHO = "probe", ("echo", 1)


@pytest.mark.engines("native", "torchserve")
@pytest.mark.parametrize("name", ["localhost", "LocalHost", "dns:///localhost"])
def test_localhost_leads_to_the_server_and_not_to_a_listener_beside_it(server, token, name):
    async def predict():
        async with AsyncClient(address) as client:
            return await client.predict(*ECHO)

    address = f"{name}:{port_of(server.address)}"
    with stranger("[::1]", port_of(server.address)) as (_, keys):
        for options in ({}, {"token": token}, {"token": {address: token}.__getitem__}):
            with Client(address, **options) as client:
                assert client.predict(*ECHO) == 1
        assert asyncio.run(predict()) == 1
        assert health("probe", "--address", address)[0] == 0
    assert keys == []


@pytest.mark.engines("native", "torchserve")
@pytest.mark.parametrize("host", ["[::1]", "127.0.0.2", "127.0.0.1"])
def test_a_found_key_goes_to_no_other_host_or_port(server, host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(server.key_file, tmp_path)
    port = 0 if host == "127.0.0.1" else port_of(server.address)
    with stranger(host, port) as (address, keys):
        with Client(address) as client, pytest.raises(tensorferry.Unauthorized, match="key_file="):
            client.predict(*ECHO)
        with Client([server.address, address]) as client:
            answers = list(client.map("probe", [ECHO[1]] * 2, in_flight=1, return_errors=True))
            assert 1 in answers
    assert set(keys) == {None}


def test_a_client_follows_its_server_from_address_to_address(probe_archive, tmp_path, monkeypatch):
    require_ipv6()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with stranger("127.0.0.1") as (address, _):
        port = port_of(address)
    settings = {"grpc_inference_address": "::1", "management_address": "http://localhost:0"}
    with Client(f"localhost:{port}") as early:
        with tensorferry.serve(probe_archive, port=port, settings=settings):
            assert early.predict(*ECHO) == 1
            with stranger("127.0.0.1", port) as (_, keys), Client(f"localhost:{port}") as late:
                assert late.predict(*ECHO) == 1
        with stranger("127.0.0.1", port) as (_, more), pytest.raises(tensorferry.Unavailable):
            early.predict(*ECHO)
        assert keys == more == []

        # A power cut leaves a server's folder and link behind.
        record_address(tmp_path, f"0.0.0.0:{port}")
        (tmp_path / KEY_FILE).write_text('{"inference": {"key": "old"}}')
        (key_links() / f"{port}.json").symlink_to(tmp_path / KEY_FILE)
        with tensorferry.serve(probe_archive, port=port):
            assert early.predict(*ECHO) == 1


def test_the_servers_folder_and_keys_are_its_users_alone(server):
    for path in (server.key_file.parent, server.key_file):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
