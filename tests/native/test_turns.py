"""Streams that one worker steps in turn, and what they could share."""

import contextlib
import itertools
import json
import multiprocessing
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tensorferry.runner.turns import Turns
from tensorferry.worker.handler import runner_of
from tests.native.helpers import MIB, VALUE, await_queued, stream_frame, upgraded
from tests.paths import TEST_HANDLERS
from tests.served.helpers import key_of

ENDLESS = 10**9
# A worker that keeps finding obstacles looks for them less often, so such tests get their own.
MODELS = {
    "turns": "{}",
    "batched": "{batchSize: 4}",
    "two": "{tensorferry: {streams: 2}}",
    "pair": "{minWorkers: 2, maxWorkers: 2}",
    **dict.fromkeys(["changed", "speaks", "on_device", "locks", "draws_in_a_thread"], "{}"),
    "remembers": "{}",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("turns")
    for name, config in MODELS.items():
        (store / "config.yaml").write_text(config)
        archive(store, name, TEST_HANDLERS / "turns.py", config_file=store / "config.yaml")
    with tensorferry.serve(store, engine="native") as running:
        yield running


@pytest.fixture
def client(server):
    with server.client(retries=0, timeout=60) as connected:
        yield connected


@pytest.fixture
def begun(client):
    """Opens a stream, and gives it with its first value put back. It ends with the test."""
    with contextlib.ExitStack() as streams:

        def begin(request, model="turns", **options):
            values = client.stream(model, request, **options)
            return itertools.chain(
                [next(streams.enter_context(contextlib.closing(values)))], values
            )

        yield begin


def first(values, count):
    return list(itertools.islice(values, count))


def together(client, model, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: list(client.stream(model, request)), requests))


@pytest.mark.parametrize("model", ["turns", "batched"])
def test_endless_streams_and_other_calls_share_one_worker(client, begun, model):
    streams = [begun(("counts", n * 1000, ENDLESS), model, request_id=f"s{n}") for n in range(4)]
    [(_, pid, _)] = client.predict(model, ("counts", 0, 1))
    for n, values in enumerate(streams):
        assert first(values, 50) == [(n * 1000 + step, pid, f"s{n}") for step in range(50)]


def test_streams_of_one_batch_keep_their_own_ids(client):
    def take(n):
        return list(client.stream("batched", ("counts", 0, 10), request_id=f"s{n}"))

    with ThreadPoolExecutor(12) as pool:
        ids = [{value[2] for value in values} for values in pool.map(take, range(24))]
    assert ids == [{f"s{n}"} for n in range(24)]


def test_a_stream_past_the_number_waits_for_one_to_end(server, client, begun):
    begun(("counts", 0, ENDLESS), "two")
    second = client.stream("two", ("counts", 0, ENDLESS))
    next(second)
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(list, client.stream("two", ("counts", 7, 2)))
        await_queued(server, "two", 1)
        second.close()
        assert [value[0] for value in third.result()] == [7, 8]


def test_streams_spread_over_the_workers(begun):
    pids = [next(begun(("counts", 0, ENDLESS), "pair"))[1] for _ in range(4)]
    assert sorted(map(pids.count, pids)) == [2, 2, 2, 2]


def test_a_stalled_reader_holds_up_nobody_and_loses_nothing(server, client):
    count = 24  # past the 256 MiB at which its generator pauses
    with upgraded(server, stream_frame(("large_values", 16 * MIB, count), "turns")) as stalled:
        stalled.await_bytes()
        assert len(list(client.stream("turns", ("counts", 0, 1200)))) == 1200  # for over 2 s
        for step in range(count):
            got = stalled.frame()
            assert (got.kind, got.value[-1]) == (VALUE, step)
        assert stalled.reply()["kind"] == "end"


def test_a_streams_error_is_its_own(client, begun):
    other = begun(("counts", 0, 100))
    with pytest.raises(tensorferry.InvalidInput, match="no more"):
        list(client.stream("turns", ("fails_at", 3, 0)))
    assert [value[0] for value in other] == list(range(100))


def test_every_open_stream_learns_of_its_workers_death(client, begun):
    other = begun(("counts", 0, ENDLESS))
    for values in (client.stream("turns", ("dies_at", 3, 0)), other):
        with pytest.raises(tensorferry.Unavailable):
            list(values)
    assert client.predict("turns", ("counts", 5, 1))[0][0] == 5


def test_each_stream_draws_from_its_own_seed(client, begun):
    alone = [client.predict("turns", ("draws", seed, 30)) for seed in range(3)]
    streams = [begun(("draws", seed, ENDLESS)) for seed in range(3)]
    client.predict("turns", ("draws", 99, 5))
    assert [first(values, 30) for values in streams] == alone


def test_no_stream_repeats_anothers_random_numbers(begun):
    streams = [begun(("draws", seed, ENDLESS)) for seed in (0, None, None)]
    numbers = [number for values in streams for value in first(values, 30) for number in value[:2]]
    assert len(set(numbers)) == len(numbers)


def test_autocast_and_grad_mode_stay_with_their_stream(client, begun):
    streams = {dtype: begun(("casts", dtype, ENDLESS)) for dtype in ("bfloat16", "float16")}
    assert client.predict("turns", ("modes", None, 0)) == ("torch.float32", False)
    for dtype, values in streams.items():
        assert set(first(values, 50)) == {(f"torch.{dtype}", True)}


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("speaks", ["en", "fr", "de"]),
        ("on_device", ["meta", "cpu", "meta"]),
        ("locks", [1, 2, 3]),
        ("draws_in_a_thread", [1, 2, 3]),
    ],
)
def test_what_cannot_be_kept_apart_gives_the_values_of_a_lone_run(client, kind, arguments):
    requests = [(kind, argument, 40) for argument in arguments]
    alone = [client.predict(kind, request) for request in requests]
    assert together(client, kind, requests) == alone


