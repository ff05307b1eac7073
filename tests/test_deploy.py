"""The manifests against Kubernetes' schemas, and their commands against a real server."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import tensorferry
from benchmarks.archiver import archive
from tests.packed.test_serve import CLI, free_port
from tests.paths import PROBE, ROOT
from tests.served.helpers import eventually, http

DEPLOY = ROOT / "deploy"


def is_valid(path):
    command = [sys.executable, "-m", "kubernetes_validate", "--strict", path]
    run = subprocess.run(command, capture_output=True, text=True)
    count = len(list(yaml.safe_load_all(path.read_text())))
    return run.returncode == 0 and (run.stdout + run.stderr).count(" passed for ") == count


@pytest.mark.parametrize("name", ["kubernetes.yaml", "gpu-patch.yaml"])
def test_the_manifests_fit_the_schemas(name, tmp_path):
    assert is_valid(DEPLOY / name)
    (tmp_path / name).write_text((DEPLOY / name).read_text().replace("maxSurge", "maxSurg"))
    assert not is_valid(tmp_path / name)


def test_the_pods_commands_serve_probe_and_drain(tmp_path):
    grpc_port, metrics_port = free_port(), free_port()
    text = (DEPLOY / "kubernetes.yaml").read_text().replace("0.0.0.0", "127.0.0.1")
    text = re.sub("7070", str(grpc_port), text.replace("8082", str(metrics_port)))
    deployment = next(yaml.safe_load_all(text.replace("- /models", f"- {tmp_path}")))
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    archive(tmp_path, "pose", PROBE)

    def passes(probe):
        return subprocess.run([*CLI, *container[probe]["exec"]["command"][1:]]).returncode == 0

    assert not passes("startupProbe")
    with (
        subprocess.Popen([*CLI, *container["args"]], stdout=subprocess.PIPE, text=True) as pod,
        tensorferry.Client(f"localhost:{grpc_port}", retries=0) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        try:
            assert pod.stdout.readline().startswith("Ready")
            assert all(map(passes, ["startupProbe", "readinessProbe", "livenessProbe"]))
            metrics = f"http://127.0.0.1:{metrics_port}/metrics"
            assert eventually(lambda: b"tensorferry_errors_total" in http(metrics, "")[2])
            calls = [pool.submit(client.predict, "pose", ("fill", (1, n, 1))) for n in range(3)]
            time.sleep(0.7)
        finally:
            pod.terminate()
        assert [call.result() for call in calls] == [0, 1, 2]
    assert pod.returncode == 0
