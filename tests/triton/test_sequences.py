"""Triton's sequences. Callers choose the ids, and must never get each other's state."""

import asyncio
import gzip
import tracemalloc

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tensorferry import serve
from tensorferry.front.triton.sequences import parameters_in
from tensorferry.protocol.calls import HTTP, Call
from tests.served.helpers import eventually
from tests.triton.helpers import KEY, Replies, connect, inputs

START = {"sequence_start": True}
END = {"sequence_end": True}


def adding(triton, number):
    return inputs(triton, x=np.full((1, 1), number, np.float32))


def add(client, number, sequence_id, **options):
    is_grpc = isinstance(client, tritonclient.grpc.InferenceServerClient)
    tensors = adding(tritonclient.grpc if is_grpc else tritonclient.http, number)
    return client.infer("total", tensors, sequence_id=sequence_id, **options).as_numpy("sum").item()


class Stream:
    def __init__(self, server):
        self._replies = Replies()
        self._client = connect(server, tritonclient.grpc)

    def __enter__(self):
        self._client.start_stream(self._replies)
        return self

    def __exit__(self, *error):
        self._client.close()

    def send(self, number, sequence_id, **options):
        tensors = adding(tritonclient.grpc, number)
        self._client.async_stream_infer("total", tensors, sequence_id=sequence_id, **options)

    def take(self, count):
        return [
            each.message() if isinstance(each, Exception) else each.as_numpy("sum").item()
            for each in self._replies.take(count)
        ]


def test_each_sequence_has_its_own_state_from_start_to_end(client):
    for _ in range(2):
        assert [add(client, 1, 1, **START), add(client, 10, "1", **START)] == [1, 10]
        assert [add(client, 2, 1), add(client, 20, "1")] == [3, 30]
        assert [add(client, 3, 1, **END), add(client, 30, "1", **END)] == [6, 60]
        with pytest.raises(InferenceServerException, match="sequence 1 is not open") as caught:
            add(client, 1, 1)
        assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    assert add(client, 5, 1, **START, **END) == 5


def test_a_stateful_model_refuses_a_request_outside_a_sequence(client):
    with pytest.raises(InferenceServerException, match="session"):
        add(client, 1, 0)


def test_a_failed_request_leaves_the_state_and_a_failed_start_can_be_repeated(client, triton):
    wrong = inputs(triton, x=np.ones(3, np.float32))
    for options, total in [(START, 1), ({}, 2)]:
        with pytest.raises(InferenceServerException, match="expected float32"):
            client.infer("total", wrong, sequence_id=2, **options)
        assert add(client, 1, 2, **options) == total
    assert add(client, 1, 2, **END) == 3


def test_a_sequence_goes_on_over_new_connections_and_compressed(server):
    for number, options in enumerate([START, {"request_compression_algorithm": "gzip"}, END], 1):
        with connect(server, tritonclient.http) as client:
            assert add(client, 1, 3, **options) == number


def test_the_front_copies_nothing_that_follows_the_compressed_json():
    body = [gzip.compress(b'{"parameters": {"sequence_id": 7}}'), *[bytes(2**20)] * 16]
    call = Call("total", "", HTTP, body, {"content-encoding": "gzip"})
    tracemalloc.start()
    try:
        assert asyncio.run(parameters_in(call)) == {"sequence_id": 7}
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_second_caller_on_one_host_cannot_reset_or_join_a_sequence(server, client):
    assert add(client, 1, 4, **START) == 1
    with connect(server, tritonclient.http) as other:
        for options in (START, {}, END):
            with pytest.raises(InferenceServerException, match="has been started twice"):
                add(other, 100, 4, **options)
        assert add(client, 1, 4, **END) == 2
        assert add(other, 100, 4, **START, **END) == 100


def test_callers_behind_a_proxy_are_told_apart(client):
    first, second = ({"x-forwarded-for": f"192.0.2.{n}"} for n in (1, 2))
    add(client, 1, 5, **START, headers=first)
    add(client, 10, 5, **START, headers=second)
    assert add(client, 1, 5, **END, headers=first) == 2
    assert add(client, 10, 5, **END, headers=second) == 20


def test_two_streams_may_use_one_id_and_send_without_waiting(server):
    with Stream(server) as first, Stream(server) as second:
        for step in range(100):
            first.send(1, 1, sequence_start=not step)
            second.send(2, 1, sequence_start=not step)
        assert first.take(100) == list(range(1, 101))
        assert second.take(100) == list(range(2, 202, 2))
        first.send(5, 1, **START)  # nobody else can be on its stream, so it may start again
        first.send(5, 2)
        second.send(2, 1, **END)
        restarted, unknown = first.take(2)
        assert (restarted, second.take(1)) == (5, [202])
        assert unknown.startswith("sequence 2 is not open")


def test_a_streams_sequences_end_with_it(archives):
    def starts_one():
        with Stream(server) as stream:
            stream.send(1, 1, **START)
            return stream.take(1) == [1]

    with serve(archives["total"], engine="native", key=KEY, settings={"max_sessions": 1}) as server:
        with Stream(server) as stream:
            stream.send(1, 1, **START)
            assert stream.take(1) == [1]
            assert not starts_one()
        assert eventually(starts_one)


def test_a_caller_whose_sequence_was_cut_off_cannot_join_the_next_one(archives):
    with (
        serve(archives["total"], engine="native", key=KEY) as server,
        connect(server, tritonclient.http) as old,
        connect(server, tritonclient.grpc) as new,
    ):
        add(old, 100, 1, **START)
        server.remove("total")
        server.deploy(archives["total"])
        assert add(new, 1, 1, **START) == 1
        with pytest.raises(InferenceServerException, match="has been started twice"):
            add(old, 100, 1)
        assert add(new, 1, 1, **END) == 2
