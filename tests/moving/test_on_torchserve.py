"""One real TorchServe, which a workflow in the store selects."""

import json
import shutil
import zipfile

import pytest

import tensorferry
from tests.managed.helpers import manage, over_http
from tests.moving.helpers import command, score, snapshot
from tests.packed.test_serve import free_port
from tests.served.helpers import http, key_of

FLOW = """
models:
  first: {url: c}
dag:
  first: [report]
"""
NODES = """
def report(data, context):
    return data and [{"got": bytes(row["body"]).decode()} for row in data]
"""
ECHO = """
def handle(data, context):
    return data and [bytes(row.get("data") or row["body"]).upper() for row in data]
"""


@pytest.fixture(scope="module")
def torchserve(store, tmp_path_factory):
    folder = shutil.copytree(store, tmp_path_factory.mktemp("flows") / "store")
    (folder / "c" / "scorer.py").write_text(ECHO)
    about = {"workflowName": "flow", "specFile": "flow.yaml", "handler": "nodes.py"}
    manifest = {"createdOn": "01/01/2024 00:00:00", "archiverVersion": "0.2", "workflow": about}
    with zipfile.ZipFile(folder / "flow.war", "w") as war:
        war.writestr("WAR-INF/MANIFEST.json", json.dumps(manifest))
        war.writestr("flow.yaml", FLOW)
        war.writestr("nodes.py", NODES)
    scorer = {"marName": "b.tar.gz", "minWorkers": 1, "maxWorkers": 3, "responseTimeout": 61}
    models = snapshot(scorer=scorer, echo={"marName": "c"})
    address = f"http://127.0.0.1:{free_port()}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TS_LOAD_MODELS", "all")  # which the snapshot replaces
        for listener in ("INFERENCE", "MANAGEMENT"):
            patch.setenv(f"TS_{listener}_ADDRESS", address)
        settings = {"model_snapshot": models, "enable_envvars_config": True}
        running = tensorferry.serve(folder, settings=settings, timeout=180)
    with running:
        assert (running.engine, running.http_address) == ("torchserve", address)
        yield running


def test_a_snapshot_is_served(torchserve):
    assert list(torchserve.status()) == ["echo", "scorer"]
    [model] = manage(torchserve, "GET", "/models/scorer")[1]
    assert (model["minWorkers"], model["maxWorkers"], model["responseTimeout"]) == (1, 3, 61)
    assert over_http(torchserve, "scorer", {"x": 7}) == {"model": "scorer", "y": 21}


def test_a_workflow_finds_a_served_archive(torchserve):
    status, answer = manage(torchserve, "POST", "/workflows", url="flow.war")
    assert status == 200, answer
    url = f"{torchserve.http_address}/wfpredict/flow"
    reply = http(url, key_of(torchserve), b"abc", "application/octet-stream")[2]
    assert json.loads(reply) == {"got": "ABC"}


def test_json_cannot_be_parsed_there_and_the_error_says_so(torchserve, tmp_path):
    why = "TorchServe cannot give a handler parsed JSON"
    with torchserve.client() as client, pytest.raises(tensorferry.InvalidInput, match=why):
        score(client, "scorer")
    (tmp_path / "x.json").write_text('{"x": 21}')
    words = tmp_path / "x.json", "--raw", "--address", torchserve.address
    assert why in command("predict", "scorer", *words, status=1)
    assert command("predict", "echo", *words) == '{"X": 21}'
