"""What release 0.1 wrote has to keep working. Never write tests/data/release-0.1 again."""

import shutil
import zipfile

import pytest
import torch

import tensorferry
from tensorferry.files.mar import read_archive
from tests.paths import ROOT

RELEASE = ROOT / "tests" / "data" / "release-0.1"


def payload(name):
    return tensorferry.decode((RELEASE / f"{name}.safetensors").read_bytes())


def test_its_payloads_and_archive_open():
    assert torch.equal(payload("request")["x"], torch.arange(12.0).view(3, 4) / 8)
    archive = read_archive(RELEASE / "net.mar")
    assert (archive.name, archive.config["batchSize"]) == ("net", 2)
    assert archive.signature["inputs"] == {"x": {"dtype": "float32", "shape": ["batch", 4]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The archive as it is, and as version 2.0 without the tensorferry that it carries."""
    store = tmp_path_factory.mktemp("store")
    shutil.copy(RELEASE / "net.mar", store)
    with (
        zipfile.ZipFile(RELEASE / "net.mar") as old,
        zipfile.ZipFile(store / "new.mar", "w") as new,
    ):
        for name in old.namelist():
            if name.startswith("MAR-INF/"):
                new.writestr(name, old.read(name).replace(b'"1.0"', b'"2.0"'))
            elif not name.startswith("tensorferry/"):
                new.writestr(name, old.read(name))
    with tensorferry.serve(store) as running:
        yield running


@pytest.mark.parametrize("version", ["1.0", "2.0"], ids=["its own handler", "this handler"])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_its_archive_answers_this_client(server, version, shared_memory):
    x, expected = payload("request")["x"], payload("reply")
    with server.client(shared_memory=shared_memory) as client:
        assert client.signature("net", version=version).inputs["x"].shape == ("batch", 4)
        for rows in (1, 100_000, 100_000):
            answer = client.predict("net", {"x": x.repeat(rows, 1)}, version=version)
            torch.testing.assert_close(answer, expected.repeat(rows, 1))
        torch.testing.assert_close(list(client.stream("net", x, version=version)), [expected])
