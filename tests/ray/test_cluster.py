"""One cluster's life, from deploy/ray.yaml. The tests run in order: make test-cluster"""

import collections
import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml

import tensorferry
from benchmarks.archiver import archive
from tests.paths import PROBE, ROOT
from tests.ray import cluster
from tests.ray.cluster import FOURTH, HEAD, SECOND, THIRD, application, replicas
from tests.served.helpers import eventually, http

pytestmark = pytest.mark.ray

KEY = "the-callers-own-key"
LONG_S = 240
NODES = [HEAD, SECOND, THIRD]


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's sockets go in it
        (Path(short) / "keys.json").write_text(json.dumps({"inference": {"key": KEY}}))
        for version in ("1.0", "2.0"):
            path = archive(Path(short), "where", Path(__file__).with_name("where.py"), version)
            with zipfile.ZipFile(path, "a") as contents:
                contents.writestr("weights", os.urandom(40 * 2**20))  # more than one part
        yield Path(short)


@pytest.fixture(scope="module", autouse=True)
def nodes(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        with (
            cluster.head(folder),
            cluster.node(folder, SECOND) as second,
            cluster.node(folder, THIRD) as third,
        ):
            yield {SECOND: second, THIRD: third}


def deploy(folder, *versions, least=3, **args):
    text = (ROOT / "deploy" / "ray.yaml").read_text()
    config = yaml.safe_load(re.sub(r"# (deployments:|  )", r"\1", text))  # with its example
    config["grpc_options"] = {"port": 9000, "grpc_servicer_functions": ["tensorferry.ray_servicer"]}
    [app] = config["applications"]
    archives = [str(folder / f"where-{version}.mar") for version in versions]
    app["args"] |= {"archives": archives, "key_file": str(folder / "keys.json"), **args}
    [model] = app["deployments"]
    model["name"] = "where"
    quick = {"upscale_delay_s": 1, "downscale_delay_s": 10}
    quick |= {"look_back_period_s": 6, "metrics_interval_s": 1}
    model["autoscaling_config"] |= {"min_replicas": least, "max_replicas": least + 1, **quick}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    cluster.run("serve", "deploy", folder / "config.yaml")


def is_running():
    return application().get("status") == "RUNNING"


def is_open(host, port=7070):
    with socket.socket() as connection:
        return connection.connect_ex((host, port)) == 0


def connect(*hosts, port=7070, **options):
    addresses = [f"{host}:{port}" for host in hosts]
    return tensorferry.Client(addresses, token=KEY, timeout=LONG_S, **options)


def ask(client, x=0, seconds=0, **options):
    """The version and the replica that answer."""
    echo, version, replica = client.predict("where", {"x": x, "seconds": seconds}, **options)
    torch.testing.assert_close(echo, x, rtol=0, atol=0)
    return version, replica


@contextlib.contextmanager
def load(callers, *hosts, **options):
    """Counts the answers of each (version, replica). A wrong or a lost one fails the test."""
    answers, numbers, stopped = collections.Counter(), itertools.count(), threading.Event()

    def keep_calling():
        while not stopped.is_set():
            answers[ask(client, torch.arange(50_000) + next(numbers), 0.1)] += 1

    with connect(*hosts, **options) as client, ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(keep_calling) for _ in range(callers)]
        try:
            yield answers
        finally:
            stopped.set()
    for caller in running:
        caller.result()
    print(f"{answers.total():,} calls, by version and replica: {dict(answers)}")


def have_all_answered(answers):
    return {replica for _, replica in list(answers)} >= replicas("where").keys()


def test_serve_joins_from_a_node_that_is_not_the_head_and_leaves_nothing(nodes, tmp_path):
    script = f"""
import sys, tensorferry
with tensorferry.serve(sys.argv[1], engine="ray", ray_address="{cluster.ADDRESS}") as server:
    print(server.address, server.client().predict("probe", ("echo", "hello")))
"""
    command = [*cluster.inside(nodes[SECOND]), sys.executable, "-c", script]
    said = subprocess.check_output([*command, archive(tmp_path, "probe", PROBE)], timeout=LONG_S)
    address, answer = said.decode().split()
    host, _, port = address.partition(":")
    assert (host, answer) == (HEAD, "hello")
    assert not application()
    assert not any(is_open(each, int(port)) for each in NODES)


def test_a_killed_serve_takes_its_application_down(folder):
    command = [sys.executable, "-m", "tensorferry", "serve", folder / "where-1.0.mar"]
    command += ["--engine", "ray", "--ray-address", cluster.ADDRESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as serving:
        try:
            assert serving.stdout.readline().startswith(b"Ready")
            assert is_running()
        finally:
            serving.kill()
    assert eventually(has_no_serve, LONG_S)
    assert not any(map(is_open, NODES))


def has_no_serve():
    with contextlib.suppress(OSError):  # asked just as Serve's controller ends
        return not cluster.dashboard("api/serve/applications/")["controller_info"].get("actor_id")
    return False


def test_a_mistake_in_the_config_shows_in_rays_status(folder):
    deploy(folder, "1.0", key_file=str(folder / "absent.json"))
    assert eventually(lambda: application().get("status") == "DEPLOY_FAILED", LONG_S)
    assert f"{folder}/absent.json cannot be read" in application()["message"]


def test_replicas_land_on_every_node_without_a_shared_disk(folder, nodes):
    deploy(folder, "1.0")
    assert eventually(is_running, LONG_S), application()
    assert sorted(replicas("where").values()) == NODES
    assert not Path(f"/proc/{nodes[SECOND].pid}/root{folder}/where-1.0.mar").exists()
    with load(3, HEAD, retries=0) as answers:
        assert eventually(lambda: have_all_answered(answers), LONG_S)


@pytest.mark.parametrize("host", NODES)
def test_each_node_takes_calls_and_has_metrics(host):
    assert eventually(lambda: is_open(host), LONG_S)
    assert eventually(lambda: http(f"http://{host}:7080/v2/health/ready", "")[0] == 200, LONG_S)
    timing = {}
    with connect(host) as client:
        ask(client, timing=timing)
    assert timing["direct"]
    with pytest.raises(tensorferry.Unauthorized):
        tensorferry.Client(f"{host}:7070", token="wrong").predict("where", 1)
    metrics = http(f"http://{host}:8082/metrics", "")[2].decode()
    assert re.search(r'tensorferry_requests_total\{.*Outcome="answered".*\} [1-9]', metrics)


def test_a_call_does_not_wait_behind_another_nodes_slow_call():
    with connect(SECOND) as there, connect(HEAD) as here, ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, there, seconds=10)
        running = re.compile(rb"tensorferry_running_requests\{.*\} 1")
        assert eventually(lambda: running.search(http(f"http://{SECOND}:8082/metrics", "")[2]))
        quick = {ask(here) for _ in range(30)}
        assert slow.result() not in quick


