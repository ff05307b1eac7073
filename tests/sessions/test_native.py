"""What the native server does with the state that it holds."""

import json
import os
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import grpc
import pytest
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Client, InvalidInput, SessionLost, Unavailable, decode, encode
from tensorferry.cli import main
from tests.managed.helpers import worker_pids
from tests.native.helpers import frame, message, port_of, upgraded
from tests.paths import TEST_HANDLERS
from tests.served.helpers import each_protocol, eventually, http, key_of, log_so_far
from tests.sessions.helpers import archive_of, chunks_of, own_listener
from tests.values import assert_same

pytestmark = pytest.mark.engines("native")
LIMITS = {"max_sessions": 2, "max_session_memory": 5000}


@pytest.fixture(scope="module")
def small(server, archives, store):
    """A second server with the same key, low limits, and one model whose state is shared."""
    shared = archive_of(store, "log_shared")
    stock = archive(store, "stock", TEST_HANDLERS / "counting.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORFERRY_SHARED_STATE", "other, log_shared")
        options = {"settings": LIMITS, "workers": 1, "key": key_of(server)}
        with tensorferry.serve(archives["log"], shared, stock, **options) as running:
            yield running


def post(server, word, route="predictions/log", **session):
    """The status, the session's id, and the answer."""
    headers = {f"x-session-{name}": str(text) for name, text in session.items()}
    url = f"{server.http_address}/{route}"
    body = json.dumps({"word": word} if isinstance(word, str) else word).encode()
    status, answered, reply = http(url, key_of(server), body, "application/json", **headers)
    return status, answered["x-session-id"], reply and json.loads(reply)


@contextmanager
def relay(choose_port, drops_reply=lambda: False):
    """A TCP balancer, which may hang up in place of passing a reply on."""
    connections = []

    def carry(source, target, drops):
        with suppress(OSError):
            while (data := source.recv(2**16)) and not drops():
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def handle(near, *_):
        connections.append(near)
        with socket.create_connection(("127.0.0.1", choose_port(len(connections)))) as far:
            threading.Thread(target=carry, args=(far, near, drops_reply), daemon=True).start()
            carry(near, far, lambda: False)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.server_address[1]}"
        finally:
            listener.shutdown()


def test_eight_callers_while_workers_are_killed_and_scaled(server):
    chunks = [chunks_of(caller, 24) for caller in range(8)]
    client = server.client(retries=20, timeout=120)
    stages = threading.Barrier(9, timeout=120)

    def call(own):
        answers = []
        with client.session("listener") as session:
            for start in range(0, len(own), 6):
                stages.wait()
                answers += map(session.predict, own[start : start + 6])
        return answers

    def kill():
        for pid in worker_pids(server):
            os.kill(pid, signal.SIGKILL)

    with client, ThreadPoolExecutor(8) as pool:
        answers = pool.map(call, chunks)
        for workers in (2, None, 1, None):
            stages.wait()
            server.scale("listener", workers) if workers else kill()
        assert_same(list(answers), list(map(own_listener, chunks)))


@each_protocol
def test_a_call_that_kills_its_worker_counts_once(client, tmp_path):
    with client.session("log") as session:
        assert session.predict("a") == "a"
        assert session.predict(("b", "die once", str(tmp_path / "died"))) == "ab"
        assert session.predict("c") == "abc"


def test_an_endless_stream_holds_up_no_other_session(server):
    with server.client() as client, client.session("log") as one, client.session("log") as other:
        endless = one.stream(("a", "spell", None))
        assert next(endless) == "a."
        assert other.predict("x") == "x"
        assert list(other.stream(("y", "spell", "z!"))) == ["xyz", "xyz!"]
        assert other.predict("?") == "xyz!?"
        assert [next(endless) for _ in range(50)] == ["a." + "." * n for n in range(1, 51)]
        assert one.predict("b") == "b"


