"""What a release wrote has to keep working. Never write tests/data/release-* again."""

import shutil
import zipfile

import pytest
import torch

import tensorferry
from tensorferry.files.mar import read_archive
from tests.paths import ROOT

# Each release's archive has a name of its own, so that one server can hold them all.
FOLDERS = {
    "net": ROOT / "tests" / "data" / "release-0.1",
    "bounded": ROOT / "tests" / "data" / "release-0.2",
}
X = {"dtype": "float32", "shape": ["batch", 4]}
# On TorchServe, version 1.0 runs the tensorferry that it carries, and 2.0 runs this one.
VERSIONS = {"native": ["1.0"], "torchserve": ["1.0", "2.0"]}


def payload(model, name):
    return tensorferry.decode((FOLDERS[model] / f"{name}.safetensors").read_bytes())


@pytest.mark.parametrize(("model", "spec"), [("net", X), ("bounded", X | {"values": [0, 2]})])
def test_its_payloads_and_archive_open(model, spec):
    assert torch.equal(payload(model, "request")["x"], torch.arange(12.0).view(3, 4) / 8)
    archive = read_archive(FOLDERS[model] / f"{model}.mar")
    assert (archive.name, archive.config["batchSize"]) == (model, 2)
    assert archive.signature["inputs"] == {"x": spec}


@pytest.fixture(scope="module", params=VERSIONS)
def server(request, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for model, folder in FOLDERS.items():
        shutil.copy(folder / f"{model}.mar", store)
        if "2.0" in VERSIONS[request.param]:
            copy_without_tensorferry(folder / f"{model}.mar", store / f"{model}-2.mar")
    with tensorferry.serve(store, engine=request.param) as running:
        yield running


def copy_without_tensorferry(source, target):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if name.startswith("MAR-INF/"):
                new.writestr(name, old.read(name).replace(b'"1.0"', b'"2.0"'))
            elif not name.startswith("tensorferry/"):
                new.writestr(name, old.read(name))


@pytest.mark.parametrize("model", FOLDERS)
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("direct", [None, False])
def test_its_archive_answers_this_client(server, model, shared_memory, direct):
    x, expected = payload(model, "request")["x"], payload(model, "reply")
    with server.client(shared_memory=shared_memory, direct=direct) as client:
        for version in VERSIONS[server.engine]:
            assert client.signature(model, version=version).inputs["x"].shape == ("batch", 4)
            for rows in (1, 100_000, 100_000):
                request, timing = {"x": x.repeat(rows, 1)}, {}
                answer = client.predict(model, request, version=version, timing=timing)
                torch.testing.assert_close(answer, expected.repeat(rows, 1))
                assert timing["direct"] is (server.engine == "native" and direct is None)
            torch.testing.assert_close(list(client.stream(model, x, version=version)), [expected])


def test_an_archive_of_0_2_keeps_its_range(server):
    x = payload("bounded", "request")["x"]
    with server.client() as client:
        for version in VERSIONS[server.engine]:
            with pytest.raises(tensorferry.InvalidInput, match="0 to 2"):
                client.predict("bounded", x + 2, version=version)


def test_the_attributes_that_public_api_txt_cannot_list(server):
    urls = server.http_address, server.management_address, server.metrics_address
    assert len({url for url in urls if url.startswith("http://")}) == 3
    with tensorferry.Client(server.address, key_file=server.key_file) as client:
        client.wait_ready("net")


def test_load_gives_the_handler():
    with tensorferry.load(FOLDERS["bounded"] / "bounded.mar") as model:
        assert isinstance(model.handler, tensorferry.TensorHandler)
