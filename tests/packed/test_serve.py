import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Error, cgroups
from tensorferry.engines.settings import reserve_port
from tests.paths import PROBE
from tests.served.helpers import WITH_DEFAULT_SIGNALS, eventually

X = torch.ones(1, 4)
CLI = [*WITH_DEFAULT_SIGNALS, sys.executable, "-m", "tensorferry"]


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(is_gone, processes)))


def free_port():
    with reserve_port("127.0.0.1") as listener:
        return listener.getsockname()[1]


def test_a_chosen_port_is_not_handed_out_again_while_a_server_starts():
    ports = [free_port() for _ in range(600)]
    assert len(set(ports)) == len(ports)


def test_two_run_side_by_side_and_clients_find_their_keys(net, net_archive):
    with tensorferry.serve(net_archive) as first, tensorferry.serve(net_archive) as second:
        for server in (first, second):
            with tensorferry.Client(server.address) as client:
                torch.testing.assert_close(client.predict("net", X), net(X))
        first.stop()
        assert not first.key_file.parent.exists()
        torch.testing.assert_close(second.client().predict("net", X), net(X))


@pytest.mark.parametrize(("workers", "chosen", "threads"), [(2, None, 3), (1, "1", 1)])
def test_threads_are_shared_out_among_workers_unless_the_user_has_chosen(
    net_archive, tmp_path, monkeypatch, workers, chosen, threads
):
    monkeypatch.setattr(cgroups, "usable_cores", lambda: 12)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    probe = archive(tmp_path, "probe", PROBE)
    with tensorferry.serve(net_archive, probe, workers=workers) as server:
        assert server.client().predict("probe", ("threads",)) == threads
        # Other libraries read this variable as they are imported, before the workers fork.
        assert psutil.Process(server._process.pid).environ()["OMP_NUM_THREADS"] == str(threads)
        assert eventually(lambda: server.log().count("share a pass") == workers)
        assert "examined again" not in server.log()  # the verdict that pack stored covers them


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_command_prints_working_code_and_leaves_nothing(net, net_archive, signal_number):
    with subprocess.Popen(
        [*CLI, "serve", net_archive.parent, "--port", str(free_port())],
        stdout=subprocess.PIPE,
        text=True,
    ) as command:
        try:
            ready, keys, code = (command.stdout.readline() for _ in range(3))
            tree = psutil.Process(command.pid).children(recursive=True)
            assert ready.startswith("Ready: gRPC on 127.0.0.1:")
            torch.testing.assert_close(eval(code, {"tensorferry": tensorferry, "x": X}), net(X))
        finally:
            command.send_signal(signal_number)
    assert command.returncode == (-9 if signal_number == signal.SIGKILL else 0)
    assert len(tree) >= 3
    assert all_gone(tree)
    assert not os.path.exists(keys.split()[1])  # noqa: PTH110


HANDLER = "import os, tensorferry\nclass H(tensorferry.TensorHandler):\n    def load(self, _): "


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "ModuleNotFoundError: No module named 'not_installed'$"),
        (HANDLER + "return abs\n    def examples(self): return [1, 'a']", "example 2 failed"),
        (HANDLER + "os.abort()", "it crashed with signal 6"),
    ],
    ids=["import", "example", "crash"],
)
def test_a_model_that_cannot_load_gives_its_own_error(net_archive, tmp_path, source, cause):
    (tmp_path / "bad.py").write_text(source)
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(Error) as caught:
        tensorferry.serve(net_archive, archive(tmp_path, "bad", tmp_path / "bad.py"), timeout=60)
    assert re.search(f"failed to load: .*{cause}", str(caught.value))
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.engines("native", "torchserve")
def test_the_error_names_the_model_and_the_cause(engine, tmp_path):
    (tmp_path / "bad.py").write_text(HANDLER + "raise RuntimeError('caf\\xe9\\n\\nau lait')")
    with pytest.raises(Error) as caught:
        tensorferry.serve(archive(tmp_path, "b_ad", tmp_path / "bad.py"), engine=engine, timeout=60)
    cause = "RuntimeError: caf\xe9" + ("\n\nau lait" if engine == "native" else "")
    assert str(caught.value) == f'model "b_ad" (version 1.0) failed to load: {cause}'


@pytest.mark.engines("torchserve")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "ModuleNotFoundError: No module named 'not_installed'$"),
        ("import os; os.abort()", "it crashed"),
    ],
    ids=["import", "crash"],
)
def test_torchserves_own_errors_do_not_hide_the_cause(engine, tmp_path, source, cause):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(Error, match=f'(?m)^model "bad" .version 1.0. failed to load: {cause}'):
        tensorferry.serve(archive(tmp_path, "bad", tmp_path / "bad.py"), engine=engine, timeout=120)


def test_a_second_worker_that_fails_later_is_waited_for(tmp_path):
    source = f"""
        try: return os.mkdir({str(tmp_path / "first")!r})
        except FileExistsError: __import__("time").sleep(1)
        raise MemoryError("no room for two")"""
    (tmp_path / "bad.py").write_text(HANDLER + source)
    with pytest.raises(Error, match="no room for two"):
        tensorferry.serve(archive(tmp_path, "bad", tmp_path / "bad.py"), workers=2, timeout=60)


def test_the_command_exits_with_the_workers_error(tmp_path):
    (tmp_path / "bad.py").write_text("raise OSError('the weights are on fire')")
    words = ["serve", archive(tmp_path, "bad", tmp_path / "bad.py"), "--port", str(free_port())]
    run = subprocess.run([*CLI, *words], capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stdout) == (1, "")
    assert run.stderr.endswith(
        '"bad" (version 1.0) failed to load: OSError: the weights are on fire\n'
    )


def test_a_java_setting_selects_torchserve_and_its_exit_is_explained(net_archive, capsys):
    settings = {"vmargs": "-XX:+NoSuchFlag", "io_ratio": 70, "NUM_WORKERS": 1}
    with pytest.raises(Error, match=re.compile("TorchServe exited.*Unrecognized", re.DOTALL)):
        tensorferry.serve(net_archive, settings=settings, timeout=60)
    said = "Using the engine torchserve, as the setting vmargs is for TorchServe's Java frontend.\n"
    said += "warning: the setting NUM_WORKERS has no effect on TorchServe\n"
    assert capsys.readouterr().err == said


def test_mistakes_are_refused_before_anything_starts(net_archive, tmp_path, monkeypatch):
    with pytest.raises(Error, match=r"holds no \.mar"):
        tensorferry.serve(tmp_path)
    with pytest.raises(Error, match=r"are both net 1\.0"):
        tensorferry.serve(net_archive, shutil.copy(net_archive, tmp_path / "copy.mar"))
    (tmp_path / "cut.mar").write_bytes(net_archive.read_bytes()[:999])
    with pytest.raises(Error, match="not a whole model archive"):
        tensorferry.serve(tmp_path / "cut.mar")
    with pytest.raises(Error, match="one line of text"):
        tensorferry.serve(net_archive, settings={"a": "b\ndisable_token_authorization=true"})
    with pytest.raises(Error, match='did you mean "max_response_size"'):
        tensorferry.serve(net_archive, settings={"max_respnse_size": 1})
    with pytest.raises(Error, match="enable_grpc_ssl needs certificate_file"):
        tensorferry.serve(net_archive, settings={"enable_grpc_ssl": True})
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(Error, match="it is busy"):
        tensorferry.serve(net_archive, port=busy.getsockname()[1])
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    with pytest.raises(Error, match=r"needs Java 17.*apt-get install"):
        tensorferry.serve(net_archive, engine="torchserve")
