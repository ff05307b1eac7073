"""The direct protocol as docs/protocol.md specifies it, spoken by a client written from that."""

import json
import time

import pytest

from tests.native.helpers import (
    CLOSING,
    MAX_REQUEST,
    MIB,
    REPLY,
    SHARED,
    VALUE,
    Memory,
    Raw,
    call_frame,
    frame,
    manage,
    message,
    port_of,
    stream_frame,
    upgrade_head,
    upgraded,
    value_in,
)
from tests.served.helpers import key_of


def test_calls_follow_each_other_on_one_connection(server):
    with upgraded(server) as raw:
        assert raw.welcome["upgrade"] == "tensorferry"
        assert raw.welcome["tensorferry-engine"] == "native"
        assert raw.welcome["tensorferry-max-request"] == str(MAX_REQUEST)
        assert raw.call(("echo", 7)) == 7
        assert raw.call(("refuse", "no luck"))["code"] == "InvalidInput"
        assert raw.call(("echo", large := bytes(range(256)) * 2**14)) == large
        assert raw.call(("route",), "twice", version="1.0", unknown=1)["version"] == "1.0"


@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_bytes_may_come_in_any_pieces_and_the_first_call_need_not_wait(server, step):
    data = upgrade_head(key_of(server)) + call_frame(("echo", 7))
    with Raw(port_of(server)) as raw:
        for start in range(0, len(data), step):
            raw.send(data[start : start + step])
            time.sleep(0.001)
        assert raw.response()[0] == 101
        assert raw.reply() == 7


def test_a_large_first_call_need_not_wait_either(server):
    large = bytes(range(256)) * 2**12
    with Raw(port_of(server)) as raw:
        raw.send(upgrade_head(key_of(server)) + call_frame(("echo", large)))
        assert raw.response()[0] == 101
        assert raw.reply() == large


def test_a_stream_is_values_and_then_a_reply(server):
    with upgraded(server, stream_frame(("yield", [1, 2]))) as raw:
        frames = [raw.frame() for _ in range(3)]
        assert [each.kind for each in frames] == [VALUE, VALUE, REPLY]
        assert [frames[0].value, frames[1].value, frames[2].value["kind"]] == [1, 2, "end"]
        raw.send(stream_frame(("yield", [1, ("raise", "no luck")])))
        assert raw.frame().value == 1
        assert "no luck" in raw.reply()["error"]


def test_protobuf_reaches_any_handler(server, generated):
    request = generated[0].PredictionsRequest(input={"body": b"about"}).SerializeToString()
    with upgraded(server, frame(request, {"model": "plain", "encoding": "protobuf"})) as raw:
        reply = raw.frame()
        assert reply.kind == REPLY
        assert "pid" in json.loads(reply.body)


def test_a_call_whose_time_has_run_out_does_not_run(server, tmp_path):
    request = message(("mark", (str(tmp_path / "marks"), 0, 1)))
    with upgraded(server, frame(request, {"model": "probe"}, seconds=0)) as raw:
        assert raw.reply() == {"kind": "late"}
    assert not (tmp_path / "marks").exists()


def test_shared_memory(server):
    inbox, outbox, large = Memory(2 * MIB), Memory(2 * MIB), bytes(range(256)) * 2**12

    def call(value):
        size = outbox.write(message(value))
        memory = {"request_in": outbox.reference, "request_size": size, "reply_to": inbox.reference}
        raw.send(frame(b"", {"model": "probe", **memory}))
        return raw.frame()

    with upgraded(server, tensorferry_segment=inbox.header) as raw:
        assert "tensorferry-no-shared-memory" not in raw.welcome
        reply = call(("echo", large))
        assert (reply.kind, reply.body, reply.description["request_kept"]) == (SHARED, b"", False)
        assert value_in(inbox.read(reply.description["size"])) == large
        assert call(("echo", 7)).value == 7
        assert call(("zeros", 3 * MIB)).value == bytes(3 * MIB)  # which does not fit


