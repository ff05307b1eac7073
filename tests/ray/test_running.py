"""A local Ray: its limits, its faults and its end."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tests.paths import ROOT
from tests.ray.conftest import SETTINGS
from tests.served.helpers import curl, eventually, health, key_of, worker_pid

pytestmark = pytest.mark.ray


def command(*arguments):
    line = [sys.executable, "-m", "tensorferry", *arguments]
    return subprocess.run(line, capture_output=True, text=True)


def test_minilm_answers_as_it_does_in_this_process(ray, client):
    texts = ["The ferry leaves the harbour at seven.", "It rains.", "Boats sail at 7."]
    vectors = client.predict("embed", texts)
    assert vectors.shape == (3, 384)
    with tensorferry.load(ROOT / "build" / "embed.mar") as local:
        torch.testing.assert_close(vectors, local.predict(texts))
        assert client.signature("embed") == local.signature()
    reply = curl(ray, "embed", "-H", "Content-Type: application/json", "-d", json.dumps(texts))[2]
    assert torch.equal(torch.tensor(json.loads(reply)), vectors)


def test_health_and_bench(ray):
    assert health("net", "--address", ray.address) == (0, "net is healthy\n")
    assert health("absent", "--address", ray.address)[0] == 1
    run = command("bench", "net", "--address", ray.address, "--callers", "2", "--seconds", "0.5")
    assert run.returncode == 0, run.stderr
    assert "FORWARD" in run.stdout
    assert "example" in run.stdout


def test_managing_points_to_rays_commands(ray, probe_archive):
    for change in (
        lambda: ray.deploy(probe_archive),
        lambda: ray.rollback("stock"),
        lambda: ray.scale("probe", 2),
        lambda: ray.remove("probe"),
        ray.status,
        lambda: ray.management_address,
    ):
        with pytest.raises(tensorferry.Error, match=r"runs on Ray.*`serve deploy CONFIG`"):
            change()
    run = command("scale", "probe", "2", "--address", ray.address)
    assert (run.returncode, "`serve deploy CONFIG`" in run.stderr) == (1, True)


def test_a_client_that_insists_on_shared_memory_is_told_why_not(ray):
    with pytest.raises(tensorferry.Unavailable, match=r"shared_memory=True, but .* runs on Ray"):
        ray.client(shared_memory=True).predict("probe", ("echo", 1))


def test_size_limits(ray, client, tmp_path):
    worker, limit = worker_pid(client), SETTINGS["max_request_size"]
    for size in (limit, 4 * limit):
        with pytest.raises(tensorferry.TooLarge, match="max_request_size"):
            client.predict("probe", ("echo", torch.zeros(size, dtype=torch.uint8)))
    with ray.client(direct=False) as by_grpc:  # as in chunks on TorchServe
        assert len(by_grpc.predict("probe", ("zeros", 2**23))) == 2**23
    with pytest.raises(tensorferry.TooLarge, match="max_response_size of 8,388,608"):
        client.predict("probe", fields={"data": tensorferry.encode(("zeros", 2**23))})
    (tmp_path / "large").write_bytes(bytes(limit + 1))
    for how in ([], ["-H", "Transfer-Encoding: chunked"]):
        assert curl(ray, "probe", "-T", tmp_path / "large", *how)[0] == 413
    assert worker_pid(client) == worker


def test_a_full_queue_turns_calls_away(client, tmp_path):
    def call(_):
        try:
            return client.predict("probe", ("await_file", str(tmp_path / "go")))
        except tensorferry.Unavailable as error:
            (tmp_path / "go").touch()
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(call, range(8)))
    assert outcomes.count(None) >= 2
    assert any("its queue is full" in outcome for outcome in filter(None, outcomes))


@pytest.mark.parametrize(
    ("request_value", "cause"),
    [(("die",), "died during the call"), (("sleep", 600), "died"), (("lose_device",), "assert")],
    ids=["killed", "past responseTimeout", "a failed device"],
)
def test_ray_replaces_a_replica(ray, client, request_value, cause):
    worker = worker_pid(client)
    with pytest.raises(tensorferry.Error, match=cause):
        client.predict("probe", request_value)
    with ray.client(timeout=120, retries=9) as patient:
        assert worker_pid(patient) != worker


def test_a_replicas_death_is_seen_though_it_has_a_child(client):
    child = psutil.Process(client.predict("probe", ("fork",)))
    try:
        with pytest.raises(tensorferry.Unavailable, match="died during the call"):
            client.predict("probe", ("die",), timeout=40)  # the child lives for longer
        assert worker_pid(client)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


def test_a_call_whose_front_dies_is_retried(ray, tmp_path):
    tree = psutil.Process(ray._process.pid).children(recursive=True)
    [front] = [p for p in tree if "NodeFront" in "".join(p.cmdline()[:1])]
    with ray.client(timeout=120, retries=9) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(client.predict, "probe", ("mark", (str(tmp_path / "marks"), 1, 3)))
        assert eventually((tmp_path / "marks").exists)
        front.kill()
        assert call.result().shape == (3,)
    assert (tmp_path / "marks").read_text() == "xx"


def test_a_stream_that_is_not_read_fails_and_frees_its_replica(client):
    values = client.stream("probe", ("yield", [("zeros", 2**22)] * 100))
    next(values)
    assert client.predict("probe", ("echo", 1)) == 1
    with pytest.raises(tensorferry.TooLarge, match="max_response_size"):
        list(values)


def test_a_stream_may_outlast_the_response_timeout(client):
    assert list(client.stream("probe", ("yield", [("sleep", 2)] * 3))) == [None] * 3


def test_it_logs_no_key(ray):
    logs = [path.read_text() for path in ray._folder.glob("ray/session_latest/logs/**/*.log")]
    assert logs
    assert not any(key_of(ray) in text for text in [*logs, ray.log()])


def test_other_users_can_neither_read_its_key_nor_plant_code(ray, client):
    folder = ray.key_file.parent
    for path in (folder, ray.key_file, folder / "driver.pickle"):
        assert path.stat().st_mode & 0o077 == 0, path
    path = json.loads(client.predict("stock", fields={"action": "path"}, raw=True))
    assert str(folder) not in path
    assert Path(path[0]).parent.stat().st_mode & 0o077 == 0  # the archive's files


def test_a_broken_archive_gives_its_own_error_and_leaves_nothing(tmp_path):
    (tmp_path / "bad.py").write_text("def handle(data, context):\n    raise KeyError('capacity')")
    before = set(psutil.pids())
    with pytest.raises(tensorferry.Error) as error:
        tensorferry.serve(archive(tmp_path, "bad", tmp_path / "bad.py"), engine="ray", timeout=180)
    assert str(error.value) == "model \"bad\" (version 1.0) failed to load: KeyError: 'capacity'"
    assert eventually(lambda: not in_this_network(set(psutil.pids()) - before))


def test_the_command_serves_and_even_sigkill_leaves_nothing(probe_archive):
    before = set(psutil.pids())
    line = [sys.executable, "-m", "tensorferry", "serve", probe_archive, "--engine", "ray"]
    line += ["--host", "0.0.0.0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            said = list(itertools.takewhile(lambda line: "Client(" not in line, run.stdout))
            assert "probe: device: cpu\n" in said
            assert said[-2].startswith("Ready: gRPC on 127.0.0.1:7070")
            key_file = Path(said[-1].removeprefix("Keys: ").strip())
            assert json.loads(key_file.read_text())["inference"]["key"]
            assert tensorferry.Client("localhost:7070").predict("probe", ("echo", 1)) == 1
            listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
            assert {each.port for each in listening if "127." not in each.ip} == {7070, 8080}
        finally:
            run.send_signal(signal.SIGKILL)
    assert eventually(lambda: not in_this_network(set(psutil.pids()) - before), 90)
    assert not key_file.parent.exists()


def in_this_network(pids):
    ours, found = Path("/proc/self/ns/net").readlink(), []
    for pid in pids:
        try:
            found += [pid] * (Path(f"/proc/{pid}/ns/net").readlink() == ours)
        except OSError:
            continue
    return found
