import asyncio
import functools
import json
import socket
import subprocess
import sys

import grpc
import pytest

import tensorferry
from tests.following.handler import DIE, FAIL_IN
from tests.following.helpers import by_grpc, held, logged, post, records, request
from tests.native.helpers import frame, message, upgraded
from tests.served.helpers import eventually

ODD = 'a "b" %s {0} \\n <i>;$(x)'


def test_the_callers_id_reaches_the_handler_and_comes_back(client):
    timing = {}
    assert client.predict("named", request(), request_id=ODD, timing=timing)["id"] == ODD
    assert timing["request_id"] == ODD
    assert [each["id"] for each in client.stream("named", request(), request_id="s")] == ["s"]
    results = client.map("named", [request(), request(), {2}], request_id="m", return_errors=True)
    first, second, error = results
    assert (first["id"], second["id"], error.request_id) == ("m-0", "m-1", "m-2")
    made = {client.predict("named", request(), timing=timing)["id"] for _ in range(3)}
    assert len(made) == 3
    assert timing["request_id"] in made


def test_the_async_client(server, protocol):
    async def call():
        options = {"key_file": server.key_file, "direct": protocol == "direct"}
        async with tensorferry.AsyncClient(server.address, **options) as client:
            return [
                await client.predict("named", request(), request_id="p"),
                *[each async for each in client.stream("named", request(), request_id="s")],
                *[each async for each in client.map("named", [request()], request_id="m")],
            ]

    assert [each["id"] for each in asyncio.run(call())] == ["p", "s", "m-0"]


def test_a_model_in_this_process(archives):
    with tensorferry.load(archives["named"]) as model:
        assert model.predict(request(), request_id="p")["id"] == "p"
        assert [each["id"] for each in model.stream(request(), request_id="s")] == ["s"]
        with pytest.raises(tensorferry.EncodeError) as caught:
            model.predict({2}, request_id="e")
        assert caught.value.request_id == "e"
        with pytest.raises(ValueError, match="printable ASCII"):
            model.predict(request(), request_id="")


def test_http_and_grpc_keep_the_id_in_replies_and_errors(server):
    for value, model, key, expected in [
        (request(), "named", None, 200),
        (request(FAIL_IN["finish"]), "named", None, 500),
        (request(), "missing", None, 404),
        (request(), "named", "wrong", 400),
    ]:
        status, headers, body = post(server, value, model, key, x_request_id=ODD)
        assert (status, headers.get_all("x-request-id")) == (expected, [ODD])
        told = tensorferry.decode(body)["id"] if status == 200 else json.loads(body)["request_id"]
        assert told == ODD
        assert post(server, value, model, key)[1]["x-request-id"]
        call = by_grpc(server, value, model, key, x_request_id=ODD)
        assert (call.code() is grpc.StatusCode.OK) == (model == "named" and not key)
        assert dict(call.trailing_metadata())["x-request-id"] == ODD
    assert post(server, b"x", "stock", x_request_id="7")[2] == b"7 x"


def test_a_bad_id_is_repaired_in_a_header_and_refused_elsewhere(server, client):
    _, headers, body = post(server, request(), x_request_id="caf\xe9\t" + "x" * 5000)
    assert headers["x-request-id"] == tensorferry.decode(body)["id"] == "caf??" + "x" * 123
    for bad in ("", " a", "a ", "a\n", "caf\xe9", "a\0b", "x" * 129):
        with pytest.raises(ValueError, match="1 to 128 printable ASCII"):
            client.predict("named", request(), request_id=bad)
    with pytest.raises(TypeError, match="to be a str"):
        client.stream("named", request(), request_id=7)
    with pytest.raises(ValueError, match="1 to 112"):
        client.map("named", [], request_id="x" * 113)
    with upgraded(server, frame(message(("echo", 1)), b'{"model":"probe"}\0a\nb')) as raw:
        assert "printable ASCII" in raw.failure()["message"]
        raw.send(frame(message(("echo", 1)), b'{"model":"missing"}\0mine'))
        assert raw.failure()["request_id"] == "mine"