def test_memory_is_used_only_with_its_secret(server):
    memory = Memory(MIB)
    size, wrong = memory.write(message(("echo", 7))), [*memory.reference[:2], "0" * 32]
    for header in ("", "nonsense", ",".join(map(str, wrong))):
        with upgraded(server, tensorferry_segment=header) as raw:
            assert "cannot reach" in raw.welcome["tensorferry-no-shared-memory"]
            raw.send(call_frame(("echo", 7), reply_to=memory.reference))
            assert "without shared memory" in raw.failure()["message"]
    with upgraded(server, tensorferry_segment=memory.header) as raw:
        raw.send(frame(b"", {"model": "probe", "request_in": wrong, "request_size": size}))
        assert "cannot reach" in raw.failure()["message"]
        assert raw.call(("fill", (0, 1, MIB // 2)), reply_to=wrong) == b"\1" * (MIB // 2)
    assert value_in(memory.read(size)) == ["echo", 7]


@pytest.mark.parametrize(
    ("description", "why"),
    [
        ({"model": "absent"}, "Model not found: absent"),
        ({"model": "probe", "version": "9"}, "version: 9 does not exist"),
        ({"model": "\ud800"}, "Model not found"),
        ({}, "model_name is required"),
        ({"model": 7}, "expected str"),
        ({"model": "probe", "encoding": "http"}, "expected the encoding"),
        ({"model": "probe", "reply_to": [1, 2]}, "expected [pid, fd, secret]"),
        ({"model": "probe", "request_size": -1}, "0 or more"),
        ([], "expected a JSON object"),
        (b"", "cannot be read"),
        (b"\xff", "cannot be read"),
        pytest.param(b"[" * 4096, "cannot be read", id="deep"),
    ],
)
def test_a_bad_description_fails_only_its_call(server, description, why):
    with upgraded(server, frame(message(("echo", 1)), description)) as raw:
        assert why in raw.failure()["message"]
        assert raw.call(("echo", 7)) == 7


def test_a_body_that_is_no_message_fails_only_its_call(server):
    with upgraded(server) as raw:
        for body in (b"", b"12345", bytes(MIB)):
            raw.send(frame(body, {"model": "probe"}))
            assert "cannot read the request" in raw.reply()["error"]
        assert raw.call(("echo", 7)) == 7


def test_only_the_inference_key_opens_the_protocol(server, tmp_path):
    mark = call_frame(("mark", (str(tmp_path / "marks"), 0, 1)))
    for key in (None, "wrong", "é", key_of(server)[:-1], key_of(server, "management")):
        with Raw(port_of(server)) as raw:
            raw.send(upgrade_head(key) + mark)
            status, headers, document = raw.response()
            assert (status, headers["tensorferry-engine"]) == (403, "native")
            assert "Token Authorization failed" in document["error"]
            assert raw.read() == b""
    assert not (tmp_path / "marks").exists()


def test_a_replaced_key_starts_no_call_on_an_open_connection(server, tmp_path):
    with upgraded(server) as raw:
        assert raw.call(("echo", 7)) == 7
        manage(server, "token?type=inference", "GET", "API")
        raw.send(call_frame(("mark", (str(tmp_path / "marks"), 0, 1))))
        assert raw.frame().kind == CLOSING
    with upgraded(server) as raw:
        assert raw.call(("echo", 7)) == 7
    assert not (tmp_path / "marks").exists()


def test_a_new_default_version_takes_the_very_next_call(server):
    with upgraded(server) as raw:
        for version in ("1.0", "2.0"):
            manage(server, f"models/twice/{version}/set-default")
            assert raw.call(("route",), "twice")["version"] == version
            assert raw.call(("route",), "twice", version="1.0")["version"] == "1.0"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2/health/live", 200),
        ("/v2/health/ready?x", 200),
        ("/v2/models/twice/versions/1.0/ready", 200),
        ("/v2/models/absent/ready", 404),
        ("/predictions/probe", 404),
        ("/tensorferry/direct", 404),
    ],
)
def test_other_requests_get_one_answer(server, path, status):
    with Raw(port_of(server)) as raw:
        raw.send(f"GET {path} HTTP/1.1\r\nhost: test\r\n\r\n".encode() * 2)
        assert raw.response()[0] == status
        assert raw.read() == b""
