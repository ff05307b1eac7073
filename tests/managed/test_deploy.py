"""deploy, rollback and remove, while callers that never retry keep calling."""

import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.archiver import archive
from tensorferry import Error, ModelNotFound, Timeout
from tests.managed.helpers import (
    await_each,
    failures,
    hold_worker,
    over_http,
    queued,
    route,
    steady_load,
    versions,
    worker_pids,
)
from tests.paths import PROBE, ROOT
from tests.served.helpers import eventually

LARGE = 5_000_000
RELEASE = ROOT / "tests" / "data" / "release-0.1"
FAILING = "import os, time, tensorferry\nclass H(tensorferry.TensorHandler):\n  def load(self, _): "
STOCK = """
import pathlib, time
def handle(data, context):
    if data:
        pathlib.Path(data[0]["path"].decode()).touch()
        while not pathlib.Path(data[0]["path"].decode()).with_name("go").exists():
            time.sleep(0.01)
        return ["done"]
"""


def test_deploy_and_rollback_drop_no_call_and_switch_every_path(server, archives, client):
    def large():
        assert torch.equal(wire.predict("probe", ("fill", (0, 7, LARGE))), sevens)

    sevens = torch.full((LARGE,), 7, dtype=torch.uint8)
    wire = server.client(retries=0, direct=False, shared_memory=False)
    callers = {
        "direct": lambda: route(client),
        "also direct": lambda: route(client),
        "grpc": lambda: route(wire),
        "stream": lambda: next(iter(list(wire.stream("probe", ("yield", [("route",)]))))),
        "direct stream": lambda: next(iter(list(client.stream("probe", ("yield", [("route",)]))))),
        "http": lambda: over_http(server, "probe", {"action": "route"}),
        "large": large,
    }
    with wire, steady_load(callers) as calls:
        spans = [("1.0", *await_each(callers, calls))]
        server.deploy(archives["2.0"])
        spans.append(("2.0", *await_each(callers, calls)))
        assert route(wire, version="1.0")["version"] == "1.0"
        assert server.rollback("probe") == "1.0"
        spans.append(("1.0", *await_each(callers, calls)))
        server.deploy(archives["2.0"])  # it is loaded already
        spans.append(("2.0", *await_each(callers, calls)))
        assert server.rollback("probe") == "1.0"
        server.remove("probe", "2.0")
        spans.append(("1.0", *await_each(callers, calls)))

    assert failures(calls) == []
    for version, start, end in spans:
        answers = [c.result for c in calls if start < c.started < c.ended < end and c.result]
        assert {answer["version"] for answer in answers} == {version}
    assert {call.result["direct"] for call in calls if call.caller == "direct"} == {True}
    assert versions(server) == ["1.0"]


def test_a_stream_in_progress_finishes_on_its_own_version(server, archives, client, tmp_path):
    values = [("route",), ("await_file", str(tmp_path / "go")), ("route",)]
    stream = client.stream("probe", ("yield", values), timeout=120)
    assert next(stream)["version"] == "1.0"
    server.deploy(archives["10.0"])
    assert route(client)["version"] == "10.0"
    (tmp_path / "go").touch()
    assert list(stream)[-1]["version"] == "1.0"

    with pytest.raises(Error, match=r"10\.0 is the default version; roll back"):
        server.remove("probe", "10.0")
    assert server.rollback("probe") == "1.0"
    with pytest.raises(Error, match=r"no version that came before 1\.0; choose one of.*10\.0"):
        server.rollback("probe")
    assert server.rollback("probe", "10.0") == "10.0"
    assert server.rollback("probe") == "1.0"
    server.remove("probe", "10.0")


@pytest.mark.parametrize(
    ("load", "timeout", "kind", "cause"),
    [
        ("raise OSError('the weights are on fire')", None, Error, "OSError: the weights are on"),
        ("os.abort()", None, Error, "failed to load: it crashed with signal 6"),
        ("time.sleep(600)", 1, Timeout, "was not ready within 1 s"),
    ],
    ids=["error", "crash", "hang"],
)
def test_a_broken_archive_gives_its_error_and_changes_nothing(
    server, client, tmp_path, load, timeout, kind, cause
):
    (tmp_path / "broken.py").write_text(FAILING + load)
    broken, before = archive(tmp_path, "probe", tmp_path / "broken.py", "3.0"), worker_pids(server)
    with steady_load({"direct": lambda: route(client)}) as calls, pytest.raises(kind, match=cause):
        server.deploy(broken, timeout=timeout)
    assert failures(calls) == []
    assert {call.result["version"] for call in calls} == {"1.0"}
    assert versions(server) == ["1.0"]
    assert eventually(lambda: len(list((server.key_file.parent / "store").iterdir())) == 1)
    assert eventually(lambda: worker_pids(server) == before)


def with_version(source, version, target):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"1.0"', f'"{version}"'.encode()))
    return target


