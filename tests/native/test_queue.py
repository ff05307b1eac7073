"""A version's one queue, for calls of every protocol, and callers that leave or read slowly."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import grpc
import pytest

import tensorferry
from tests.native.helpers import (
    FAILURE,
    MAX_REQUEST,
    MIB,
    REPLY,
    VALUE,
    Memory,
    await_queued,
    busy,
    call_frame,
    frame,
    message,
    plain_call,
    posted,
    ready_workers,
    route,
    stream_frame,
    upgraded,
    value_in,
)
from tests.served.helpers import counters, eventually, key_of

PROTOCOLS = ["direct", "grpc", "http"]
PART = 16 * MIB  # of a stream
PARTS_THAT_WAIT = 2**28 // PART  # for their reader, before the worker does


@pytest.fixture
def sent(server, generated):
    """Starts a call, and gives a function that waits for its value. Leaving `with` hangs up."""
    messages, services = generated

    @contextlib.contextmanager
    def start(protocol, model, value):
        if protocol == "direct":
            with upgraded(server, call_frame(value, model)) as raw:
                yield raw.reply
        elif protocol == "http":
            with posted(server, model, message(value)) as connection:
                yield lambda: value_in(connection.getresponse().read())
        else:
            request = messages.PredictionsRequest(model_name=model, input={"data": message(value)})
            key = [("authorization", f"Bearer {key_of(server)}")]
            with grpc.insecure_channel(server.address) as channel:
                rpc = services.InferenceAPIsServiceStub(channel).Predictions
                call = rpc.future(request, metadata=key, timeout=60)
                yield lambda: value_in(call.result().prediction)
                call.cancel()

    return start


def test_no_call_waits_while_a_worker_is_free(server, sent):
    with busy(server, "pair"):
        for protocol in PROTOCOLS * 3:
            with sent(protocol, "pair", ("echo", 7)) as answer:
                assert answer() == 7


def test_calls_go_to_the_worker_that_has_no_stream(client):
    with contextlib.closing(client.stream("pair", ("endless", 0.02))) as values:
        next(values)
        assert len({route(client, "pair")["pid"] for _ in range(20)}) == 1


def test_calls_of_every_protocol_are_served_in_order(server, sent):
    with contextlib.ExitStack() as stack:
        with busy(server):
            answers = []
            for protocol in PROTOCOLS * 2:
                answers.append(stack.enter_context(sent(protocol, "probe", ("slow_count", 0))))
                await_queued(server, "probe", len(answers))
        counts = [answer() for answer in answers]
    assert counts == list(range(counts[0], counts[0] + 6))


def test_waiting_calls_of_every_protocol_share_a_batch(server, sent):
    with contextlib.ExitStack() as stack:
        with busy(server, "batching"):
            starts = (sent(protocol, "batching", ("route",)) for protocol in PROTOCOLS * 2)
            answers = list(map(stack.enter_context, starts))
            await_queued(server, "batching", 6)
        assert sorted(answer()["batch"] for answer in answers) == [2, 2, 4, 4, 4, 4]


def test_a_lone_call_waits_for_a_batch_only_if_a_delay_is_set(server, client):
    assert server.status()["batching"]["versions"]["1.0"]["max_batch_delay_ms"] == 0
    assert route(client, "batching")["batch"] == 1
    started = time.monotonic()
    assert route(client, "delayed")["batch"] == 1
    assert time.monotonic() - started >= 0.29


def test_a_full_batch_does_not_wait_for_the_delay(server, probe_with, sent):
    server.deploy(probe_with("patient", "{batchSize: 3, maxBatchDelay: 3600000}"))
    with contextlib.ExitStack() as stack:
        answers = [stack.enter_context(sent(each, "patient", ("route",))) for each in PROTOCOLS[:2]]
        await_queued(server, "patient", 2)
        answers.append(stack.enter_context(sent("http", "patient", ("route",))))
        assert [answer()["batch"] for answer in answers] == [3, 3, 3]
    server.remove("patient")


def test_the_queue_is_bounded_in_calls(server, sent):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        patient = stack.enter_context(server.client(retries=100))
        with busy(server, "short"):
            answers = [stack.enter_context(sent(p, "short", ("echo", 7))) for p in PROTOCOLS[1:]]
            await_queued(server, "short", 2)
            for direct in (True, False):
                hasty = stack.enter_context(server.client(direct=direct, retries=0))
                with pytest.raises(tensorferry.Unavailable, match="queue is full"):
                    route(hasty, "short")
            with posted(server, "short", message(("echo", 7))) as connection:
                assert connection.getresponse().status == 503
            assert route(hasty, "probe")
            answers.append(pool.submit(patient.predict, "short", ("echo", 7)).result)
        assert [answer() for answer in answers] == [7, 7, 7]


def test_the_queue_is_bounded_in_bytes(server):
    memory, fitting = Memory(MAX_REQUEST), 2**30 // MAX_REQUEST
    shared = {"model": "probe", "request_in": memory.reference, "request_size": MAX_REQUEST}
    connect = functools.partial(upgraded, server, tensorferry_segment=memory.header)
    with busy(server):
        with contextlib.ExitStack() as stack:
            for _ in range(fitting):
                stack.enter_context(connect(frame(b"", shared)))
            await_queued(server, "probe", fitting)
            understated = frame(bytes(MAX_REQUEST), {"model": "probe", "request_size": 1})
            for call in (frame(b"", shared), understated):
                stack.enter_context(raw := connect(call))
                raw.socket.settimeout(20)
                assert "queue is full" in raw.failure()["message"]
            stack.enter_context(connect(call_frame(("echo", 7))))
            await_queued(server, "probe", fitting + 1)
        await_queued(server, "probe", 0)
        with connect(frame(b"", shared)):
            await_queued(server, "probe", 1)
        await_queued(server, "probe", 0)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_waiting_call_whose_caller_has_left_is_dropped(server, sent, tmp_path, protocol):
    before = counters(server, "probe")["requests", "abandoned"]
    with busy(server):
        with sent(protocol, "probe", ("mark", (str(tmp_path / "marks"), 0, 1))):
            await_queued(server, "probe", 1)
        await_queued(server, "probe", 0)
    with sent(protocol, "probe", ("echo", 7)) as answer:
        assert answer() == 7
    assert not (tmp_path / "marks").exists()
    assert counters(server, "probe")["requests", "abandoned"] == before + 1


@pytest.mark.parametrize("direct", [True, False])
def test_a_call_that_times_out_in_the_queue_is_dropped(server, tmp_path, direct):
    with server.client(direct=direct) as client:
        route(client)
        with busy(server):
            with pytest.raises(tensorferry.Timeout):
                client.predict("probe", ("mark", (str(tmp_path / "marks"), 0, 1)), timeout=0.2)
            await_queued(server, "probe", 0)
        route(client)
    assert not (tmp_path / "marks").exists()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_generator_is_closed_when_its_caller_leaves(server, sent, tmp_path, protocol):
    marks = tmp_path / "marks"
    with sent(protocol, "probe", ("yield", [("mark", (str(marks), 0.05, 1))] * 400)):
        assert eventually(marks.exists)
    with sent(protocol, "probe", ("echo", 7)) as answer:
        assert answer() == 7
    assert len(marks.read_text()) < 400


@pytest.mark.parametrize("direct", [True, False])
def test_a_stream_is_closed_when_its_caller_leaves(server, direct):
    with server.client(direct=direct, retries=0) as client:
        with contextlib.closing(client.stream("probe", ("endless", 0.01))) as values:
            next(values)
        assert client.predict("probe", ("kept",))[0] == "closed"


def test_another_handlers_stream_ends_when_its_caller_leaves(server):
    before = ready_workers(server, "plain")
    with posted(server, "plain", b"stream 1000000000 1") as connection:
        assert connection.getresponse().read(1) == b"\0"
    with posted(server, "plain", b"about") as connection:
        assert connection.getresponse().status == 200
    assert ready_workers(server, "plain") == before


def parts(marks, count):
    """A stream whose worker leaves a mark for each part."""
    return "yield", [("mark", (str(marks), 0, PART))] * count


def parts_alone(marks, count):
    return "yield", [("go_alone", None), *parts(marks, count)[1]]


def await_pause(marks):
    assert eventually(lambda: marks.exists() and len(marks.read_text()) >= PARTS_THAT_WAIT, 60)


def test_a_stream_far_past_the_limit_waits_for_a_slow_reader(server, tmp_path):
    """The pause is longer than this model's responseTimeout."""
    marks, count = tmp_path / "marks", 3 * PARTS_THAT_WAIT
    with upgraded(server, stream_frame(parts(marks, count), "strict")) as raw:
        await_pause(marks)
        time.sleep(3.5)
        for read in range(count):
            assert len(marks.read_text()) - read < 2 * PARTS_THAT_WAIT
            got = raw.frame()
            assert (got.kind, len(got.value)) == (VALUE, PART)
        assert raw.reply()["kind"] == "end"


