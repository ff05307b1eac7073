"""Workers that die, hang, fail to load, come and go."""

import contextlib
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import tensorferry
from tests.native.helpers import (
    MIB,
    VALUE,
    Plain,
    await_queued,
    busy,
    call_frame,
    described,
    manage,
    plain_call,
    posted,
    ready_workers,
    route,
    stream_frame,
    upgraded,
)
from tests.served.helpers import eventually


def status_of(server, model):
    return server.status()[model]["versions"]["1.0"]


def kill(server, model, pid):
    """Returns once the front knows."""
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: pid not in {w["pid"] for w in described(server, model)["workers"]})


@pytest.fixture
def deployed(server, tmp_path):
    """Deploys plain_handler.py as the model "own"."""

    def deploy(**config):
        server.deploy((plain := Plain(tmp_path, "own", **config)).archive)
        return plain

    yield deploy
    server.remove("own")


def test_a_worker_that_dies_fails_only_the_call_that_it_had_started(server, tmp_path):
    [pid], marks = eventually(lambda: ready_workers(server, "probe")), tmp_path / "marks"
    with contextlib.ExitStack() as stack:
        started = stack.enter_context(busy(server))
        call = call_frame(("mark", (str(marks), 0, 1)))
        waiting = [stack.enter_context(upgraded(server, call)) for _ in range(3)]
        await_queued(server, "probe", 3)
        os.kill(pid, signal.SIGKILL)
        assert "Worker died" in started.failure()["message"]
        assert [raw.reply() for raw in waiting] == [b"\0"] * 3
        assert started.call(("route",))["pid"] != pid
    assert marks.read_text() == "xxx"
    assert eventually(lambda: "it was killed, perhaps for lack of memory" in server.log())
    assert status_of(server, "probe").items() >= {"workers": 1, "error": None}.items()


def test_another_workers_call_goes_on(server):
    with upgraded(server, stream_frame(("endless", 0.01), "pair")) as streaming:
        assert streaming.frame().kind == VALUE
        with upgraded(server) as raw:
            other = raw.call(("route",), "pair")["pid"]
            raw.send(call_frame(("die",), "pair"))
            assert "Worker died" in raw.failure()["message"]
            assert raw.call(("route",), "pair")["pid"] != other
        assert {streaming.frame().kind for _ in range(100)} == {VALUE}


def test_a_stream_ends_with_its_workers_death(server):
    with upgraded(server, stream_frame(("yield", [1, ("die", None)]))) as raw:
        assert raw.frame().value == 1
        assert "Worker died" in raw.failure()["message"]


@pytest.mark.parametrize("direct", [True, False])
def test_a_call_outlives_its_worker_only_with_retries(server, tmp_path, direct):
    dying = "yield", [("mark", (str(tmp_path / "marks"), 0, 1)), ("die", None)]
    with server.client(direct=direct, retries=0) as once, server.client(direct=direct) as patient:
        with pytest.raises(tensorferry.Unavailable, match="died"):
            once.predict("probe", dying)
        assert patient.predict("probe", ("die_once", str(tmp_path / "once")))
    assert (tmp_path / "marks").read_text() == "x"


def test_calls_that_kill_their_workers_cause_no_backoff(server):
    """With one, the last worker would start after half a minute."""
    with upgraded(server) as raw:
        raw.socket.settimeout(25)
        for _ in range(9):
            raw.send(call_frame(("die",)))
            assert "Worker died" in raw.failure()["message"]
        assert raw.call(("echo", 7)) == 7


def test_a_call_that_its_worker_had_not_begun_goes_to_the_next(server, tmp_path):
    """The stopped worker is sent the call, and is killed when the responseTimeout has passed."""
    with upgraded(server) as raw:
        pid = raw.call(("route",), "strict")["pid"]
        os.kill(pid, signal.SIGSTOP)
        assert eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        assert raw.call(("mark", (str(tmp_path / "marks"), 0, 1)), "strict") == b"\0"
    assert (tmp_path / "marks").read_text() == "x"
    assert pid not in ready_workers(server, "strict")


def test_a_workers_death_is_seen_though_it_has_a_child_which_ends_too(client):
    orphan = psutil.Process(client.predict("probe", ("fork",)))
    (worker := orphan.parent()).kill()
    assert route(client, timeout=20)["pid"] != worker.pid
    assert eventually(lambda: not orphan.is_running())  # and it leaves no zombie


def test_a_call_past_the_response_timeout_fails_alone(server):
    [pid] = ready_workers(server, "strict")
    with busy(server, "strict") as hung, upgraded(server, call_frame(("route",), "strict")) as raw:
        assert "Worker died" in hung.failure()["message"]
        assert raw.reply()["pid"] != pid
    assert eventually(lambda: "a call ran past the responseTimeout of 3 s" in server.log())


def test_a_stream_may_last_longer_than_the_response_timeout(server):
    with server.client(retries=0) as client:
        assert list(client.stream("strict", ("yield", [("sleep", 0.25)] * 14))) == [None] * 14


def test_a_result_outlives_its_worker(client):
    results = [client.predict("probe", ("fill", (0, number, MIB))) for number in range(3)]
    with pytest.raises(tensorferry.Unavailable):
        client.predict("probe", ("die",))
    client.predict("probe", ("fill", (0, 9, MIB)))
    assert [torch.unique(each).tolist() for each in results] == [[0], [1], [2]]


