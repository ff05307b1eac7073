"""`serve --cloud`, with the variables and the requests of SageMaker and of Vertex AI."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks.archiver import archive
from tensorferry.cli import main
from tests.paths import PROBE, ROOT

OFFLINE = ROOT / "scripts" / "offline.sh"
ROUTES = {"AIP_HEALTH_ROUTE": "/health", "AIP_PREDICT_ROUTE": "/predict"}


@pytest.mark.parametrize("platform", ["sagemaker", "vertex", "neither"])
def test_only_the_flag_makes_a_server_keep_to_a_platforms_contract(platform, affine, tmp_path):
    if subprocess.run([OFFLINE, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    command = [sys.executable, "-m", "tests.clouds.platforms", platform, affine]
    # With a cache of its own, so that the server leaves the key links of this host's ports alone.
    subprocess.run([OFFLINE, "env", f"XDG_CACHE_HOME={tmp_path}", *command], cwd=ROOT, check=True)


def refusal(variables, *arguments):
    words = ["serve", "--host=127.0.0.1", *map(str, arguments)]
    result = CliRunner().invoke(main, words, env=variables)
    assert result.exit_code == 1
    return result.output


@pytest.mark.parametrize(
    ("cloud", "variables", "said"),
    [
        ("sagemaker", {"TENSORFERRY_KEY": "secret"}, "TENSORFERRY_KEY would guard nothing"),
        ("sagemaker", {"SAGEMAKER_MULTI_MODEL": "true"}, "multi-model endpoints"),
        ("sagemaker", {"SAGEMAKER_BIND_TO_PORT": "70000"}, "SAGEMAKER_BIND_TO_PORT to be a number"),
        ("sagemaker", {"SAGEMAKER_TS_BATCH_SIZE": "x"}, "SAGEMAKER_TS_BATCH_SIZE to be a number"),
        ("vertex", {}, "AIP_HEALTH_ROUTE to be a path"),
        ("vertex", ROUTES, "AIP_STORAGE_URI is empty"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_refused_by_name(cloud, variables, said):
    assert said in refusal(variables, "--cloud", cloud)


def test_other_engines_and_a_second_model_are_refused(affine, tmp_path):
    assert "native engine" in refusal({}, affine, "--cloud=sagemaker", "--engine=torchserve")
    probe = archive(tmp_path, "probe", PROBE)
    assert "expected one model" in refusal({}, affine, probe, "--cloud=sagemaker")
