"""The Makefile's targets in a copy of the project, on free ports, with this environment."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.archiver import archive
from tensorferry.engines import settings
from tensorferry.files.mar import read_archive
from tensorferry.files.properties import read_properties
from tests.paths import ROOT, TENSOR_HANDLER
from tests.served.helpers import WITH_DEFAULT_SIGNALS, eventually


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir()
    for name in ("benchmarks", "client", "demo", "handlers", "scripts"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / "model_store").mkdir()
    (folder / ".venv").mkdir()
    for name in ("bin", "lib", "pyvenv.cfg"):
        (folder / ".venv" / name).symlink_to(Path(sys.prefix, name))
    (folder / ".venv" / "installed").touch()
    settings.write(settings.resolve({}, usual_ports=False), folder)
    yield folder
    make(folder, "stop")


@pytest.fixture
def with_model(project, pose_file):
    """Saves make the seconds of building it."""
    (project / "build").mkdir()
    shutil.copy(pose_file, project / "build" / "pose.pt")


def make(project, *targets):
    return subprocess.run(["make", *targets], cwd=project, capture_output=True, text=True)


def server_processes(project):
    marker = f"{project}/.java/bin"
    found = []
    for process in psutil.process_iter(["environ", "cmdline"]):
        is_server = any("ModelServer" in a or "_worker" in a for a in process.info["cmdline"] or [])
        if is_server and marker in (process.info["environ"] or {}).get("PATH", ""):
            found.append(process)
    return found


def test_the_steps_one_by_one(project):
    run = make(project, "archive", "start", "predict")
    assert "got torch.float32 [1, 17, 80, 64]" in run.stdout, run.stderr
    assert len(server_processes(project)) == 2

    again = make(project, "demo")
    assert "make stop" in again.stderr
    assert len(server_processes(project)) == 2

    assert make(project, "stop").returncode == 0
    assert eventually(lambda: not server_processes(project))
    assert not (project / "key_file.json").exists()


@pytest.mark.usefixtures("with_model")
def test_the_archiver_replaces_no_other_version(project):
    other = project / "model_store" / "pose.mar"
    archive(project, "pose", TENSOR_HANDLER, "2.0").rename(other)
    assert "pose.mar holds pose 2.0. Move it away" in make(project, "archive").stderr
    assert read_archive(other).version == "2.0"


@pytest.mark.usefixtures("with_model")
def test_a_failing_demo_stops_its_server(project):
    (project / "client" / "predict.py").write_text("raise SystemExit('no luck')")
    run = make(project, "demo")
    assert run.returncode != 0
    assert "no luck" in run.stderr
    assert eventually(lambda: not server_processes(project))


@pytest.mark.usefixtures("with_model")
def test_ctrl_c_stops_the_demos_server(project):
    with subprocess.Popen(
        [*WITH_DEFAULT_SIGNALS, "make", "demo"],
        cwd=project,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as demo:
        assert eventually(lambda: len(server_processes(project)) == 3, 90)
        os.killpg(demo.pid, signal.SIGINT)
    assert demo.returncode != 0
    assert eventually(lambda: not server_processes(project))
    assert eventually(lambda: not (project / ".run").is_symlink())


def test_a_busy_port_is_named(project):
    port = read_properties(project / "config.properties")["grpc_inference_port"]
    with socket.create_server(("127.0.0.1", int(port))):
        run = make(project, "start")
    assert run.returncode != 0
    assert f"port {port} (grpc_inference_port): it is busy" in run.stderr


@pytest.mark.parametrize("java", [None, "echo 'openjdk version \"1.8.0\"' >&2"])
def test_without_java_17_the_first_message_says_how_to_get_it(project, tmp_path, java):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("make", "bash", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    if java:
        Path(tools, "java").write_text(f"#!/bin/sh\n{java}")
        Path(tools, "java").chmod(0o755)
    run = subprocess.run(
        ["make", "demo"], cwd=project, env={"PATH": str(tools)}, capture_output=True, text=True
    )
    assert run.stdout == ""
    assert run.stderr.startswith("TorchServe needs Java 17. Install it with: sudo apt-get")
