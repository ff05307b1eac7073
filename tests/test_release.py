"""What a release wrote has to open whole. tests/hosts/test_releases.py calls the archives."""

import json
import shutil

import pytest
import torch

import tensorferry
from tensorferry.files.mar import read_archive
from tests.paths import ROOT
from tests.releases import FOLDERS, archive_of, message

X = {"dtype": "float32", "shape": ["batch", 4]}


def test_every_release_up_to_this_one_has_samples():
    stored = sorted(ROOT.glob("tests/data/release-*"))
    assert stored == sorted(FOLDERS.values())
    assert f"release-{tensorferry.__version__.rpartition('.')[0]}" in [path.name for path in stored]


@pytest.mark.parametrize(("model", "spec"), [("net", X), ("bounded", X | {"values": [0, 2]})])
def test_the_messages_and_archives_of_0_1_and_0_2(model, spec):
    assert torch.equal(message(model, "request")["x"], torch.arange(12.0).view(3, 4) / 8)
    archive = read_archive(archive_of(model))
    assert (archive.name, archive.config["batchSize"]) == (model, 2)
    assert archive.signature["inputs"] == {"x": spec}


def test_the_messages_and_the_archive_of_0_3():
    assert message("rent", "request")["x"].tolist() == [[3, 70.5]]
    reply = message("rent", "reply")
    assert [(key, value.item()) for key, value in reply.items()] == [("price", 914), ("next", 924)]
    scales = message("rent", "scales")["scales"]
    assert (scales.dtype, scales.float().tolist()) == (torch.float8_e8m0fnu, [0.25, 1, 1024])
    archive = read_archive(archive_of("rent"))
    assert (archive.name, archive.config["batchSize"]) == ("rent", 2)
    assert archive.config["tensorferry"]["state"] == {"total": "next"}
    assert archive.signature["inputs"]["x"]["columns"] == ["rooms", "area"]


@pytest.fixture
def state_file(tmp_path):
    """Its store had 1.0 and 2.0 of a model that multiplies by its own version.

    The operator deployed 3.0 with a batch size of 4, went back to 1.0, removed 2.0, and scaled.
    """
    store = shutil.copytree(FOLDERS["rent"] / "store", tmp_path / "store")
    return store / "tensorferry-state.json"


def test_the_state_file_of_0_3(state_file):
    server = tensorferry.serve(state_file.parent, state_file=state_file)
    with server, server.client() as client:
        versions = server.status()["scaled"]["versions"]
        sizes = {
            n: (v["min_workers"], v["max_workers"], v["batch_size"]) for n, v in versions.items()
        }
        assert sizes == {"1.0": (2, 3, 1), "3.0": (1, 1, 4)}
        assert client.predict("scaled", 7) == 7
        assert server.rollback("scaled") == "3.0"
        assert client.predict("scaled", 7) == 21


def test_a_later_state_file_is_refused_and_left_alone(state_file):
    state = json.loads(state_file.read_text())
    assert state["format"] == 1
    state_file.write_text(later := json.dumps(state | {"format": 99, "models": "in a new form"}))
    with pytest.raises(tensorferry.Error, match="has format 99, from a later tensorferry"):
        tensorferry.serve(state_file.parent, state_file=state_file)
    assert state_file.read_text() == later
