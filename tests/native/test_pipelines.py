"""Models that call models."""

import contextlib
import functools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import tensorferry
from benchmarks import running
from benchmarks.archiver import archive
from tests.managed.helpers import child_cgroup
from tests.native.helpers import MIB, await_queued, busy, ready_workers
from tests.paths import PROBE, TEST_HANDLERS
from tests.served.helpers import eventually, queued

CALLING = TEST_HANDLERS / "calling.py"
USED = {"probe": "{batchSize: 4, jobQueueSize: 1}", "lazy": "{minWorkers: 0, maxWorkers: 1}"}
ALL_USED = "tensorferry: {uses: [probe, lazy, turns]}"


def made(store, name, handler, config="{}", version="1.0"):
    (store / "config.yaml").write_text(config)
    path = archive(store, name, handler, version, config_file=store / "config.yaml")
    return path.rename(store / f"{name}.mar")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("pipelines")
    for name, config in USED.items():
        made(store, name, PROBE, config)
    made(store, "turns", TEST_HANDLERS / "turns.py")
    made(store, "outer", CALLING, f"{{minWorkers: 4, maxWorkers: 4, {ALL_USED}}}")
    made(store, "batched", CALLING, f"{{batchSize: 4, responseTimeout: 2, {ALL_USED}}}")
    made(store, "top", CALLING, "tensorferry: {uses: [outer]}")
    return store


@pytest.fixture(scope="module")
def server(store):
    with tensorferry.serve(store) as started:
        yield started


@pytest.fixture
def client(server):
    with server.client(retries=0, timeout=60) as connected:
        yield connected


@pytest.fixture(scope="module")
def local(store):
    with tensorferry.load(store / "top.mar") as model:
        yield model


@pytest.fixture(params=["server", "in process"])
def top(request, client, local):
    def call(model, value, **options):
        whole = "outer", (model, value)
        if request.param == "server":
            return client.predict("top", whole, **options)
        return local.predict(whole, **options)

    return call


def test_values_pass_through_two_models_and_back(top):
    for size in (10, 3 * MIB, 10, 5 * MIB):
        value = {"pixels": torch.randn(size // 4), "name": "ferry"}
        reply = top("probe", ("echo", value))
        assert reply["name"] == "ferry"
        assert torch.equal(reply["pixels"], value["pixels"])


def test_the_inner_call_has_its_callers_id(top):
    [(_, _, request_id)] = top("turns", ("counts", 0, 1), request_id="order-771")
    assert request_id == "order-771"


@pytest.mark.parametrize(
    ("model", "value", "kind", "cause"),
    [
        ("probe", ("refuse", "not that"), tensorferry.InvalidInput, 'model "probe": not that'),
        ("probe", ("raise", "no luck"), tensorferry.InferenceError, '"probe": ValueError: no luck'),
        ("top", None, tensorferry.InferenceError, 'to call "top", name it in pack.s uses'),
    ],
)
def test_an_inner_error_keeps_its_kind_and_names_its_model(top, model, value, kind, cause):
    with pytest.raises(kind, match=cause):
        top(model, value)


def test_a_call_from_the_handlers_own_thread_is_refused(top):
    """It could take a worker's next message, and in process it would wait for its own hook."""
    with pytest.raises(tensorferry.InferenceError, match="not in a thread that the handler starts"):
        top("probe", "from a thread")


def test_a_handler_may_call_after_its_examples_and_before_any_request(server, client, tmp_path):
    server.deploy(made(tmp_path, "early", CALLING, f"{{warm_up: probe, {ALL_USED}}}"))
    assert client.predict("early", ("probe", ("echo", 2))) == 2
    server.remove("early")


def test_each_request_of_a_batch_and_each_stream_calls_as_itself(client):
    def ids_seen(number):
        call = client.stream if number % 2 else client.predict
        replies = call("batched", ("turns", [("counts", 0, 1)] * 3), request_id=f"r{number}")
        return [reply[0][2] for reply in replies]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ids_seen, range(32))) == [[f"r{n}"] * 3 for n in range(32)]


def test_a_later_call_does_not_overwrite_an_earlier_reply_or_a_kept_request(client):
    tensors = [torch.full((MIB,), float(n)) for n in range(3)]
    calls = [("keep", tensors[0]), ("echo", tensors[1]), ("echo", tensors[2]), ("kept",)]
    replies = client.predict("batched", ("probe", calls))
    assert [reply.unique().tolist() for reply in replies[1:]] == [[1], [2], [0]]


def test_large_tensors_cross_no_socket(server, client):
    def read_by_front():
        [worker] = ready_workers(server, "probe")
        return psutil.Process(worker).parent().parent().io_counters().read_chars

    large = torch.ones(8 * MIB)
    client.predict("batched", ("probe", ("zeros", 1)))
    before = read_by_front()
    [reply] = client.stream("batched", ("probe", [("echo", large)]))
    assert torch.equal(reply, large)
    assert read_by_front() - before < 1.5 * large.nbytes  # at most the caller's own request


