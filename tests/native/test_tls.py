"""TLS and client certificates, and what `host=` opens."""

import asyncio
import contextlib
import http.client
import socket
import ssl
import urllib.parse

import grpc
import psutil
import pytest
import trustme

import tensorferry
from benchmarks.archiver import archive
from tensorferry import AsyncClient, Client
from tests.paths import PROBE
from tests.served.helpers import health, key_of
from tests.strangers import port_of

ECHO = "probe", ("echo", 1)
HOST = "127.0.0.2"
LARGE = bytes(range(256)) * 2**15

each_path = pytest.mark.parametrize("direct", [True, False], ids=["direct", "grpc"])
each_choice = pytest.mark.parametrize("direct", [None, True, False])


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return archive(tmp_path_factory.mktemp("store"), "probe", PROBE)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    authority, callers, other = trustme.CA(), trustme.CA(), trustme.CA()
    server = authority.issue_cert("models.test", HOST, "127.0.0.1")
    caller = callers.issue_cert("caller.test")
    for name, blob in {
        "ca": authority.cert_pem,
        "callers": callers.cert_pem,
        "other": other.cert_pem,
        "server": server.cert_chain_pems[0],
        "server-key": server.private_key_pem,
        "caller": caller.private_key_and_cert_chain_pem,
        "keyless": caller.cert_chain_pems[0],
        "outsider": other.issue_cert("caller.test").private_key_and_cert_chain_pem,
    }.items():
        blob.write_to_path(folder / f"{name}.pem")
    return {path.stem: path for path in folder.iterdir()}


@pytest.fixture(scope="module")
def settings(pems):
    files = {"certificate_file": pems["server"], "private_key_file": pems["server-key"]}
    return {"enable_grpc_ssl": True, **files}


@pytest.fixture(scope="module")
def secure(probe, settings):
    with tensorferry.serve(probe, host=HOST, settings=settings) as running:
        yield running


@pytest.fixture(scope="module")
def mutual(probe, settings, pems):
    settings = {**settings, "client_ca_file": pems["callers"]}
    with tensorferry.serve(probe, host=HOST, settings=settings) as running:
        yield running


def over_https(server, pems, certificate=None):
    context = ssl.create_default_context(cafile=pems["ca"])
    if certificate:
        context.load_cert_chain(pems[certificate])
    place = urllib.parse.urlsplit(server.http_address)
    assert place.scheme == "https"
    connection = http.client.HTTPSConnection(place.netloc, timeout=30, context=context)
    headers = {"Authorization": f"Bearer {key_of(server)}"}
    with contextlib.closing(connection):
        connection.request("POST", "/predictions/probe", tensorferry.encode(ECHO[1]), headers)
        return tensorferry.decode(connection.getresponse().read())


@each_path
@pytest.mark.parametrize("shared_memory", [None, False])
def test_one_port_carries_both_protocols_inside_tls(secure, pems, direct, shared_memory):
    options = {"credentials": pems["ca"], "direct": direct, "shared_memory": shared_memory}

    async def main():
        async with AsyncClient(secure.address, **options) as twin:
            return await asyncio.gather(*(twin.predict("probe", ("echo", x)) for x in (1, LARGE)))

    with Client(secure.address, retries=0, **options) as client:
        for value in (1, LARGE, LARGE[: 2**14], 2):
            timing = {}
            assert client.predict("probe", ("echo", value), timing=timing) == value
            assert timing["direct"] == direct
        assert list(client.stream("probe", ("yield", [1, LARGE, 2]))) == [1, LARGE, 2]
    assert asyncio.run(main()) == [1, LARGE]


def test_a_connection_with_tls_is_kept_between_calls(secure):
    def own_ends():
        connections = psutil.Process().net_connections()
        return {c.laddr for c in connections if c.raddr == (HOST, port_of(secure.address))}

    with secure.client(direct=True) as client:
        client.predict(*ECHO)
        first = own_ends()
        assert [client.predict(*ECHO) for _ in range(5)] == [1] * 5
        assert own_ends() == first != set()


def test_https_and_the_health_command(secure, pems):
    assert over_https(secure, pems) == 1
    assert health("--address", secure.address, "--ca-file", pems["ca"])[0] == 0
    status, said = health("--address", secure.address)
    assert (status, "TLS" in said) == (1, True)


