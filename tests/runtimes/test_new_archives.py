"""Archives packed in .venv, on a server with another Python or torch."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
from click.testing import CliRunner

import tensorferry
from tensorferry.cli import main
from tensorferry.engines import settings
from tensorferry.engines.torchserve.process import TorchServeProcess
from tensorferry.engines.tree import new_folder
from tensorferry.files.needs import release
from tensorferry.runner.loading.versions import KEEPS_GUARDS
from tests.paths import ROOT
from tests.served.helpers import eventually, http

RELEASED = ROOT / "tests" / "data" / "release-0.1" / "net.mar"
before_guards = pytest.mark.skipif(KEEPS_GUARDS, reason="this torch has the feature")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    command = [ROOT / ".venv" / "bin" / "python", "-m", "tests.runtimes.pack_new", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="module")
def facts(folder):
    facts = tensorferry.decode((folder / "facts").read_bytes())
    here = sys.version_info[:2], release(torch.__version__)
    assert (facts["python"], release(facts["torch"])) != here
    return facts


def test_portable_formats_and_release_0_1_answer_as_they_did_where_they_were_packed(folder, facts):
    with tensorferry.serve(folder / "portable", RELEASED) as server, server.client() as client:
        for name in ("script", "class", "onnx", "bert"):
            request, expected = facts["calls"][name]
            torch.testing.assert_close(client.predict(name, request), expected)
        request, expected = (
            tensorferry.decode(RELEASED.with_name(f"{name}.safetensors").read_bytes())
            for name in ("request", "reply")
        )
        torch.testing.assert_close(client.predict("net", request), expected)


@before_guards
@pytest.mark.parametrize("name", ["export", "operator"])
def test_the_workers_error_names_both_versions_and_the_way_out(folder, facts, name):
    with pytest.raises(tensorferry.Error) as failure:
        tensorferry.serve(folder / "tied" / f"{name}.mar")
    text = str(failure.value)
    assert f"from torch {facts['torch']}, and cannot load in torch {torch.__version__}" in text
    assert "class and weights" in text
    assert "load_library" not in text
    assert ("aten::hash_tensor" in text) is (name == "operator")


def test_a_newer_program_never_loads_without_its_guards(folder):
    with pytest.raises(tensorferry.Error, match=r"cannot load in torch|only sizes for which"):
        tensorferry.load(folder / "tied" / "export.mar").predict(torch.ones(1, 5))


def test_a_pickled_handler_is_refused_on_another_python(folder, facts):
    if facts["python"] == sys.version_info[:2]:
        pytest.skip("this Python packed it")
    said = "packed as bytecode for Python {}.{}, and this is".format(*facts["python"])
    with pytest.raises(tensorferry.Error, match=said):
        tensorferry.serve(folder / "tied" / "bytecode.mar")


def pretrained(folder):
    return tensorferry.load(tensorferry.TensorHandler, model=folder).handler.model


def test_a_hugging_face_model_keeps_its_dtype(folder):
    assert pretrained(folder / "half").dtype is torch.bfloat16


def test_a_config_that_transformers_4_misreads_is_refused(folder):
    with pytest.raises(tensorferry.Error, match=r"transformers 5.* transformers 4.*rope_param"):
        pretrained(folder / "llama")


@pytest.mark.skipif(torch.__version__ >= "2.6", reason="this torch has the feature")
def test_pickled_hugging_face_weights_are_refused_by_name(folder):
    with pytest.raises(tensorferry.Error, match=r"pytorch_model\.bin needs torch 2\.6 or later"):
        pretrained(folder / "pickled")


def test_inspect_says_what_each_needs(folder, facts):
    def needs(path):
        return json.loads(CliRunner().invoke(main, ["inspect", str(path), "--json"]).output)[
            "needs"
        ]

    assert release(needs(folder / "tied" / "export.mar")["torch"]) == release(facts["torch"])
    assert needs(folder / "portable" / "bert.mar") == {
        "python": "3.9",
        "torch": "2.4",
        "packages": ["transformers"],
        "format": "Hugging Face",
        "packed_with_torch": facts["torch"],
        "has_bytecode": False,
    }


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="release 0.1 runs on this Python")
def test_an_archive_of_release_0_1_needs_a_newer_python_on_torchserve():
    said = "tensorferry 0.1, which needs Python 3.11 or later, and this is Python 3."
    assert said in CliRunner().invoke(main, ["inspect", str(RELEASED)]).output
    with pytest.raises(tensorferry.Error, match=said):
        tensorferry.serve(RELEASED, engine="torchserve")


def test_an_unzipped_archive_answers_when_torchserve_is_set_up_as_sagemaker_does(folder, facts):
    with zipfile.ZipFile(folder / "portable" / "script.mar") as archive:
        archive.extractall(folder / "model")
    theirs = {
        "load_models": f"model={folder / 'model'}",
        "default_service_handler": "sagemaker_pytorch_serving_container.handler_service:handle",
        "decode_input_request": False,
        "disable_token_authorization": True,
    }
    chosen = settings.resolve(theirs, usual_ports=False)
    home = new_folder()
    (home / "store").mkdir()
    process = TorchServeProcess(home, chosen, {})
    try:
        assert eventually(lambda: "tensorferry: ready" in "".join(process.lines.copy()), 180)
        request, expected = facts["calls"]["script"]
        url = f"{chosen['inference_address']}/invocations"
        status, _, body = http(url, "", tensorferry.encode(request))
    finally:
        process.stop()
    assert status == 200
    torch.testing.assert_close(tensorferry.decode(body), expected)
