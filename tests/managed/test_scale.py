import os
import signal

import pytest

from benchmarks.archiver import archive
from tensorferry import Error
from tests.managed.helpers import (
    await_each,
    facts,
    failures,
    manage,
    over_http,
    route,
    steady_load,
    worker_pids,
)
from tests.paths import PROBE
from tests.served.helpers import eventually


def test_scaling_under_load_loses_no_call(server, client):
    def pids(protocol):
        ours = (call for call in list(calls) if call.caller.startswith(protocol))
        return {call.result["pid"] for call in ours if isinstance(call.result, dict)}

    wire = server.client(direct=False, retries=0)
    callers = {f"direct {n}": lambda: route(client) for n in range(2)}
    callers |= {f"grpc {n}": lambda: route(wire) for n in range(2)}
    callers["http"] = lambda: over_http(server, "probe", {"action": "status"})
    callers |= {f"slow {n}": lambda: wire.predict("probe", ("sleep", 0.05)) for n in range(3)}
    with wire, steady_load(callers) as calls:
        server.scale("probe", 3)
        assert facts(server)["workers"] == len(worker_pids(server)) == 3
        for protocol in ("direct", "grpc", "http"):
            assert eventually(lambda protocol=protocol: pids(protocol) == worker_pids(server))
        server.scale("probe", 1)
        assert len(worker_pids(server)) == 1
        await_each(callers, calls)

    assert failures(calls) == []
    assert (facts(server)["workers"], facts(server)["workers_wanted"]) == (1, 1)


def test_the_workers_of_default_versions_divide_the_cores(server, archives, client, tmp_path):
    def threads():
        return client.predict("probe", ("threads",))

    assert threads() == 2
    server.scale("probe", 2)
    assert threads() == 1
    server.scale("probe", 1)
    assert threads() == 2
    assert manage(server, "POST", "/models", url=archives["2.0"].name, initial_workers=2)[0] == 200
    assert threads() == 2
    server.remove("probe", "2.0")
    server.deploy(archive(tmp_path, "other", PROBE))
    assert threads() == client.predict("other", ("threads",)) == 1
    server.remove("other")
    assert threads() == 2


def test_a_worker_that_cannot_load_leaves_the_old_number(server, client, tmp_path):
    once = f"\n    def load(self, _): os.mkdir({str(tmp_path / 'loaded')!r})\n"
    (tmp_path / "once.py").write_text(PROBE.read_text() + once)
    server.deploy(archive(tmp_path, "other", tmp_path / "once.py"))
    worker = route(client, "other")["pid"]
    with pytest.raises(Error, match="failed to load: FileExistsError"):
        server.scale("other", 2)
    found = facts(server, "other")
    assert (found["workers"], found["workers_wanted"]) == (1, 1)
    assert found["error"] is None  # as it has all the workers that are wanted
    assert route(client, "other")["pid"] == worker
    server.remove("other")


def test_min_workers_alone_is_enough_and_choices_outlast_a_version(server, client, tmp_path):
    def sizes(version):
        found = facts(server, "other", version)
        return found["workers"], found["batch_size"]

    (config := tmp_path / "config.yaml").write_text("minWorkers: 2\n")
    server.deploy(archive(tmp_path, "other", PROBE, "1", config_file=config), batch_size=4)
    assert sizes("1") == (2, 4)
    server.scale("other", 1)
    server.deploy(archive(tmp_path, "other", PROBE, "2", config_file=config))
    assert sizes("2") == (1, 4)

    server.remove("other", "1")
    with steady_load({"direct": lambda: route(client, "other")}) as calls:
        server.deploy(tmp_path / "other-2.mar", batch_size=2)
    assert failures(calls) == []
    assert list(server.status()["other"]["versions"]) == ["2"]
    assert sizes("2") == (1, 2)
    for workers in (2, 1):
        server.deploy(tmp_path / "other-2.mar", workers=workers)
        assert sizes("2") == (workers, 2)
    server.remove("other")


def test_a_workers_earlier_error_is_not_blamed_for_a_crash(server, tmp_path):
    starts = tmp_path / "starts"
    (tmp_path / "moody.py").write_text(f"""
import os, pathlib
starts = pathlib.Path({str(starts)!r})
with starts.open("a") as file:
    print(os.getpid(), file=file)
count = len(starts.read_text().split())
if count == 2:
    raise OSError("an earlier error")
if count > 2:
    os.abort()
def handle(data, context): pass
""")
    server.deploy(archive(tmp_path, "moody", tmp_path / "moody.py"))
    try:
        os.kill(int(starts.read_text()), signal.SIGKILL)
        assert eventually(lambda: len(starts.read_text().split()) > 2, 60)
        with pytest.raises(Error, match="failed to load") as caught:
            server.scale("moody", 2)
        assert "an earlier error" not in str(caught.value)
    finally:
        server.remove("moody")
