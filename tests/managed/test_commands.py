"""The commands, as people type them, and what is left when one of them is killed."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry.cli import main
from tests.managed.helpers import (
    facts,
    failures,
    hold_worker,
    route,
    steady_load,
    versions,
    worker_pids,
)
from tests.packed.test_serve import CLI, all_gone, free_port
from tests.paths import PROBE
from tests.served.helpers import eventually


@contextlib.contextmanager
def serving(folder, *words, **environment):
    """Gives its address, and a function for what it has printed."""
    port, output = free_port(), folder / "output"
    words += ("--port", str(port), "--set", f"grpc_management_port={free_port()}")
    words += ("--http-port", str(free_port()))
    for listener in ("management", "metrics"):  # other tests use the usual ports
        words += ("--set", f"{listener}_address=http://127.0.0.1:{free_port()}")
    with output.open("wb") as file:
        command = subprocess.Popen(
            [*CLI, "serve", *words],
            stdout=file,
            stderr=file,
            env=os.environ | environment,
        )

    def said():
        return output.read_text(errors="replace")

    with command:
        try:
            assert eventually(lambda: "is the default" in said() or command.poll() is not None, 120)
            assert command.poll() is None, said()
            yield f"127.0.0.1:{port}", said
        finally:
            command.terminate()


def run(address, *words, status=0):
    result = CliRunner().invoke(main, [*map(str, words), "--address", address])
    assert result.exit_code == status, result.output
    return result.output


def test_several_versions_and_every_command(archives, tmp_path):
    store = archives["1.0"].parent
    without_java = {"PATH": str(tmp_path), "JAVA_HOME": str(tmp_path)}
    with (
        serving(tmp_path, store, **without_java) as (address, said),
        tensorferry.Client(address) as client,
    ):
        assert "Starting the native server with probe" in said()
        assert "probe: version 10.0 is the default; also loaded: 1.0, 2.0" in said()
        for start in ("Ready: gRPC on", "Management: HTTP on http://127", "Metrics: http://127"):
            assert start in said()
        assert route(client)["version"] == "10.0"

        assert "probe 2.0 now gets every new call" in run(address, "rollback", "probe")
        assert route(client)["version"] == "2.0"
        assert "Removed probe 1.0" in run(address, "remove", "probe", "--version", "1.0")
        assert "until you remove them: 2.0" in run(address, "deploy", archives["10.0"])
        assert "probe 10.0 has 1 worker." in run(address, "scale", "probe", 1)

        titles, *rows = map(str.split, run(address, "status").splitlines())
        assert titles[:4] == ["MODEL", "VERSION", "WORKERS", "DEVICE"]
        assert rows[0][:3] == ["probe", "2.0", "1/1"]
        assert rows[1][:4] == ["probe", "10.0", "(default)", "1/1"]
        assert json.loads(run(address, "status", "--json"))["probe"]["default"] == "10.0"

        assert 'no model "pose"' in run(address, "rollback", "pose", status=1)
        assert address in run(f"localhost:{free_port()}", "status", status=1)
        run(address, "remove", "probe")
        assert "has no models" in run(address, "status")
    assert len(list(store.glob("*.mar"))) == 3


@pytest.mark.parametrize(
    ("address", "cause"), [("192.0.2.1:7070", "is not this host"), ("7070", "expected an address")]
)
def test_only_a_server_on_this_host_is_managed(address, cause):
    assert cause in run(address, "status", status=1)


@contextlib.contextmanager
def killed(server, *words):
    """The command runs beside the block, and then gets SIGKILL."""
    command = [*CLI, *words, "--address", server.address]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield
            assert process.poll() is None
        finally:
            process.kill()


def slow_loader(folder, name, version):
    """A probe whose workers make the file `loading`, and then wait for the file `go`."""
    load = f"""
    def load(self, _):
        open({str(folder / "loading")!r}, "w").close()
        self.do_await_file({str(folder / "go")!r})
