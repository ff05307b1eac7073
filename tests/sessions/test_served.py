"""Over the direct protocol the server holds the state, and over gRPC the client carries it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tensorferry import AsyncClient, InferenceError, InvalidInput, SessionLost, Timeout, Unavailable
from tests.served.helpers import key_of
from tests.sessions.helpers import chunks_of, own_cell, own_listener
from tests.values import assert_same

HELD = pytest.param(True, id="held", marks=pytest.mark.engines("native", "ray"))
pytestmark = pytest.mark.parametrize("direct", [HELD, pytest.param(False, id="carried")])


def test_each_caller_has_its_own_copy_of_the_model(client):
    def call(caller):
        with client.session("listener") as session:
            return list(map(session.predict, chunks_of(caller)))

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(call, range(4))), [own_listener(chunks_of(n)) for n in range(4)])


def test_declared_state_shares_a_pass_with_other_callers(client):
    together, sizes = threading.Barrier(4, timeout=120), []

    def call(caller):
        answers = []
        with client.session("cell") as session:
            for chunk in chunks_of(caller, 20):
                together.wait()
                answers.append(session.predict(chunk, timing=(timing := {})))
                sizes.append(timing["batch_size"])
        return answers

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(call, range(4)))
    torch.testing.assert_close(answers, [own_cell(chunks_of(n, 20)) for n in range(4)])
    assert max(sizes) > 1


def test_the_caller_neither_sends_declared_state_nor_has_to_take_it(client):
    assert list(client.signature("cell").inputs) == ["x"]
    chunks = chunks_of(0, 2)
    with client.session("cell") as session:
        with pytest.raises(InvalidInput, match='supplies the input "h"'):
            session.predict({"x": chunks[0], "h": torch.ones(1, 8)})
        with pytest.raises(InvalidInput, match="float32"):
            session.predict(chunks[0].double())
        answers = [session.predict({"x": chunk}, outputs=["y"]) for chunk in chunks]
    assert_same(answers, [{"y": each["y"]} for each in own_cell(chunks)])


def test_a_call_outside_a_session_is_refused(client):
    with pytest.raises(InvalidInput, match=r"self\.heard.*client\.session.*state: shared"):
        client.predict("log", "a")
    with pytest.raises(InvalidInput, match=r'"h".*client\.session'):
        client.predict("cell", chunks_of(0)[0])


def test_a_failed_call_changes_nothing(client, tmp_path):
    with client.session("log") as session:
        assert session.predict("a") == "a"
        with pytest.raises(InferenceError, match="as asked"):
            session.predict(("x", "fail"))
        with pytest.raises(Timeout):
            session.predict(("y", "await", str(tmp_path / "go")), timeout=0.2)
        (tmp_path / "go").touch()
        assert session.predict("b") == "ab"
    with pytest.raises(SessionLost, match="closed"):
        session.predict("c")


def test_a_stream_counts_once_it_is_read_to_its_end(client):
    with client.session("log") as one, client.session("log") as other:
        first, second = one.stream(("a", "spell", "bc")), other.stream(("x", "spell", "yz"))
        assert [next(first), next(second), *first, *second] == ["ab", "xy", "abc", "xyz"]
        unfinished = one.stream(("-", "spell", "--"))
        assert next(unfinished) == "abc--"
        assert one.predict(("d", "spell", "ef")) == ["abcde", "abcdef"]
        with pytest.raises(Unavailable, match="ended by a later call"):
            next(unfinished)
        assert [one.predict("g"), other.predict("!")] == ["abcdefg", "xyz!"]


def test_tasks_run_in_the_order_in_which_they_start_and_need_no_torch(server, direct):
    chunks = chunks_of(1)

    async def calls():
        options = {"token": key_of(server), "direct": direct, "arrays": "numpy", "timeout": 120}
        async with AsyncClient(server.address, **options) as client:
            async with client.session("log") as session:
                assert [each async for each in session.stream(("a", "spell", "b"))] == ["ab"]
            session = client.session("listener")
            return await asyncio.gather(*(session.predict(chunk.numpy()) for chunk in chunks))

    np.testing.assert_array_equal(asyncio.run(calls()), torch.stack(own_listener(chunks)).numpy())