def test_callers_with_one_id_in_one_batch_get_their_own_answers(server, client, gate):
    timings = [{}, {}]
    predict = functools.partial(client.predict, "named", request_id="same")
    with held(server, gate) as queue:
        futures = queue(
            lambda: predict(request(0, 1), timing=timings[0]),
            lambda: predict(request(0, 2), timing=timings[1]),
            *(
                functools.partial(post, server, request(0, n), x_request_id="same", x_own=str(n))
                for n in (3, 4)
            ),
        )
    results = [future.result() for future in futures]
    results[2:] = [tensorferry.decode(body) for _, _, body in results[2:]]
    assert [each["y"][0, 1] for each in results] == [2, 4, 6, 8]
    assert [each["own"] for each in results] == [None, None, "3", "4"]
    assert [timing["batch_size"] for timing in timings] == [4, 4]


def test_they_do_from_a_handler_that_keeps_data_by_id(server, gate):
    sent = [("same", b"a"), ("same", b"b"), ("other", b"c"), ("same", b"d")]
    calls = [functools.partial(post, server, body, "stock", x_request_id=id) for id, body in sent]
    with held(server, gate, "stock") as queue:
        futures = queue(*calls)
    assert [future.result()[2] for future in futures] == [
        b"same a",
        b"same b",
        b"other c",
        b"same d",
    ]


def test_a_failed_call_has_its_id_and_timing(client, protocol):
    timing = {}
    with pytest.raises(tensorferry.InferenceError, match="no luck") as caught:
        client.predict("named", request(FAIL_IN["finish"]), request_id="f", timing=timing)
    assert caught.value.request_id == timing["request_id"] == "f"
    assert 0 < timing["forward"] < timing["total"]
    assert timing["direct"] == (protocol == "direct")
    with pytest.raises(tensorferry.ModelNotFound) as caught:
        next(client.stream("missing", 1, request_id="s"))
    assert caught.value.request_id == "s"


def test_timing_adds_nothing_to_a_raw_request(client):
    echo = client.predict("stock", request(), raw=True, request_id="r", timing={})
    assert echo == b"r " + bytes(tensorferry.encode(request()))


def test_a_call_that_never_reached_a_server_has_both():
    timing = {}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = tensorferry.Client(f"127.0.0.1:{closed.getsockname()[1]}", retries=0)
        with client, pytest.raises(tensorferry.Unavailable) as caught:
            client.predict("named", 1, timing=timing)
    assert caught.value.request_id == timing["request_id"]
    assert timing["total"] > 0


def test_a_timed_out_or_refused_call_is_found_by_the_id_that_was_made(server, client, gate):
    with held(server, gate) as queue:
        for _ in range(20):  # until the call has got as far as the queue
            with pytest.raises(tensorferry.Timeout) as late:
                client.predict("named", request(), timeout=0.3)
            if eventually(lambda late=late: late.value.request_id in server.log(), seconds=2):
                break
        queue(*[functools.partial(post, server, request())] * 4)
        with pytest.raises(tensorferry.Unavailable, match="queue is full") as refused:
            client.predict("named", request())
    line = logged(server, late.value.request_id)
    assert (line["code"], line["run_ms"]) == ("abandoned", 0)
    line = logged(server, refused.value.request_id)
    assert (line["code"], line["model"], line["version"]) == ("Unavailable", "named", "1.0")


def test_a_retry_keeps_its_id(server):
    with server.client(retries=2) as client, pytest.raises(tensorferry.Unavailable) as caught:
        client.predict("named", request(DIE), timeout=None)

    def errors():
        own = (r for r in records(server) if r.get("request_id") == caught.value.request_id)
        return [(line["code"], line["error"]) for line in own]

    assert eventually(lambda: errors() == [("Unavailable", "Worker died.")] * 2), errors()


def test_a_forked_child_makes_other_ids():
    code = "import os; from tensorferry.protocol import ids; os.fork(); "
    code += "os.write(1, ids.new().encode() + b' ')"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert len(set(printed.split())) == 2
