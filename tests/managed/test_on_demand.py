"""Workers that follow the load, down to none, within the memory that there is."""

import os
import time
import types
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tensorferry
from benchmarks import running
from benchmarks.archiver import archive
from tensorferry import cgroups
from tensorferry.engines import machine
from tests.managed.helpers import child_cgroup, hold_worker, manage, queued, route
from tests.managed.test_commands import slow_loader
from tests.native.helpers import Plain, busy, plain_call
from tests.paths import PROBE
from tests.served.helpers import eventually, http, log_so_far

MIB = 2**20
IDLE_S = 1.5


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    return Plain(tmp_path_factory.mktemp("moody"), "moody", minWorkers=0)


@pytest.fixture(scope="module")
def server(tmp_path_factory, moody):
    store = tmp_path_factory.mktemp("store")
    (config := store / "config.yaml").write_text("{minWorkers: 0, maxWorkers: 2}")
    probe = archive(store, "probe", PROBE, config_file=config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cgroups, "usable_cores", lambda: 2)
        patch.delenv("OMP_NUM_THREADS", raising=False)
        started = tensorferry.serve(
            probe, moody.archive, idle_timeout=IDLE_S, state_file=os.devnull
        )
    with started:
        yield started


def workers(server, model="probe"):
    return len(manage(server, "GET", f"/models/{model}")[1][0]["workers"])


def is_ready(server, model=""):
    path = f"models/{model}" if model else "health"
    return http(f"{server.http_address}/v2/{path}/ready", "")[0] == 200


def test_a_model_loads_at_a_call_and_unloads_while_it_is_probed(server, client):
    assert is_ready(server)
    assert is_ready(server, "probe")
    assert workers(server) == 0
    first = route(client)["pid"]
    assert eventually(lambda: is_ready(server, "probe") and not workers(server))
    assert is_ready(server, "probe")
    with server.client(direct=False, retries=0) as by_grpc:
        by_grpc.wait_ready("probe")
        assert route(by_grpc)["pid"] != first


def test_workers_follow_the_queue_and_divide_the_cores(server, client):
    assert client.predict("probe", ("threads",)) == 2
    with busy(server):
        assert client.predict("probe", ("threads",)) == 1  # which a second worker has to answer
        assert eventually(lambda: workers(server) == 1)  # the busy one outlasts the idle timeout
    assert client.predict("probe", ("threads",)) == 2
    assert log_so_far(server).count("gets worker 2") == 1


def test_a_model_that_cannot_load_fails_only_its_own_calls(server, client, moody):
    moody.set_fate("raise")
    for _ in range(2):
        assert "fails to load" in plain_call(server, "moody")["message"]
        assert is_ready(server)
    assert "no weights today" in server.status()["moody"]["versions"]["1.0"]["error"]
    assert route(client)["version"] == "1.0"
    assert len(moody.loads()) == 2  # it is not tried again without a call
    with pytest.raises(tensorferry.Error, match="no weights today"):
        server.deploy(moody.archive)

    moody.set_fate("")
    assert eventually(lambda: is_ready(server, "moody"))
    assert "pid" in plain_call(server, "moody")
    assert server.status()["moody"]["versions"]["1.0"]["error"] is None


def test_a_first_call_keeps_its_deadline_and_outlasts_a_removal(server, client, tmp_path):
    (go := tmp_path / "go").touch()
    server.deploy(slow_loader(tmp_path, "slow", "1.0"), workers=(0, 1))
    assert (tmp_path / "loading").exists()
    go.unlink()
    assert eventually(lambda: not workers(server, "slow"))
    with pytest.raises(tensorferry.Timeout):
        route(client, "slow", timeout=0.3)

    assert eventually(lambda: not queued(server, "slow"))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(route, client, "slow")
        assert eventually(lambda: queued(server, "slow"))
        removing = pool.submit(server.remove, "slow")
        assert eventually(lambda: manage(server, "GET", "/models/slow")[0] == 404)
        go.touch()
        assert waiting.result()["version"] == "1.0"
        removing.result()


def test_only_a_maximum_makes_no_workers_mean_on_demand(server, client):
    manage(server, "PUT", "/models/probe", min_worker=0, synchronous=True)
    with pytest.raises(tensorferry.Unavailable, match="it has no workers"):
        route(client)
    assert not is_ready(server, "probe")
    manage(server, "PUT", "/models/probe", min_worker=0, max_worker=2, synchronous=True)
    assert route(client)["version"] == "1.0"


ACCUMULATOR = """
import time

import tensorferry


class Accumulator(tensorferry.TensorHandler):
    def load(self, _):
        self.total = 0

    def examples(self):
        return [0.0]

    def forward(self, seconds):
        time.sleep(seconds)
        self.total += 1
        return self.total
"""


