"""The manifests against Kubernetes' schemas, and their commands against a real server."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import kubernetes_validate
import pytest
import yaml
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry.cli import main
from tests.packed.test_serve import CLI, free_port
from tests.paths import PROBE, ROOT
from tests.served.helpers import eventually, http

DEPLOY = ROOT / "deploy"


def validate(text):
    for resource in yaml.safe_load_all(text):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("name", ["kubernetes.yaml", "gpu-patch.yaml"])
def test_the_manifests_fit_the_schemas(name):
    text = (DEPLOY / name).read_text()
    validate(text)
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(text.replace("maxSurge", "maxSurg"))


@pytest.mark.parametrize("name", ["Dockerfile", "torchserve.Dockerfile"])
def test_an_image_serves_on_the_one_port_that_it_exposes(name, tmp_path):
    text = (DEPLOY / name).read_text().rpartition("\nFROM ")[2]
    command, folder, *words = json.loads(re.search(r"(?m)^CMD (.*)", text)[1])
    given = main.commands[command].make_context(command, [str(tmp_path), *words]).params
    assert given["host"] == "0.0.0.0"
    assert re.findall(r"(?m)^EXPOSE (.*)", text) == [str(given["port"])]
    # The manifest names this folder too, and its runAsNonRoot needs a user that is a number.
    assert folder == "/models"
    assert f"model_store/*.mar {folder}/" in text
    assert int(re.findall(r"(?m)^USER (.*)", text)[-1]) > 0


def test_sagemakers_argument_does_not_reach_the_command_as_an_archive(tmp_path):
    stage = (DEPLOY / "Dockerfile").read_text().partition(" AS sagemaker")[2]
    entrypoint = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", stage)[1])
    (tmp_path / "tensorferry").symlink_to(shutil.which("echo"))
    command = ["env", f"PATH={tmp_path}:{os.defpath}", *entrypoint, "serve"]
    assert subprocess.check_output(command).split() == [b"serve", b"--cloud=sagemaker"]


def mount_secret(folder, key):
    """As the kubelet does: the file is a link, through a link that each update replaces."""
    (folder / f"..{key}").mkdir(parents=True)
    (folder / f"..{key}" / "key").write_text(key)
    (folder / "..new").symlink_to(f"..{key}")
    (folder / "..new").replace(folder / "..data")
    if not (folder / "key").exists():
        (folder / "key").symlink_to("..data/key")


def test_the_pod_serves_answers_its_probes_follows_its_secret_and_drains(tmp_path):
    text = (DEPLOY / "kubernetes.yaml").read_text().replace("0.0.0.0", "127.0.0.1")
    free = {usual: str(free_port()) for usual in ("7070", "8082")}
    text = re.sub("7070|8082", lambda usual: free[usual[0]], text)
    text = re.sub(r"(?<=[ =])/(models|keys)", rf"{tmp_path}/\1", text)
    deployment, _, autoscaler, *_ = yaml.safe_load_all(text)
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert str(tmp_path / "keys") in [mount["mountPath"] for mount in container["volumeMounts"]]
    (tmp_path / "models").mkdir()
    archive(tmp_path / "models", "pose", PROBE)
    mount_secret(tmp_path / "keys", "first")

    def passes(probe):
        asked = container[probe]["httpGet"]
        try:
            return http(f"http://127.0.0.1:{ports[asked['port']]}{asked['path']}", "")[0] == 200
        except OSError:
            return False

    def queued():
        printed = CliRunner().invoke(main, ["status", "--json", "--address", address]).output
        return json.loads(printed)["pose"]["versions"]["1.0"]["queued"]

    address, go = f"localhost:{ports['calls']}", tmp_path / "go"
    assert not passes("startupProbe")
    with (
        subprocess.Popen([*CLI, *container["args"]]) as pod,
        tensorferry.Client(address, token="first") as old,
        tensorferry.Client(address, token="second", retries=0, timeout=120) as new,
        ThreadPoolExecutor(3) as pool,
    ):
        try:
            assert eventually(lambda: passes("startupProbe"), 120)
            assert passes("readinessProbe")
            assert passes("livenessProbe")
            metrics = http(f"http://127.0.0.1:{ports['metrics']}/metrics", "")[2]
            assert b"tensorferry_errors_total" in metrics
            assert old.predict("pose", ("echo", 1)) == 1

            mount_secret(tmp_path / "keys", "second")
            assert new.predict("pose", ("echo", 2)) == 2
            with pytest.raises(tensorferry.Unauthorized):
                old.predict("pose", ("echo", 3))

            calls = [pool.submit(new.predict, "pose", ("await_file", str(go))) for _ in range(3)]
            assert eventually(lambda: queued() == 2)
            scaled_by = autoscaler["spec"]["metrics"][0]["pods"]["metric"]["name"]
            metrics = http(f"http://127.0.0.1:{ports['metrics']}/metrics", "")[2]
            assert re.search(rf"(?m)^{scaled_by}\{{.*\}} 2\.0$", metrics.decode())
            pod.terminate()
            assert eventually(lambda: not passes("readinessProbe"))
        except BaseException:
            pod.terminate()
            raise
        finally:
            go.touch()
        assert [call.result() for call in calls] == [None] * 3
    assert pod.returncode == 0
