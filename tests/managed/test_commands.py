"""The commands, on a `tensorferry serve --reload` of a store with three versions."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry.cli import main
from tests.native.helpers import go_direct, route
from tests.managed.helpers import failures, steady_load, versions
from tests.packed.test_serve import CLI, all_gone, free_port
from tests.paths import PROBE
from tests.served.helpers import eventually


@contextlib.contextmanager
def serving(folder, *words, **environment):
    """Gives its address, and a function for what it has printed."""
    port, output = free_port(), folder / "output"
    words += ("--port", str(port), "--set", f"grpc_management_port={free_port()}")
    for listener in ("inference", "management", "metrics"):  # other tests use the usual ports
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
    with serving(tmp_path, store) as (address, said), tensorferry.Client(address) as client:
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
def interrupted(server, words, at, signal_number):
    """The block runs once the command has printed `at`, and the signal follows it."""
    command = [*CLI, *words, "--address", server.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while at not in said:
                line = process.stderr.readline()
                assert line, f"it exited with {process.wait()} before {at!r}, and said: {said}"
                said += line
            yield
        finally:
            process.send_signal(signal_number)
            process.communicate()


def test_a_model_outlives_an_interrupted_remove(server, archives, client, tmp_path):
    server.scale("probe", 2)  # one is kept busy, and the other drains
    for signal_number in (signal.SIGHUP, signal.SIGKILL):
        interrupt_remove(server, archives, client, tmp_path / signal_number.name, signal_number)
    server.scale("probe", 1)


def interrupt_remove(server, archives, client, go, signal_number):
    def is_draining():
        return any(server._folder.glob("models/*/.tensorferry-workers/drain-leaving"))

    for flag in server._folder.glob("models/*/.tensorferry-workers/drain-leaving"):
        flag.unlink()
    with ThreadPoolExecutor(1) as pool, server.client(direct=False, timeout=120) as wire:
        call = pool.submit(wire.predict, "probe", ("await_file", str(go)))
        with interrupted(server, ["remove", "probe"], "Waiting for the calls", signal_number):
            assert eventually(is_draining)
            time.sleep(0.5)
        go.touch()
        call.result()
    if signal_number == signal.SIGKILL:  # it could not put the default back
        server.deploy(archives["1.0"])
    assert versions(server) == ["1.0"]
    with steady_load({n: lambda: route(client) for n in range(3)}) as calls:
        assert eventually(lambda: len({c.result["pid"] for c in calls if c.result["direct"]}) == 2)


def test_an_interrupted_deploy_leaves_one_version_or_the_other(server, archives, client):
    words = ["deploy", archives["2.0"]]
    with interrupted(server, words, "Loading probe 2.0", signal.SIGHUP):
        assert eventually(lambda: "2.0" in versions(server))
    assert versions(server) == ["1.0"]

    with interrupted(server, words, "Switched probe to 2.0", signal.SIGKILL):
        pass
    assert server.status()["probe"]["default"] == "2.0"
    with interrupted(server, [*words, "--batch-size", "2"], "Loading probe 2.0 ", signal.SIGTERM):
        pass
    assert route(client)["version"] == "2.0+next"
    assert server.rollback("probe") == "1.0"
    assert versions(server) == ["1.0"]
    go_direct(client)


def test_reload_follows_good_archives_and_outlives_bad_ones(archives, tmp_path):
    def save(text):
        handler.write_text(f"{PROBE.read_text()}\n    def do_which(self, _): return {text}\n")
        archive(tmp_path, "probe", handler).replace(path)

    def which():
        return client.predict("probe", ("which",))

    (store := tmp_path / "store").mkdir()
    (temporary := tmp_path.parent / "é").mkdir()
    handler, path = tmp_path / "probe.py", store / "probe.mar"
    save("'first'")
    # A temporary folder that Java cannot name in the C locale comes along for the ride.
    with (
        serving(tmp_path, store, "--reload", LC_ALL="C", TMPDIR=str(temporary)) as (address, said),
        tensorferry.Client(address, retries=0) as client,
        steady_load({"direct": which}) as calls,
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
        shutil.copy(archives["2.0"], store / "new.mar")
        assert eventually(lambda: "its default version is 2.0" in said(), 90)
        models = json.loads(run(address, "status", "--json"))
    assert list(models["probe"]["versions"]) == ["1.0", "2.0"]
    assert [call for call in failures(calls) if "do_which" not in str(call.result)] == []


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