def test_a_model_that_keeps_state_keeps_its_one_worker(server, client, tmp_path):
    (handler := tmp_path / "accumulator.py").write_text(ACCUMULATOR)
    (config := tmp_path / "shared.yaml").write_text("tensorferry: {state: shared}")
    server.deploy(archive(tmp_path, "sum", handler, config_file=config), workers=(0, 2))
    with ThreadPoolExecutor() as pool:
        totals = pool.map(lambda seconds: client.predict("sum", seconds), [0.9, 0.9, 0.9])
        assert sorted(totals) == [1, 2, 3]
    route(client)
    assert eventually(lambda: not workers(server))  # so the idle timeout has passed
    assert client.predict("sum", 0.0) == 4
    assert log_so_far(server).count("so its workers do not follow the load") == 1
    server.remove("sum")


def test_within_a_containers_limit_the_idle_model_used_least_recently_goes(tmp_path):
    with (weights := tmp_path / "weights.bin").open("wb") as file:
        file.truncate(100 * MIB)
    load = '\n    def load(self, _):\n        self.weights = open("weights.bin", "rb").read()\n'
    (handler := tmp_path / "heavy.py").write_text(PROBE.read_text() + load)
    heavy = archive(tmp_path, "heavy", handler, extra_files=weights)
    small = archive(tmp_path, "small", PROBE)
    names = ["a", "b", "c"]
    settings = {
        "model_store": tmp_path,
        "load_models": ",".join([small.name, *(f"{n}={heavy.name}" for n in names)]),
    }
    with (
        child_cgroup() as limit,
        tensorferry.serve(settings=settings, workers=(0, 1)) as server,
        server.client(retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):

        def loaded_after(*called):
            for name in called:
                route(client, name)
            return "".join(name for name in names if workers(server, name))

        for process in running.processes(server):
            limit.with_name("cgroup.procs").write_text(str(process.pid))
        limit.write_text(str(100 * MIB))
        with pytest.raises(tensorferry.Unavailable, match="not enough memory to load it"):
            route(client, "a")

        limit.write_text(str(450 * MIB))  # two workers, and the room to load the second
        started = time.monotonic()
        assert loaded_after("a", "b", "a") == "ab"
        assert loaded_after("c") == "ac"
        assert time.monotonic() - started > 2  # which a model stays for, at least

        mark, go = tmp_path / "mark", tmp_path / "go"
        held = pool.submit(hold_worker, client, "a", mark, go)
        try:
            assert eventually(mark.exists)
            assert loaded_after("c", "b") == "ab"
        finally:
            go.touch()
        assert held.result() == "done"

        server.scale("a", (1, 2))
        assert loaded_after("b", "c") == "ac"

        mark.unlink()
        go.unlink()
        held = pool.submit(hold_worker, client, "a", mark, go)
        try:
            assert eventually(mark.exists)
            with pytest.raises(tensorferry.Timeout):  # as only unloading c would give it a worker
                route(client, "a", timeout=3)
            assert loaded_after() == "ac"

            mark.unlink()
            pool.submit(hold_worker, client, "c", mark, go)
            assert eventually(mark.exists)
            limit.write_text(str(330 * MIB))  # no room for a third
            waiting = pool.submit(route, client, "b")
            assert eventually(lambda: queued(server, "b"))
            with pytest.raises(tensorferry.Timeout):  # it would fit, but b came first
                route(client, "small", timeout=1)
            assert not workers(server, "small")
        finally:
            go.touch()
        assert held.result() == "done"
        assert waiting.result()["version"] == "1.0"
        assert "killed" not in log_so_far(server)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": 1000 * MIB}),
        ("0::/", {"memory.max": "max", "memory.high": 1000 * MIB}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 1000 * MIB}),
    ],
)
def test_a_cgroups_page_cache_is_spare(tmp_path, monkeypatch, membership, files):
    """With a copy of the kernel's files, as a machine has only one of the two versions."""
    prefix = "total_" if "memory" in membership else ""
    cache = f"shmem {50 * MIB}\n{prefix}active_file {100 * MIB}\n{prefix}inactive_file {200 * MIB}"
    for name, limit in files.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
        path.with_name("memory.stat").write_text(cache)
        usage = "memory.usage_in_bytes" if prefix else "memory.current"
        path.with_name(usage).write_text(f"{900 * MIB}\n")
    (tmp_path / "own").write_text(f"{membership}\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_CGROUPS", tmp_path)
    host = types.SimpleNamespace(total=2**36, available=2**35)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    assert machine.spare_memory() == (1000 - 600 - 100) * MIB
    host.available = 600 * MIB
    assert machine.spare_memory() == (600 - 512) * MIB