def test_a_model_that_keeps_failing_is_retried_with_backoff_and_says_why(server, deployed):
    plain = deployed()
    plain.set_fate("raise")
    kill(server, "own", plain_call(server, "own")["pid"])
    assert eventually(lambda: len(plain.loads()) >= 5)
    times = [load["at"] for load in plain.loads()]  # the first failed load is retried at once
    assert times[3] - times[2] >= 0.5
    assert times[4] - times[3] >= 1
    assert "ValueError: no weights today" in status_of(server, "own")["error"]
    assert "it fails to load" in plain_call(server, "own")["message"]
    assert plain_call(server, "plain")["pid"]

    plain.set_fate("")
    assert eventually(lambda: ready_workers(server, "own"), 60)
    assert status_of(server, "own")["error"] is None
    assert plain_call(server, "own")["pid"]


def test_a_worker_that_is_well_does_not_end_anothers_backoff(server, deployed):
    plain = deployed(minWorkers=2)
    plain.set_fate("raise")
    kill(server, "own", min(ready_workers(server, "own")))
    assert eventually(lambda: plain_call(server, "own")["pid"] and len(plain.loads()) >= 5)
    times = [load["at"] for load in plain.loads()]
    assert times[4] - times[3] >= 1
    assert "no weights today" in status_of(server, "own")["error"]


def test_workers_that_keep_ending_while_idle_show_in_status(server, deployed):
    deployed()
    for _ in range(3):
        kill(server, "own", *eventually(lambda: ready_workers(server, "own")))
    assert eventually(lambda: ready_workers(server, "own"))
    assert "a worker ended: it was killed" in status_of(server, "own")["error"]
    assert plain_call(server, "own")["pid"]
    assert status_of(server, "own")["error"] is None


def test_workers_that_die_in_every_call_show_in_status(server, deployed):
    deployed()
    for _ in range(2):
        with posted(server, "own", b"die") as connection:
            assert b"Worker died" in connection.getresponse().read()
    assert eventually(lambda: ready_workers(server, "own"))
    assert "a worker ended: it exited with code 3" in status_of(server, "own")["error"]
    assert plain_call(server, "own")["pid"]
    assert status_of(server, "own")["error"] is None


def test_a_worker_that_is_leaving_holds_up_no_other_change(server, store):
    with ThreadPoolExecutor(1) as pool, busy(server, "pair"), busy(server, "pair"):
        shrinking = pool.submit(manage, server, "models/pair?min_worker=1&synchronous=true")
        assert eventually(lambda: len(ready_workers(server, "pair")) == 1)
        assert "Processing" in manage(server, "models/pair?min_worker=2", expected=202)["status"]
        assert eventually(lambda: len(ready_workers(server, "pair")) == 2)
        server.deploy(store / "pair-1.0.mar", workers=2, timeout=20)
    assert shrinking.result()
    assert eventually(lambda: len(ready_workers(server, "pair")) == 2)


def test_an_explanation_shares_no_batch_with_a_prediction(server, deployed):
    deployed(batchSize=4, maxBatchDelay=60_000)
    routes = ["explanations", "predictions"] * 2
    with contextlib.ExitStack() as stack:
        sent = []
        for each in routes:
            sent.append(stack.enter_context(posted(server, "own", b"kind", each)))
            await_queued(server, "own", len(sent) % 4)
        assert [each.getresponse().read().decode() for each in sent] == routes


def test_a_scale_that_fails_leaves_no_error_behind(server, deployed):
    deployed().set_fate("raise")
    with pytest.raises(tensorferry.Error, match="no weights today"):
        server.scale("own", 4)
    assert eventually(lambda: len(described(server, "own")["workers"]) == 1)
    assert status_of(server, "own").items() >= {"workers": 1, "error": None}.items()


def test_a_load_past_the_startup_timeout_is_ended(server, tmp_path):
    plain = Plain(tmp_path, "slow", startupTimeout=1)
    plain.set_fate("hang")
    with pytest.raises(tensorferry.Error, match="longer than its startupTimeout of 1 s"):
        server.deploy(plain.archive)
    assert "slow" not in server.status()


def test_forked_workers_draw_different_random_numbers(deployed):
    draws = [load["drawn"] for load in deployed(minWorkers=3).loads()]
    assert len(set(itertools.chain(*draws))) == 9


def test_calls_follow_added_and_removed_workers(server):
    def pids():
        request = "yield", [("sleep", 0.01), ("route", None)]
        answers = client.map("twice", [request] * 12, version="2.0", in_flight=4)
        return {about["pid"] for _, about in answers}

    with server.client(timeout=60, retries=0) as client, ThreadPoolExecutor(1) as pool:
        for count in (2, 1):
            scale = f"models/twice/2.0?min_worker={count}&synchronous=true"
            scaling = pool.submit(manage, server, scale)
            while not scaling.done():
                pids()
            scaling.result()
            assert eventually(lambda count=count: len(pids()) == count)


def test_a_worker_that_is_out_of_descriptors_still_answers(server, client):
    worker = psutil.Process(route(client, "short")["pid"])
    limits = worker.rlimit(psutil.RLIMIT_NOFILE)
    worker.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    try:
        assert client.predict("short", ("echo", 7)) == 7
        for _ in range(2):  # the second time, the client expects a large reply
            assert len(client.predict("short", ("zeros", 3 * MIB))) == 3 * MIB
    finally:
        worker.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert ready_workers(server, "short") == {worker.pid}


def test_calls_that_a_worker_was_sent_ahead_outlive_it(server):
    """A quick worker gets several at once. Only the one that it had begun may fail."""

    def echo(start):
        return [client.predict("probe", ("echo", start + n)) for n in range(200)]

    with server.client(retries=0) as client, ThreadPoolExecutor(12) as pool:
        echoes = [pool.submit(echo, 1000 * caller) for caller in range(12)]
        for _ in range(3):
            with pytest.raises(tensorferry.Unavailable):
                client.predict("probe", ("die",))
        for caller, values in enumerate(echoes):
            assert values.result() == list(range(1000 * caller, 1000 * caller + 200))