def test_rays_own_proxies_take_calls_too():
    assert http(f"http://{SECOND}:8000/-/healthz", "")[0] == 200  # as KubeRay asks
    with connect(SECOND, port=9000) as client:
        assert ask(client, torch.ones(3))[0] == "1.0"
        with pytest.raises(tensorferry.ModelNotFound, match=r"^Ray Serve at"):
            next(client.stream("absent", 1))
    with pytest.raises(tensorferry.Unauthorized):
        tensorferry.Client(f"{SECOND}:9000", token="wrong").predict("where", 1)
    url = f"http://{SECOND}:8000/predictions/where"
    body = tensorferry.encode({"x": 7, "seconds": 0})
    assert tensorferry.decode(http(url, KEY, body)[2])[0] == 7
    assert http(url, "wrong", body)[0] == 400


def test_a_replaced_head_gets_an_archive_from_another_node_or_its_own_path(folder):
    """Ray cannot be told to start a replica on the head, so a task there does what one would."""
    script = f"""
import ray
from pathlib import Path
from tensorferry.engines.ray import archives
from tensorferry.files.mar import read_archive
ray.init("{cluster.ADDRESS}")
running, unsent = (Path("{folder}", f"where-{{version}}.mar") for version in ("1.0", "2.0"))
for path, source in [(running, "/absent.mar"), (unsent, str(unsent))]:
    copy = archives._in_head_worker(archives.unpacked, read_archive(path).checksum, source)
    assert (copy / "weights").stat().st_size == 40 * 2**20
"""
    [kept] = folder.glob("tensorferry-session*")
    shutil.rmtree(kept)
    cluster.run(sys.executable, "-c", script)


def test_serve_does_not_replace_a_clusters_application(folder):
    with pytest.raises(tensorferry.Error, match=r'already runs .*"tensorferry"'):
        tensorferry.serve(folder / "where-2.0.mar", engine="ray", ray_address=cluster.ADDRESS)
    assert is_running()


def test_the_replicas_follow_the_load():
    assert eventually(lambda: len(replicas("where")) == 3, LONG_S)
    with load(1, HEAD, retries=0) as all_along:
        with load(12, HEAD, SECOND, retries=0) as answers:
            assert eventually(lambda: len(answers) == 4, LONG_S)
        assert eventually(lambda: len(replicas("where")) == 3 and is_running(), LONG_S)
    assert all_along


def test_switching_a_node_off_under_load_loses_no_call(nodes):
    lost = next(host for host in (THIRD, SECOND) if host in replicas("where").values())
    with load(4, *NODES) as answers:  # with the client's usual retries
        assert eventually(lambda: have_all_answered(answers), LONG_S)
        cluster.switch_off(nodes[lost], lost)
        assert eventually(lambda: lost not in replicas("where").values(), LONG_S)
        assert eventually(lambda: len(replicas("where")) >= 3, LONG_S)
        assert eventually(lambda: have_all_answered(answers), LONG_S)


def test_a_rolling_update_loses_no_call(folder):
    old = replicas("where").keys()
    with load(2, HEAD, retries=0) as answers:
        deploy(folder, "1.0", "2.0", least=1)
        assert eventually(lambda: not old & replicas("where").keys(), 2 * LONG_S)
        assert eventually(is_running, LONG_S)
    assert {version for version, _ in answers} == {"1.0", "2.0"}
    with connect(HEAD) as client:
        for asked, expected in [(None, "2.0"), ("1.0", "1.0"), ("2.0", "2.0")]:
            assert ask(client, version=asked)[0] == expected


def test_models_move_to_gpus_that_join_later(folder):
    """Ray takes the node's word that it has GPUs, and the model then runs on its CPU."""
    with cluster.node(folder, FOURTH, "--num-gpus=2"):
        before = replicas("where").keys()
        assert eventually(lambda: application()["deployed_app_config"]["args"].get("gpus"), LONG_S)
        assert eventually(lambda: not before & replicas("where").keys() and is_running(), LONG_S)
        for deployment in ("where", "where@1.0"):
            assert set(replicas(deployment).values()) == {FOURTH}
        with connect(HEAD) as client:
            assert ask(client)[0] == "2.0"


def test_the_ports_close_with_the_application():
    cluster.run("serve", "shutdown", "--yes")
    assert eventually(lambda: not is_open(HEAD), LONG_S)
