"""One cluster's life, from deploy/ray.yaml. The tests run in order: make test-cluster"""

import collections
import contextlib
import itertools
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import urllib.error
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
from tests.ray.cluster import HEAD, OTHER, application, replicas
from tests.served.helpers import eventually

pytestmark = pytest.mark.ray

KEY = "the-callers-own-key"
LONG_S = 240


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's sockets go in it
        (Path(short) / "keys.json").write_text(json.dumps({"inference": {"key": KEY}}))
        for version in ("1.0", "2.0"):
            with zipfile.ZipFile(archive(Path(short), "probe", PROBE, version), "a") as contents:
                contents.writestr("weights", os.urandom(40 * 2**20))  # more than one part
        yield Path(short)


@pytest.fixture(scope="module", autouse=True)
def other_node(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        with cluster.two_nodes(folder) as node:
            yield node


def deploy(folder, *versions, **args):
    text = (ROOT / "deploy" / "ray.yaml").read_text()
    config = yaml.safe_load(re.sub(r"# (deployments:|  )", r"\1", text))  # with its example
    [app] = config["applications"]
    archives = [str(folder / f"probe-{version}.mar") for version in versions]
    app["args"] |= {"archives": archives, "key_file": str(folder / "keys.json"), **args}
    [model] = app["deployments"]
    model["name"] = "probe"
    quick = {"upscale_delay_s": 1, "look_back_period_s": 3, "metrics_interval_s": 1}
    model["autoscaling_config"] |= {"max_replicas": 3, **quick}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    cluster.run("serve", "deploy", folder / "config.yaml")


def connect(**options):
    return tensorferry.Client(f"{HEAD}:7070", token=KEY, timeout=LONG_S, **options)


@contextlib.contextmanager
def load(callers, **options):
    """Counts the answers of each (version, pid). A wrong or a lost one fails the test."""
    answers, numbers, stopped = collections.Counter(), itertools.count(), threading.Event()

    def keep_calling():
        while not stopped.is_set():
            x = torch.arange(50_000) + next(numbers)
            steps = [("sleep", 0.1), ("echo", x), ("status",)]
            _, echo, status = client.predict("probe", ("yield", steps))
            assert torch.equal(echo, x)
            answers[status["version"], status["pid"]] += 1

    with connect(**options) as client, ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(keep_calling) for _ in range(callers)]
        try:
            yield answers
        finally:
            stopped.set()
    for caller in running:
        caller.result()
    print(f"{answers.total():,} calls, by version and pid: {dict(answers)}")


def test_serve_joins_from_a_node_that_is_not_the_head_and_leaves_nothing(other_node, tmp_path):
    script = f"""
import sys, tensorferry
with tensorferry.serve(sys.argv[1], engine="ray", ray_address="{cluster.ADDRESS}") as server:
    print(server.address, server.client().predict("probe", ("echo", "hello")))
"""
    command = [*cluster.inside(other_node), sys.executable, "-c", script]
    said = subprocess.check_output([*command, archive(tmp_path, "probe", PROBE)], timeout=LONG_S)
    address, answer = said.decode().split()
    assert (address.partition(":")[0], answer) == (HEAD, "hello")
    assert not application()


def test_a_killed_serve_takes_its_application_down(folder):
    command = [sys.executable, "-m", "tensorferry", "serve", folder / "probe-1.0.mar"]
    command += ["--engine", "ray", "--ray-address", cluster.ADDRESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as serving:
        try:
            assert serving.stdout.readline().startswith(b"Ready")
            assert application()["status"] == "RUNNING"
        finally:
            serving.kill()
    assert eventually(has_no_proxies, LONG_S)


def has_no_proxies():
    with contextlib.suppress(urllib.error.HTTPError):  # asked just as Serve's controller ends
        return not cluster.dashboard("api/serve/applications/")["proxies"]
    return False


def test_a_mistake_in_the_config_shows_in_rays_status(folder):
    deploy(folder, "1.0", key_file=str(folder / "absent.json"))
    assert eventually(lambda: application().get("status") == "DEPLOY_FAILED", LONG_S)
    assert f"cannot read {folder}/absent.json" in application()["message"]


def test_replicas_land_on_both_nodes_without_a_shared_disk(folder, other_node):
    deploy(folder, "1.0")
    assert eventually(lambda: application().get("status") == "RUNNING", LONG_S), application()
    assert sorted(replicas("probe").values()) == [HEAD, OTHER]
    assert not Path(f"/proc/{other_node.pid}/root{folder}/probe-1.0.mar").exists()
    with load(4, retries=0) as answers:
        assert eventually(lambda: {pid for _, pid in list(answers)} >= replicas("probe").keys())
    with pytest.raises(tensorferry.Unauthorized):
        tensorferry.Client(f"{OTHER}:7070", token="wrong").predict("probe", ("echo", 1))


def test_serve_does_not_replace_a_clusters_application(folder):
    with pytest.raises(tensorferry.Error, match=r'already runs .*"tensorferry"'):
        tensorferry.serve(folder / "probe-2.0.mar", engine="ray", ray_address=cluster.ADDRESS)
    assert application()["status"] == "RUNNING"


def test_load_adds_a_replica():
    with load(12, retries=0) as answers:
        assert eventually(lambda: len(answers) == 3, LONG_S)


def test_killing_a_node_under_load_loses_no_call(other_node):
    assert OTHER in replicas("probe").values()
    assert OTHER in replicas("_frontend").values()
    with load(8, retries=6) as answers:
        assert eventually(lambda: {pid for _, pid in list(answers)} >= replicas("probe").keys())
        other_node.kill()  # the first process of its namespace, so every one ends with it
        before = answers.total()
        assert eventually(lambda: list(replicas("probe").values()) == [HEAD] * 3, LONG_S)
        assert eventually(lambda: answers.total() > before + 100, LONG_S)


def test_a_rolling_update_loses_no_call(folder):
    old = replicas("probe").keys()
    with load(2, retries=0) as answers:
        deploy(folder, "1.0", "2.0")
        assert eventually(lambda: not old & replicas("probe").keys(), 2 * LONG_S)
        assert eventually(lambda: application()["status"] == "RUNNING", LONG_S)
    assert {version for version, _ in answers} == {"1.0", "2.0"}
    with connect() as client:
        for asked, expected in [(None, "2.0"), ("1.0", "1.0"), ("2.0", "2.0")]:
            assert client.predict("probe", ("status",), version=asked)["version"] == expected