"""
    (folder / "slow.py").write_text(PROBE.read_text() + load)
    return archive(folder, name, folder / "slow.py", version)


def test_a_killed_deploy_leaves_nothing_behind(server, client, tmp_path):
    before, slow = worker_pids(server), slow_loader(tmp_path, "probe", "3.0")
    with steady_load({"direct": lambda: route(client)}) as calls:
        with killed(server, "deploy", slow, "--workers", "2"):
            assert eventually((tmp_path / "loading").exists, 60)
        assert eventually(lambda: worker_pids(server) == before)
        assert eventually(lambda: len(list((server.key_file.parent / "store").iterdir())) == 1)
    assert failures(calls) == []
    assert {call.result["version"] for call in calls} == {"1.0"}
    assert versions(server) == ["1.0"]
    assert client.predict("probe", ("threads",)) == 2

    (tmp_path / "go").touch()
    server.deploy(slow)
    assert facts(server, version="3.0")["workers"] == 1  # not the killed command's number
    server.rollback("probe")
    server.remove("probe", "3.0")


def test_a_killed_scale_and_a_killed_remove_complete(server, client, tmp_path):
    before, go, mark = worker_pids(server), tmp_path / "go", tmp_path / "mark"
    go.touch()
    server.deploy(slow_loader(tmp_path, "other", "1.0"))

    go.unlink()
    with killed(server, "scale", "other", "2"):
        assert eventually(lambda: facts(server, "other")["workers_wanted"] == 2, 60)
    go.touch()
    assert eventually(lambda: facts(server, "other")["workers"] == 2)

    go.unlink()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(hold_worker, client, "other", mark, go)
        assert eventually(mark.exists)
        with killed(server, "remove", "other"):
            assert eventually(lambda: "other" not in server.status(), 60)
        go.touch()
        assert call.result() == "done"
    assert eventually(lambda: worker_pids(server) == before)


def test_reload_follows_good_archives_and_outlives_bad_ones(tmp_path):
    def save(text, version="1.0", target=None):
        handler.write_text(f"{PROBE.read_text()}\n    def do_which(self, _): return {text}\n")
        archive(tmp_path, "probe", handler, version).replace(target or path)

    def which():
        return client.predict("probe", ("which",))

    (store := tmp_path / "store").mkdir()
    (temporary := tmp_path.parent / "é").mkdir()
    handler, path = tmp_path / "probe.py", store / "probe.mar"
    save("'first'")
    # A temporary folder whose name is not in the C locale comes along for the ride.
    with (
        serving(tmp_path, store, "--reload", LC_ALL="C", TMPDIR=str(temporary)) as (address, said),
        tensorferry.Client(address, retries=0) as client,
        tensorferry.Client(address, retries=0, direct=False) as wire,
        steady_load({"direct": which, "by number": lambda: route(wire, version="1.0")}) as calls,
    ):
        assert list(temporary.glob("tensorferry-*"))
        path.write_bytes(b"half an archive")
        assert eventually(lambda: "not a whole model archive" in said())
        save("(")
        assert eventually(lambda: "probe goes on serving" in said(), 90)
        assert "SyntaxError" in said().partition("goes on serving")[2]
        assert which() == "first"
        loads = said().count("Loading probe")
        save("0\n    time.sleep(600)")
        assert eventually(lambda: said().count("Loading probe") > loads)
        save("'second'")
        assert eventually(lambda: "Reloaded probe" in said(), 90)
        assert which() == "second"
        save("'third'", "2.0", store / "new.mar")
        assert eventually(lambda: "its default version is 2.0" in said(), 90)
        models = json.loads(run(address, "status", "--json"))
    assert list(models["probe"]["versions"]) == ["1.0", "2.0"]
    assert failures(calls) == []
    answers = [call.result for call in calls if call.caller == "direct"]
    assert [text for text, _ in itertools.groupby(answers)][:2] == ["first", "second"]


def test_reload_is_refused_where_it_cannot_work(archives):
    store = archives["1.0"].parent
    for words, cause in [
        ([store, "--engine", "torchserve"], "--reload needs the native engine"),
        ([store, "--set", "vmargs=-Xmx1g"], "the setting vmargs is for TorchServe"),
        ([store, "--set", "disable_token_authorization=true"], "its keys are off"),
        (["--set", f"model_store={store}"], "--reload needs the archives"),
    ]:
        result = CliRunner().invoke(main, ["serve", "--reload", *map(str, words)])
        assert (result.exit_code, cause in result.output) == (1, True), result.output


OWNER = """
import os, sys, time, tensorferry
server = tensorferry.serve(sys.argv[1])
if not (child := os.fork()):
    time.sleep(120)
    os._exit(0)
print(server._process.pid, child, flush=True)
time.sleep(120)
"""


def test_a_killed_owner_leaves_no_server_although_it_had_forked(archives):
    command = [sys.executable, "-c", OWNER, archives["1.0"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        try:
            launcher, child = (psutil.Process(int(p)) for p in owner.stdout.readline().split())
            tree = [launcher, *launcher.children(recursive=True)]
        finally:
            owner.kill()
    try:
        assert len(tree) >= 3
        assert all_gone(tree)
        assert child.status() != psutil.STATUS_ZOMBIE
    finally:
        child.kill()
