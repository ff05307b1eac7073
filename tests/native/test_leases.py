"""Who may call a worker directly, and for how long."""

import time

import pytest

import tensorferry
from tensorferry.hosts.direct import listener
from tests.native.helpers import DECLINED, Raw, go_direct, lease_from, live_lease, manage, route
from tests.served.helpers import eventually, key_of, worker_pid


def welcomed(server, model="probe"):
    for _ in range(10):  # a busy machine can let a lease run out
        raw = Raw(live_lease(server, model))
        if raw.greet() == "welcome":
            return raw
    raise AssertionError("no greeting was welcome")


def test_a_client_written_from_the_docs(server):
    with welcomed(server) as raw:
        assert raw.call(("echo", 7)) == [7]
        assert raw.call(("refuse", "no luck"))["code"] == "InvalidInput"
        assert "belong on" in raw.call(("echo", 7), call={"accept": 99, "stream": True})["error"]


def test_a_wrong_lease_or_another_models_is_hung_up_on(server):
    ours, theirs = live_lease(server), live_lease(server, "twice")
    later = bytearray.fromhex(ours["token"])
    later[6] ^= 1  # another time of expiry
    for token in (bytes(32).hex(), later.hex(), theirs["token"]):
        with Raw(ours | {"token": token}) as raw:
            assert raw.greet() is None
        with welcomed(server) as raw:
            raw.token = bytes.fromhex(token)
            assert raw.call(("echo", 1)) is None


def test_a_greeting_is_good_for_one_worker_only(server):
    with server.client() as client:
        assert eventually(lambda: len(lease_from(server, "pair")["workers"]) == 2)
        go_direct(client, "pair")
    lease = lease_from(server, "pair")
    (name, _), (_, port) = lease["workers"]
    with Raw(lease | {"workers": [(name, port)]}) as raw:
        assert raw.greet() is None


def test_an_expired_lease_starts_nothing_and_ends_nothing(server, tmp_path):
    lease = live_lease(server)
    with welcomed(server) as raw:
        assert raw.call(("fill", (1.3, 7, 1))) == [7]
        assert raw.call(("mark", (str(tmp_path / "marks"), 0, 1))) == DECLINED
        assert raw.reply() is None
    with Raw(lease) as raw:
        assert raw.greet() == "expired"
        assert raw.reply() is None
    assert not (tmp_path / "marks").exists()


def test_a_rotated_key_ends_direct_calls(server):
    with server.client(token=key_of(server)) as stale, server.client() as rereading:
        go_direct(stale), go_direct(rereading)
        manage(server, "token?type=inference", "GET", "API")
        end = time.monotonic() + 1.05
        while time.monotonic() < end:  # busy, so that they renew if they can
            route(rereading)
            try:
                route(stale)
            except tensorferry.Unauthorized:
                break
        with pytest.raises(tensorferry.Unauthorized):  # noqa: PT012
            time.sleep(max(0, end - time.monotonic()))
            route(stale)
        go_direct(rereading)


def test_a_new_default_version_takes_over(server, client):
    for version in ("1.0", "2.0", "1.0"):
        go_direct(client, "twice")
        manage(server, f"models/twice/{version}/set-default")
        end = time.monotonic() + 1.05
        while time.monotonic() < end:
            route(client, "twice")
        assert {route(client, "twice")["version"] for _ in range(20)} == {version}
        go_direct(client, "twice", version="2.0")
        assert route(client, "twice", version="2.0")["version"] == "2.0"


def test_bytes_that_are_no_frame_cost_only_their_connection(server, client):
    before = worker_pid(client)
    with Raw(live_lease(server)) as raw:
        raw.socket.sendall(raw.frame(("echo", 1)))  # with no greeting
        assert raw.reply() is None
    for damage in (
        lambda raw: b"GET / HTTP/1.1\r\n" * 9,
        lambda raw: raw.frame(1, size=2**62),
        lambda raw: raw.frame(1, size=50 * 2**20 + 1),
        lambda raw: raw.frame(("echo", 1)) * 2,
    ):
        with welcomed(server) as raw:
            raw.socket.sendall(damage(raw))
            assert raw.reply() is None
    with welcomed(server) as raw:
        raw.socket.sendall(raw.frame(1, size=5)[:69])
        assert "cannot read the request" in raw.reply()["error"]
    assert worker_pid(client) == before


def test_stalled_connections_hold_up_no_other_and_are_dropped(server):
    lease = live_lease(server)
    strangers = [Raw(lease) for _ in range(listener.MAX_STRANGERS + 20)]
    with welcomed(server) as mid_frame, server.client(timeout=5) as client:
        mid_frame.socket.sendall(mid_frame.frame(("echo", bytes(2**20)))[:5000])
        with welcomed(server) as not_reading:
            not_reading.socket.sendall(not_reading.frame(("zeros", 40 * 2**20), seconds=1))
            go_direct(client)
            assert strangers[0].read(1) == b""
            assert mid_frame.reply() == DECLINED
            assert strangers[-1].read(1) == b""
            time.sleep(2)
            assert len(not_reading.read(40 * 2**20)) < 40 * 2**20
    for stranger in strangers:
        stranger.socket.close()


def test_a_slow_reader_gets_its_reply_as_it_was(server, client):
    with welcomed(server) as raw:
        raw.socket.sendall(raw.frame(("overwritten", (1, 30 * 2**20))))
        raw.socket.recv(1, 2)  # a peek, so the reply has started
        assert client.predict("probe", ("overwritten", (2, 30 * 2**20))).min() == 2
        assert raw.reply()[0].max() == 1


def test_unread_replies_are_bounded(server):
    readers = []
    while len(readers) < 12:
        readers.append(raw := welcomed(server))
        raw.socket.sendall(raw.frame(("overwritten", (1, 250 * 2**20))))
        if raw.read(64)[4] == DECLINED:
            break
    for raw in readers:
        raw.socket.close()
    assert len(readers) < 12
