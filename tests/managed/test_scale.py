import os
import signal

import pytest

from benchmarks.archiver import archive
from tensorferry import Error
from tests.native.helpers import route
from tests.managed.helpers import await_each, failures, steady_load, worker_pids
from tests.paths import PROBE
from tests.served.helpers import eventually


def test_scaling_under_load_loses_no_call(server):
    def threads():
        return direct.predict("probe", ("threads",))

    direct, wire = server.client(), server.client(direct=False)
    callers = {f"direct {n}": lambda: route(direct) for n in range(3)}
    callers |= {f"grpc {n}": lambda: route(wire) for n in range(4)}
    callers["slow"] = lambda: wire.predict("probe", ("sleep", 0.05))
    with direct, wire, steady_load(callers) as calls:
        assert eventually(lambda: threads() == 2)
        server.scale("probe", 3)
        assert server.status()["probe"]["versions"]["1.0"]["workers"] == 3
        for is_direct in (True, False):
            assert eventually(
                lambda is_direct=is_direct: (
                    worker_pids(server)
                    == {c.result["pid"] for c in list(calls) if went(c, is_direct)}
                )
            )
        assert eventually(lambda: {threads() for _ in range(9)} == {1})
        server.scale("probe", 1)
        await_each(callers, calls)
        assert eventually(lambda: threads() == 2)

    assert failures(calls) == []
    assert eventually(lambda: len(worker_pids(server)) == 1), server.log()[-5000:]
    facts = server.status()["probe"]["versions"]["1.0"]
    assert (facts["workers"], facts["workers_wanted"]) == (1, 1)


def went(call, is_direct):
    return isinstance(call.result, dict) and call.result["direct"] == is_direct


def test_min_workers_alone_is_enough_and_choices_outlast_a_version(server, client, tmp_path):
    def sizes(version):
        facts = server.status()["other"]["versions"][version]
        return facts["workers"], facts["batch_size"]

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