def test_a_call_whose_reply_is_lost_counts_once(server):
    drops = []
    with relay(lambda _: port_of(server), lambda: drops and drops.pop()) as address:
        options = {"token": key_of(server), "direct": True}
        with Client(address, **options) as client, client.session("log") as session:
            assert session.predict("a") == "a"
            drops.append(True)
            assert session.predict("b") == "ab"
            assert not drops
        with Client(address, retries=0, **options) as client, client.session("log") as session:
            drops.append(True)
            with pytest.raises(Unavailable, match="lost during the call"):
                session.predict("x")
            assert session.predict("a") == "a"


def test_a_session_finds_its_server_again_behind_a_balancer(server, small):
    ports, drops = [port_of(small), port_of(server)], []
    with relay(lambda count: ports[count % 2], lambda: drops and drops.pop()) as address:
        client = Client(address, token=key_of(server), direct=True)
        with client, client.session("log") as session:
            for text in ("a", "ab", "abc"):
                drops.append(True)
                assert session.predict(text[-1]) == text
            ports[1] = ports[0]  # as if its server had been restarted
            drops.append(True)
            with pytest.raises(SessionLost, match="before a restart"):
                session.predict("d")


def test_a_session_stays_with_its_replica(server, small):
    client = Client([server.address, small.address], token=key_of(server))
    with client, client.session("log") as one, client.session("log") as other:
        assert [each.predict(x) for x in "ab" for each in (one, other)] == ["a", "a", "ab", "ab"]


def test_a_session_stays_on_its_version_until_that_is_removed(server, store):
    server.deploy(archive_of(store, "log_two"))
    with server.client(direct=True) as holding, server.client(direct=False) as carrying:
        sessions = [client.session("log_two") for client in (holding, carrying)]
        assert [session.predict("a") for session in sessions] == ["a", "a"]
        server.deploy(archive_of(store, "log_two", version="2.0"))
        with holding.session("log_two") as new:
            assert new.predict(("a", "version")) == "2.0"
        for session in sessions:
            assert session.predict(("b", "version")) == "1.0"
            assert session.predict("c") == "abc"
        server.remove("log_two", "1.0")
        for session in sessions:
            with pytest.raises(SessionLost, match="removed"):
                session.predict("d")
    server.remove("log_two")


def test_limits_on_count_and_bytes(small):
    with small.client() as client, client.session("log") as one, client.session("log"):
        with pytest.raises(Unavailable, match="has 2, which is its max_sessions"):
            client.session("log").predict("a")
        assert one.predict("a") == "a"
        with pytest.raises(Unavailable, match="over max_session_memory, which is 5,000"):
            one.predict("x" * 6000)
        assert one.predict("b") == "ab"
    assert log_so_far(small).count("over max_session_memory") == 1


def test_an_idle_session_ends_and_makes_room(archives):
    settings = {**LIMITS, "session_timeout": 3}
    server = tensorferry.serve(archives["log"], workers=1, settings=settings)
    with server, server.client() as client:
        first, second = client.session("log"), client.session("log")
        assert [first.predict("a"), second.predict("a")] == ["a", "a"]
        assert eventually(lambda: post(server, "a", id="new", end="true")[0] == 200)
        with pytest.raises(SessionLost, match=r"after 3 s without a call \(session_timeout\)"):
            first.predict("b")
        second.close()


def test_predict_sends_its_files_in_one_session(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "in").mkdir()
    for name, action in {"a": None, "b": "fail", "c": None}.items():
        (tmp_path / f"in/{name}.json").write_text(json.dumps({"word": name, "action": action}))

    def predict(*words):
        connection = "--address", server.address, "--key-file", str(server.key_file)
        saving = "--output", "out", "--to", "json"
        return CliRunner().invoke(main, ["predict", "log", "in", *words, *saving, *connection])

    assert "predict --session" in predict().output
    assert "give --overwrite" in predict("--session").output
    assert "1 of 3 requests failed" in predict("--session", "--overwrite").output
    assert json.loads((tmp_path / "out/in/c.json.json").read_text()) == "ac"


