"""A server's statuses, as our client reports them."""

import datetime
import json
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tensorferry
from tensorferry import Client
from tests.served.helpers import each_protocol, eventually, log_so_far


@each_protocol
def test_an_error_names_its_engine(server, client, engine, direct):
    name = {"native": "the native server", "torchserve": "TorchServe", "ray": "Ray Serve"}[engine]
    with pytest.raises(tensorferry.ModelNotFound, match=f"^{name} at "):
        client.predict("posy", 1)
    with pytest.raises(tensorferry.ModelNotFound, match=f"^{name} at "):
        next(client.stream("pose", 1, version="9"))
    with (
        server.client(token="wrong", direct=direct) as stranger,
        pytest.raises(tensorferry.Unauthorized, match=f"^{name} at "),
    ):
        stranger.predict("probe", 1)


@each_protocol
def test_unknown_model_and_version(client):
    with pytest.raises(tensorferry.ModelNotFound, match='no model "posy"'):
        client.predict("posy", 1)
    with pytest.raises(tensorferry.ModelNotFound, match='not in version "9"'):
        client.predict("pose", 1, version="9")
    with pytest.raises(tensorferry.ModelNotFound, match="empty"):
        client.predict("", 1)
    with pytest.raises(tensorferry.ModelNotFound):
        client.wait_ready("posy")


@each_protocol
def test_tokens(server, token, direct, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "odd.json").write_text("{}")
    with Client(server.address, token=token, direct=direct) as client:
        assert client.predict("probe", ("echo", 1)) == 1
        assert token not in repr(client)
    wrong = token[::-1]
    for options, advice in [
        ({"token": wrong}, "token is wrong"),
        ({"key_file": "absent.json"}, "absent.json cannot be read"),
        ({"key_file": "odd.json"}, "is neither one key"),
    ]:
        with (
            Client(server.address, direct=direct, **options) as client,
            pytest.raises(tensorferry.Unauthorized, match=advice) as caught,
        ):
            client.predict("probe", ("echo", 1))
        assert wrong not in "".join(traceback.format_exception(caught.value))


@pytest.mark.engines("native", "torchserve")
def test_the_key_is_found_without_a_link(server, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with Client(server.address) as client:
        assert client.predict("probe", ("echo", 1)) == 1


@pytest.mark.engines("native", "torchserve")
def test_keys_last_for_years_and_listeners_are_on_loopback(server):
    expiry = json.loads(server.key_file.read_text())["inference"]["expiration time"]
    assert int(expiry[:4]) >= datetime.date.today().year + 9
    first = psutil.Process(server._process.pid)
    tree = [first, *first.children(recursive=True)]
    hosts = [c.laddr.ip for p in tree for c in p.net_connections() if c.status == "LISTEN"]
    assert [host.removeprefix("::ffff:") for host in hosts] == ["127.0.0.1"] * 5


def test_the_wrong_port(server):
    with (
        Client(server.http_address.removeprefix("http://")) as client,
        pytest.raises(tensorferry.Unavailable, match=r"answers in HTTP/1.*grpc_inference_port"),
    ):
        client.predict("probe", 1)


@each_protocol
def test_a_deadline_is_always_a_timeout(client):
    for _ in range(30):  # TorchServe reports about one in nine as a cancellation
        with pytest.raises(tensorferry.Timeout, match=r"within 0\.02 s"):
            client.predict("probe", ("sleep", 0.05), timeout=0.02)


@pytest.mark.parametrize("timeout", [None, float("inf"), 1e10])
@each_protocol
def test_waiting_for_ever(client, timeout):
    client.wait_ready("probe", timeout)
    assert client.predict("probe", ("echo", 1), timeout=timeout) == 1


def test_an_error_is_found_in_the_log_and_success_is_not_logged(server, client, same_worker):
    with pytest.raises(tensorferry.InferenceError) as caught:
        client.predict("probe", ("raise", "\u00e9\n" * 10**7))
    assert len(str(caught.value)) < 5000
    assert eventually(lambda: caught.value.request_id in server.log())
    assert eventually(lambda: "in do_raise" in server.log())
    assert "Backend received inference" not in server.log()


@each_protocol
def test_a_killed_worker(client):
    with pytest.raises(tensorferry.Unavailable, match="died during the call"):
        client.predict("probe", ("die",))
    client.wait_ready("probe")
    assert client.predict("probe", ("echo", 1)) == 1


@each_protocol
def test_a_worker_that_loses_its_device_is_replaced(client):
    before = client.predict("probe", ("status",))["pid"]
    with pytest.raises((tensorferry.InferenceError, tensorferry.Unavailable)):
        client.predict("probe", ("lose_device",))
    client.wait_ready("probe")
    assert client.predict("probe", ("status",))["pid"] != before


@each_protocol
def test_a_worker_that_only_streams_is_replaced_too(client):
    [before] = client.stream("probe", ("status",))
    with pytest.raises((tensorferry.InferenceError, tensorferry.Unavailable)):
        list(client.stream("probe", ("lose_device",)))
    client.wait_ready("probe")
    assert next(client.stream("probe", ("status",)))["pid"] != before["pid"]


@pytest.mark.engines("native", "torchserve")
def test_the_batch_mates_of_a_request_that_ruins_the_device_get_their_answers(server):
    requests = [("echo", 1), ("lose_device",), ("echo", 2), ("echo", 3)]
    loads = log_so_far(server, "probe").count("tensorferry: ready")
    with server.client(timeout=120) as client, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(client.predict, "batched", request) for request in requests]
        assert type(calls.pop(1).exception()) is tensorferry.InferenceError
        assert [call.result() for call in calls] == [1, 2, 3]
    assert eventually(lambda: server.log().count("tensorferry: ready") == loads + 2)


@each_protocol
def test_closing_ends_a_call_in_flight(server, direct):
    with ThreadPoolExecutor(1) as pool:
        with server.client(direct=direct) as client:
            call = pool.submit(client.predict, "probe", ("sleep", 1))
            assert eventually(call.running)
        assert "closed" in str(call.exception())


@each_protocol
def test_an_existing_handlers_exceptions(client):
    with pytest.raises(tensorferry.InferenceError, match="cause is in the server's log"):
        client.predict("existing", fields={"data": b"no image"})
    with pytest.raises(tensorferry.InvalidInput, match="no such mode"):
        client.predict("existing", fields={"mode": "refuse"})


@pytest.mark.parametrize("model", ["decoding", "existing"])
@each_protocol
def test_another_kind_of_handler_has_no_signature(client, model):
    with pytest.raises(tensorferry.Error, match=f'handler of (model )?"{model}"'):
        client.signature(model)


@each_protocol
def test_a_field_beside_the_message_is_refused(client):
    with pytest.raises(tensorferry.InvalidInput, match='got "n" beside it'):
        client.predict("probe", fields={"data": tensorferry.encode(("echo", 1)), "n": "3"})