def test_a_stream_does_not_see_what_a_later_call_changes_and_the_change_stays(client, begun):
    client.predict("changed", ("sets_voice", "en", 0))
    values = begun(("speaks", "en", 300), "changed")  # which changes nothing itself
    assert client.predict("changed", ("sets_voice", "fr", 0)) == "en"
    assert list(values) == ["en"] * 300
    assert client.predict("changed", ("sets_voice", "de", 0)) == "fr"


def test_a_change_that_cannot_be_undone_ends_the_stream_before_any_wrong_value(client, begun):
    values = begun(("reads_weight", None, ENDLESS), "changed")
    client.predict("changed", ("trains", 1, 0))
    seen = set()
    with pytest.raises(
        tensorferry.Unavailable, match=r"another call has changed .self\.large. in the"
    ):
        seen.update(values)
    assert seen == {0}


def test_what_a_stream_writes_at_its_end_stays_unless_the_stream_fails(client, begun):
    streams = {name: begun(("remembers", name, 500), "remembers") for name in "abc"}
    succeeded = []
    for name, values in streams.items():
        with contextlib.suppress(tensorferry.Unavailable):
            list(values)
            succeeded.append(name)
    assert succeeded
    together(client, "remembers", [("remembers", name, 20) for name in "def"])
    assert sorted(client.predict("remembers", ("recalls", None, 0))) == [*succeeded, *"def"]


class InAFile(tensorferry.TensorHandler):
    def load(self, model_dir):
        return None

    def forward(self, start):
        Path("start").write_text(str(start))
        for step in range(3):
            yield int(Path("start").read_text()) + step

    def examples(self):
        return [1, 100]


def test_state_that_cannot_be_seen_is_found_by_the_examples():
    with tensorferry.load(InAFile) as model:
        runner = runner_of(model.handler)
    assert runner.settings.streams == 1
    assert "another call changes its later values" in "".join(runner.notes)
    with tensorferry.load(TEST_HANDLERS / "turns.py", examples=[("draws", 3, 5)]) as model:
        assert runner_of(model.handler).settings.streams == 8


def test_a_write_at_a_streams_end_is_found_by_the_examples():
    with tensorferry.load(TEST_HANDLERS / "turns.py", examples=[("remembers", "a", 3)]) as model:
        runner = runner_of(model.handler)
    assert runner.settings.streams == 1
    assert 'to itself, as it writes to "self.heard"' in "".join(runner.notes)


@contextlib.contextmanager
def setting(write, value, before):
    write(value)
    yield
    write(before)


class Holds(tensorferry.TensorHandler):
    def load(self, model_dir):
        self.locks = [threading.Lock(), multiprocessing.Lock(), threading.Semaphore()]

    def forward(self, index):
        folder = setting(os.chdir, os.sep, Path.cwd())
        precision = setting(torch.set_float32_matmul_precision, "medium", "highest")
        with [*self.locks, folder, precision][index]:
            yield index


def test_a_lock_a_folder_or_a_precision_around_a_yield_is_an_obstacle():
    with tensorferry.load(Holds) as model:
        turns = Turns(runner_of(model.handler).state, model.handler.device)
        turns.take_handler_as_it_is()
        for index in range(5):
            turn = turns.begin()
            assert [index for _ in model.handler.forward(index) if turn.obstacle()] == [index]
            assert turn.obstacle() is None


def events(server, request, last="%{http_code} %{content_type}"):
    command = ["curl", "-sSN", "-w", last, "-d", json.dumps(request)]
    for header in (
        "Accept: text/event-stream",
        "Content-Type: application/json",
        f"Authorization: Bearer {key_of(server)}",
    ):
        command += ["-H", header]
    command.append(f"{server.http_address}/predictions/turns")
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout.split("\n\n")


def test_http_gets_server_sent_events(server):
    request = {"kind": "large_values", "argument": 2, "count": 2}
    assert events(server, request) == [
        "data: [0,0]",
        "data: [1,1]",
        "event: end\ndata: {}",
        "200 text/event-stream",
    ]
    assert events(server, request | {"count": 0}) == [
        "event: end\ndata: {}",
        "200 text/event-stream",
    ]


def test_events_come_with_the_handlers_own_headers(server):
    request = {"kind": "sets_header", "argument": "alto", "count": 1}
    assert events(server, request, "%header{x-voice}")[-1] == "alto"


@pytest.mark.parametrize(("kind", "cause"), [("fails_at", "no more\nlines"), ("dies_at", "died")])
def test_an_error_midway_is_an_event(server, kind, cause):
    value, error, status = events(server, {"kind": kind, "argument": 1, "count": 0})
    assert (value, status) == ("data: 0", "200 text/event-stream")
    name, data = error.split("\n")
    assert name == "event: error"
    assert cause in json.loads(data.removeprefix("data: "))["error"]


def test_an_error_before_the_first_value_has_its_status(server):
    [body] = events(server, {"kind": "fails_at", "argument": 0, "count": 0})
    assert body.endswith("400 application/json")