def test_a_slow_reader_does_not_let_unread_values_pile_up(server, tmp_path):
    """Taking a small value makes no room for a large one."""
    marks = tmp_path / "marks"
    values = [("zeros", MIB // 4)] * 100 + parts(marks, 3 * PARTS_THAT_WAIT)[1]
    with upgraded(server, stream_frame(("yield", values))) as raw:
        assert eventually(lambda: marks.exists() and len(marks.read_text()) >= 14, 60)
        for _ in range(50):
            assert raw.frame().kind == VALUE
            time.sleep(0.03)
        assert len(marks.read_text()) < 2 * PARTS_THAT_WAIT


def test_large_streams_reach_grpc_and_http_callers_whole(server):
    count = PARTS_THAT_WAIT + 4
    with server.client(direct=False, retries=0, timeout=120) as client:
        values = client.stream("probe", ("yield", [("fill", (0, n, PART)) for n in range(count)]))
        assert [(len(x), int(x[-1])) for x in values] == [(PART, n) for n in range(count)]
    with posted(server, "plain", b"stream %d %d" % (count, PART)) as connection:
        response = connection.getresponse()
        assert all(response.read(PART) == bytes([n]) * PART for n in range(count))
        assert response.read() == b""


def test_a_stalled_reader_loses_its_stream_once_others_wait(server, tmp_path):
    marks, count, before = tmp_path / "marks", 3 * PARTS_THAT_WAIT, ready_workers(server, "probe")
    with upgraded(server, stream_frame(parts_alone(marks, count))) as raw, server.client() as other:
        await_pause(marks)
        assert {route(other)["pid"]} == before
        kinds = []
        while (got := raw.frame()).kind == VALUE:
            kinds.append(got.kind)
        assert PARTS_THAT_WAIT - 1 <= len(kinds) < count
        assert got.kind == FAILURE
        assert b"other calls are waiting" in got.body


def test_a_slow_reader_gets_its_reply_as_it_was(server, client):
    with upgraded(server, call_frame(("overwritten", (1, 30 * MIB)))) as raw:
        raw.await_bytes()
        assert client.predict("probe", ("overwritten", (2, 30 * MIB))).min() == 2
        got = raw.frame()
        assert (got.kind, got.value == b"\1" * (30 * MIB)) == (REPLY, True)


def test_a_stalled_grpc_or_http_reader_loses_its_stream_too(server, tmp_path):
    marks, count = tmp_path / "marks", 3 * PARTS_THAT_WAIT
    with server.client(direct=False, retries=0) as by_grpc, server.client() as other:
        values = by_grpc.stream("probe", parts_alone(marks, count))
        next(values)
        await_pause(marks)
        assert route(other)
        with pytest.raises(tensorferry.TooLarge, match="other calls are waiting"):
            sum(map(len, values))
    with posted(server, "plain", b"stream %d %d" % (count, PART)) as connection:
        response = connection.getresponse()
        assert plain_call(server, "plain")["pid"]
        with pytest.raises(IncompleteRead):
            sum(map(len, iter(lambda: response.read(PART), b"")))