def test_grpcs_own_credentials_take_grpc(secure, pems):
    trusting = grpc.ssl_channel_credentials(pems["ca"].read_bytes())
    with Client(secure.address, credentials=trusting) as client:
        assert client.predict(*ECHO) == 1
    with (
        Client(secure.address, credentials=trusting, direct=True) as client,
        pytest.raises(tensorferry.Unavailable, match="needs credentials= to be a file"),
    ):
        client.predict(*ECHO)


@each_choice
def test_mistakes_with_tls_are_named(secure, pems, direct):
    other_name = {"grpc.ssl_target_name_override": "other.test"}
    for options, cause in [
        ({}, "needs credentials= for TLS"),
        ({"credentials": pems["other"]}, "TLS with .* failed"),
        ({"credentials": True}, "TLS with .* failed"),
        ({"credentials": pems["ca"], "options": other_name}, "TLS with .* failed"),
    ]:
        with (
            Client(secure.address, direct=direct, retries=0, **options) as client,
            pytest.raises(tensorferry.Unavailable, match=cause),
        ):
            client.predict(*ECHO)


def test_host_opens_inference_alone(secure):
    ports = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
            if (HOST, port_of(secure.address)) in listening:
                ports = {port: host for host, port in listening}
    opened = {port_of(secure.address), port_of(secure.http_address)}
    assert len(ports) == 5
    assert ports == {port: HOST if port in opened else "127.0.0.1" for port in ports}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, port_of(secure.management_address)))
    assert "probe" in secure.status()


@each_path
def test_a_caller_with_a_certificate_still_needs_the_key(mutual, pems, direct):
    options = {"certificate": pems["caller"], "direct": direct, "retries": 0}
    with mutual.client(**options) as client:
        assert client.predict(*ECHO) == 1
    with (
        Client(mutual.address, credentials=pems["ca"], token="wrong", **options) as client,
        pytest.raises(tensorferry.Unauthorized),
    ):
        client.predict(*ECHO)


@each_choice
@pytest.mark.parametrize("certificate", [None, "outsider"])
def test_a_caller_without_a_trusted_certificate_is_told_so(mutual, pems, direct, certificate):
    options = {"certificate": pems.get(certificate), "direct": direct, "retries": 0}
    with (
        Client(mutual.address, credentials=pems["ca"], **options) as client,
        pytest.raises(tensorferry.Unavailable, match="certificate="),
    ):
        client.predict(*ECHO)


def test_https_and_health_need_the_certificate_and_managing_does_not(mutual, pems):
    assert over_https(mutual, pems, "caller") == 1
    for certificate in (None, "outsider"):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            over_https(mutual, pems, certificate)
    flags = "--address", mutual.address, "--ca-file", pems["ca"]
    assert health(*flags, "--certificate", pems["caller"])[0] == 0
    status, said = health(*flags)
    assert (status, "certificate" in said) == (1, True)
    assert "probe" in mutual.status()


def test_a_clients_bad_files_are_refused_at_once(pems, tmp_path):
    with pytest.raises(ValueError, match="certificate= needs credentials="):
        Client(certificate=pems["caller"])
    (tmp_path / "cut.pem").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n")
    for options, cause in [
        ({"certificate": pems["keyless"]}, "keyless.pem to hold a PEM certificate and its private"),
        ({"certificate": tmp_path / "absent.pem"}, "absent.pem.*No such file"),
        ({"credentials": tmp_path / "cut.pem"}, "cut.pem to hold PEM certificates"),
    ]:
        with pytest.raises(tensorferry.Error, match=cause):
            Client(**{"credentials": pems["ca"], **options})


def test_settings_that_would_let_callers_do_without_a_certificate(probe, settings, pems):
    asks = {"client_ca_file": pems["callers"]}
    for options, cause in [
        ({"settings": asks}, "client_ca_file needs enable_grpc_ssl=true"),
        ({"settings": settings | asks, "engine": "torchserve"}, "cannot ask for client cert"),
        ({"settings": settings | {"client_ca_file": pems["server-key"]}}, "hold PEM certificates"),
        ({"settings": settings | {"private_key_file": pems["caller"]}}, "certificate and its key"),
    ]:
        with pytest.raises(tensorferry.Error, match=cause):
            tensorferry.serve(probe, **options)