def test_mistakes_name_their_cause(server, archives, tmp_path):
    (tmp_path / "other.py").write_text(FAILING + "pass")
    with pytest.raises(Error, match=r"1\.0 is being served already.*new --version"):
        server.deploy(archive(tmp_path, "probe", tmp_path / "other.py"))
    with pytest.raises(Error, match="not a whole model archive"):
        server.deploy(tmp_path / "other.py")
    torch.save({}, tmp_path / "model.pt")
    with pytest.raises(Error, match="If it is a model, pack it first"):
        server.deploy(tmp_path / "model.pt")
    with pytest.raises(Error, match="a version without a slash"):
        server.deploy(with_version(archives["1.0"], "feat/x", tmp_path / "slash.mar"))
    with pytest.raises(Error, match=r"missing\.mar"):
        server.deploy(tmp_path / "missing.mar")
    with pytest.raises(Error, match="expected workers to be 1 or more"):
        server.deploy(archives["2.0"], workers=0)
    for change in (server.rollback, server.remove, lambda name: server.scale(name, 2)):
        with pytest.raises(ModelNotFound, match=r'no model "prob".*did you mean "probe"'):
            change("prob")
        for name in ("", "probe/1.0", "../models", "probe?x=1", "probe\n"):
            with pytest.raises(ModelNotFound):
                change(name)
    for version in ("9", "all"):
        with pytest.raises(ModelNotFound, match=rf'no version "{version}", only.*1\.0'):
            server.remove("probe", version)
    assert versions(server) == ["1.0"]


def test_remove_lets_running_and_queued_calls_finish(server, client, tmp_path):
    def large(caller):
        return len(caller.predict("other", ("zeros", LARGE)))

    mark, go, before = tmp_path / "mark", tmp_path / "go", worker_pids(server)
    path = archive(tmp_path, "other", PROBE)
    server.deploy(path)
    path.unlink()  # the server has its own copy
    wire = server.client(retries=0, direct=False, shared_memory=False)
    with wire, ThreadPoolExecutor(7) as pool:
        running = pool.submit(hold_worker, client, "other", mark, go)
        assert eventually(mark.exists)
        calls = [pool.submit(large, caller) for caller in (client, client, wire, wire)]
        calls.append(pool.submit(over_http, server, "other", {"action": "echo", "argument": LARGE}))
        assert eventually(lambda: queued(server, "other") == 5)
        removing = pool.submit(server.remove, "other")
        assert eventually(lambda: "other" not in server.status())
        assert not removing.done()
        go.touch()
        assert [call.result() for call in calls] == [LARGE] * 5
        assert (running.result(), removing.result()) == ("done", None)
    with pytest.raises(ModelNotFound):
        route(client, "other")
    assert eventually(lambda: worker_pids(server) == before)
    assert list(server.status()) == ["probe"]


def test_remove_leaves_no_caller_waiting_who_keeps_calling(server, tmp_path):
    server.deploy(RELEASE / "net.mar", batch_size=2)  # its handler is release 0.1's
    server.deploy(archive(tmp_path, "other", PROBE))
    with (
        server.client(retries=0, timeout=20) as direct,
        server.client(retries=0, direct=False, timeout=20) as wire,
    ):
        callers = {
            "direct": lambda: route(direct, "other"),
            **{f"grpc {n}": lambda: route(wire, "other") for n in range(3)},
            **{f"old {n}": lambda: wire.signature("net") for n in range(3)},
        }
        with steady_load(callers) as calls:
            assert failures(calls) == []
            server.remove("other")
            server.remove("net")
            await_each(callers, calls)
    assert {type(call.result) for call in failures(calls)} == {ModelNotFound}
    assert list(server.status()) == ["probe"]


def test_rollback_switches_even_if_no_more_workers_can_load(server, client, tmp_path, capsys):
    once = f"\n    def load(self, _): os.mkdir({str(tmp_path / 'loaded')!r})\n"
    (tmp_path / "once.py").write_text(PROBE.read_text() + once)
    server.deploy(archive(tmp_path, "other", tmp_path / "once.py", "1"))
    server.deploy(archive(tmp_path, "other", PROBE, "2"), workers=2)
    assert server.rollback("other") == "1"
    assert route(client, "other")["version"] == "1"
    assert "other 1 could not be given 2 workers" in capsys.readouterr().err
    server.remove("other")


def test_remove_waits_for_a_stock_handler_too(server, client, tmp_path):
    def call(name):
        return client.predict("tokenizer", fields={"path": str(tmp_path / name)}, raw=True)

    (tmp_path / "stock.py").write_text(STOCK)
    server.deploy(archive(tmp_path, "tokenizer", tmp_path / "stock.py"))
    facts = server.status()["tokenizer"]["versions"]["1.0"]
    assert (facts["workers"], facts["direct"], facts["recent"]["calls"]) == (1, True, 0)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(call, name) for name in "ab"]
        assert eventually(lambda: queued(server, "tokenizer") == 1 and any(tmp_path.glob("[ab]")))
        removing = pool.submit(server.remove, "tokenizer")
        assert eventually(lambda: "tokenizer" not in server.status())
        (tmp_path / "go").touch()
        assert [call.result() for call in calls] == [b"done"] * 2
        removing.result()


def test_remove_cuts_a_call_that_outlasts_its_timeout_and_says_so(server, client, tmp_path, capsys):
    server.deploy(archive(tmp_path, "other", PROBE))
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(client.predict, "other", ("mark", (str(tmp_path / "mark"), 600, 0)))
        assert eventually((tmp_path / "mark").exists)
        waiting = pool.submit(route, client, "other")
        assert eventually(lambda: queued(server, "other") == 1)
        server.remove("other", timeout=0.5)
        with pytest.raises(Error, match="scaled down or removed") as caught:
            call.result()
        with pytest.raises(Error, match="its workers have been stopped"):
            waiting.result()
    assert "memory" not in str(caught.value)
    assert "other 1.0 was still busy after 0.5 s" in capsys.readouterr().err