def test_state_can_be_shared_without_a_new_archive(small):
    with small.client() as client:
        assert [client.predict("log_shared", word) for word in "ab"] == ["a", "ab"]
        with client.session("log_shared") as session, pytest.raises(InvalidInput, match="shared"):
            session.predict("c")


@pytest.mark.parametrize("direct", [True, False])
def test_only_a_tensor_handler_has_sessions(small, direct):
    with small.client(direct=direct) as client, closing(client.session("stock")) as session:
        assert b'"double": 4' in client.predict("stock", fields={"data": "2"}, raw=True)
        with pytest.raises(InvalidInput, match="TensorHandler"):
            session.predict(1)


def test_over_http(server):
    status, named, answer = post(server, "a", id="new")
    assert (status, answer) == (200, "a")
    assert post(server, "x", id="new", end="true")[2] == "x"
    assert post(server, {"word": "x", "action": "fail"}, id=named)[0] == 500
    assert post(server, "b", id=named, step=1) == (200, named, "ab")
    assert post(server, "b", id=named, step=1) == (200, named, "ab")
    assert post(server, "c", id=named, step="2.1")[2] == "abc"
    for step in (1, "2.0", 4):
        assert post(server, "x", id=named, step=step)[0] == 409
    kserve = {"route": "v1/models/log:predict", "id": named}
    refusal = post(server, {"instances": [{"word": "x"}] * 2}, **kserve)
    assert "holds one request" in str(refusal[2])
    assert post(server, {"instances": [{"word": "d"}]}, **kserve)[2] == {"predictions": ["abcd"]}
    assert post(server, "x", id=named, end="now")[0] == 204
    status, _, error = post(server, "x", id=named)
    assert (status, error["type"]) == (410, "SessionLost")
    assert named not in log_so_far(server)


def test_an_id_leads_only_to_its_own_session(server):
    _, named, _ = post(server, "a", id="new")
    assert len(named) == 40
    assert post(server, "x", id=named[:-1])[0] == post(server, "x", id="1")[0] == 410
    assert post(server, "x", "predictions/listener", id=named)[0] == 410
    for headers in ({"id": named, "step": "-1"}, {"id": named, "end": "yes"}, {"step": 1}):
        assert post(server, "x", **headers)[0] == 400
    assert post(server, "b", id=named, end="true")[2] == "ab"


def test_a_call_waits_for_the_earlier_ones_of_its_session(server, tmp_path):
    _, named, _ = post(server, "a", id="new")
    go = tmp_path / "go"

    def sent(value, step):
        connection = upgraded(server)
        description = b'{"model":"log","session":true}\0' + f"{named} {step}\0".encode()
        connection.send(frame(message(value), description))
        return connection

    server.scale("log", 2)
    with sent(("b", "await", str(go)), 1) as first:
        assert eventually(go.with_suffix(".awaited").exists)
        with sent("c", 2) as second:
            assert post(server, "x", id="new", end="true")[2] == "x"  # the other worker is free
            go.touch()
            assert [first.frame().value, second.frame().value] == ["ab", "abc"]
    server.scale("log", 1)


def test_with_generated_stubs(server, generated):
    messages, services = generated
    key = ("authorization", f"Bearer {key_of(server)}")
    with grpc.insecure_channel(server.address) as channel:
        predictions = services.InferenceAPIsServiceStub(channel).Predictions

        def call(word, *metadata):
            request = messages.PredictionsRequest(model_name="log", input={"data": encode(word)})
            reply, rpc = predictions.with_call(request, metadata=[key, *metadata])
            return decode(reply.prediction), dict(rpc.trailing_metadata())

        answer, trailers = call("a", ("x-session-id", "new"))
        named = "x-session-id", trailers["x-session-id"]
        assert [answer, call("b", named, ("x-session-end", "true"))[0]] == ["a", "ab"]
        with pytest.raises(grpc.RpcError, match="Session lost") as raised:
            call("c", named)
        assert raised.value.code() is grpc.StatusCode.NOT_FOUND