def test_inner_calls_pass_a_full_queue_and_share_a_batch(server, client):
    with ThreadPoolExecutor(4) as pool:
        with busy(server):
            call = "outer", ("probe", ("status",))
            replies = [pool.submit(client.predict, *call) for _ in range(4)]
            await_queued(server, "probe", 4)
        assert [reply.result()["batch"] for reply in replies] == [4] * 4


def test_a_callers_timeout_takes_its_inner_call_out_of_the_queue(server, client):
    with busy(server):
        with pytest.raises(tensorferry.Timeout):
            client.predict("batched", ("probe", ("echo", 1)), timeout=1)
        assert eventually(lambda: queued(server, "probe") == 0)
        assert client.predict("batched", ("turns", ("counts", 4, 1)))[0][0] == 4


def test_the_wait_for_another_model_is_not_held_against_a_worker(client):
    started = time.monotonic()
    assert client.predict("batched", ("probe", ("sleep", 2.6))) is None
    assert time.monotonic() - started > 2


def test_a_model_loads_on_demand_for_an_inner_call(client):
    assert client.predict("outer", ("lazy", ("echo", 5))) == 5


def test_an_inner_workers_death_costs_only_that_call(server, client):
    workers = ready_workers(server, "batched")
    with pytest.raises(tensorferry.Unavailable, match='model "lazy": Worker died'):
        client.predict("batched", ("lazy", ("die",)))
    assert client.predict("batched", ("lazy", ("echo", 5))) == 5
    assert ready_workers(server, "batched") == workers


def test_a_used_model_cannot_be_removed_or_made_part_of_a_circle(server, tmp_path):
    with pytest.raises(tensorferry.Error, match='uses the model "outer"; remove that one first'):
        server.remove("outer")
    with pytest.raises(tensorferry.Error, match=r'circle: .*"probe" uses "top"'):
        server.deploy(made(tmp_path, "probe", CALLING, "tensorferry: {uses: [top]}", "2.0"))


def test_a_missing_model_is_refused_by_name(store, tmp_path):
    with pytest.raises(tensorferry.Error, match='"top" uses the model "outer", which has to be'):
        tensorferry.serve(store / "top.mar")
    with pytest.raises(tensorferry.Error, match=r'uses the model "absent".*absent\.mar'):
        tensorferry.pack(None, name="new", handler=CALLING, uses=["absent"], store=tmp_path)


def test_pack_runs_the_used_models_for_its_examples(store, tmp_path):
    shutil.copy(store / "probe.mar", tmp_path)
    pack = functools.partial(
        tensorferry.pack, None, handler=CALLING, uses=["probe"], store=tmp_path
    )
    with pytest.raises(tensorferry.Error, match='model "probe": not that'):
        pack(name="bad", examples=[("probe", ("refuse", "not that"))])
    pack(name="good", examples=[("probe", ("echo", torch.ones(2, 3)))], batch_size=2)
    with tensorferry.serve(tmp_path, workers=(0, 1)) as server, server.client() as client:
        assert client.predict("good", ("probe", ("echo", torch.zeros(2, 3)))).sum() == 0
        [output] = client.signature("good").outputs.values()
        assert output.dtype is torch.float32


def test_a_model_that_fits_only_in_place_of_its_caller_is_refused_at_once(store, tmp_path):
    """Both load on demand, so each could wait for the other's memory."""
    with (weights := tmp_path / "weights.bin").open("wb") as file:
        file.truncate(100 * MIB)
    load = '\n    def load(self, _):\n        self.weights = open("weights.bin", "rb").read()\n'
    (config := tmp_path / "config.yaml").write_text("tensorferry: {uses: [inner]}")
    for name, source, more in [("inner", PROBE, {}), ("outer", CALLING, {"config_file": config})]:
        (handler := tmp_path / "heavy.py").write_text(source.read_text() + load)
        archive(tmp_path, name, handler, extra_files=weights, **more)
    with (
        child_cgroup() as limit,
        tensorferry.serve(tmp_path, workers=(0, 1)) as server,
        server.client(retries=0, timeout=30) as client,
    ):
        for process in running.processes(server):
            limit.with_name("cgroup.procs").write_text(str(process.pid))
        assert list(client.stream("outer", ("inner", []))) == []
        limit.write_text(str(220 * MIB))
        with pytest.raises(tensorferry.Unavailable, match=r'model "inner": .*not enough memory'):
            client.predict("outer", ("inner", ("echo", 1)))
        limit.write_text(str(600 * MIB))
        assert client.predict("outer", ("inner", ("echo", 1))) == 1


def test_pack_and_load_refuse_a_circle(store):
    with pytest.raises(tensorferry.Error, match="in a circle"):
        tensorferry.load(CALLING, name="probe", uses=["top"], store=store)
    with pytest.raises(tensorferry.Error, match='"new" uses "new"'):
        tensorferry.pack(None, name="new", handler=CALLING, uses=["new"], store=store)


@pytest.mark.parametrize("other", ["torchserve", "ray"], ids=["java", "cluster"])
def test_another_engine_refuses_a_pipeline_before_it_starts(store, other):
    refused = pytest.raises(tensorferry.Error, match="works on the native engine")
    with refused, contextlib.closing(tensorferry.serve(store, engine=other)):
        pass
