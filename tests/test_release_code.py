"""Earlier releases, from git history: their clients with our servers, and their archives too."""

import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

import tensorferry
from benchmarks.archiver import archive
from tensorferry.protocol.failures import DeviceFailed, write_failure
from tensorferry.wire.signature import signature_to_plain
from tests.every_path import call_on_every_path
from tests.paths import PROBE, ROOT

COMMITS = {"0.1": "16a622f", "0.2": "02208b0"}
ARCHIVES = {"0.1": "old", "0.2": "recent"}
EVERY_PATH = ROOT / "tests" / "every_path.py"


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Each one's source folder."""
    found = {}
    for release, commit in COMMITS.items():
        tree = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if tree.returncode:
            pytest.skip(f"this copy has no git history back to {commit}")
        folder = tmp_path_factory.mktemp("release")
        with tarfile.open(fileobj=io.BytesIO(tree.stdout)) as files:
            files.extractall(folder, filter="data")
        found[release] = folder / "src"
    return found


def python(source, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(source)}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


@pytest.fixture(scope="module")
def store(releases, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    packing = "pack", "--handler", PROBE, "--store", store, "--name"
    for release, name in ARCHIVES.items():
        python(releases[release], "-m", "tensorferry", *packing, name)
    archive(store, "new", PROBE)
    with zipfile.ZipFile(store / "old.mar") as old:
        assert "tensorferry/handler/job.py" in old.namelist()
    return store


@pytest.fixture(scope="module", params=["native", "torchserve"])
def server(request, store):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torchserve":  # it puts this path before an archive's own copy
            patch.delenv("PYTHONPATH", raising=False)
        running = tensorferry.serve(store, engine=request.param)
    with running:
        yield running


@pytest.mark.parametrize("release", COMMITS)
def test_its_client_calls_a_new_archive(releases, release, server):
    source = releases[release]
    assert python(source, EVERY_PATH, server.address, "new").startswith(str(source))
    health = "-m", "tensorferry", "health", "new", "--address", server.address
    assert "healthy" in python(source, *health)


def test_a_client_of_0_2_that_requires_its_direct_path_is_told_that_there_is_none(releases, server):
    code = """
import sys, tensorferry
try:
    tensorferry.Client(sys.argv[1], direct=True, arrays="numpy").predict("new", ("echo", 1))
except tensorferry.Unavailable as error:
    print(error)
"""
    assert python(releases["0.2"], "-c", code, server.address).startswith("direct=True, but")


@pytest.mark.parametrize("release", COMMITS)
def test_the_new_client_calls_its_archive(release, server):
    """On TorchServe, an archive runs its own copy of tensorferry."""
    call_on_every_path(server.address, ARCHIVES[release], has_stages=server.engine == "native")


@pytest.mark.parametrize("release", COMMITS)
def test_its_own_copy_is_never_sent_a_sessions_state(release, server):
    why = "no example" if server.engine == "native" else "packed by tensorferry 0.3 or later"
    with server.client(direct=False) as client, pytest.raises(tensorferry.InvalidInput, match=why):
        client.session(ARCHIVES[release]).predict(("echo", 1))


def test_0_1_reads_a_range_of_values_and_a_failed_device(releases):
    ids = tensorferry.Spec(int, values=(0, 9), values_are_guessed=True)
    signature = tensorferry.Signature({"ids": ids})
    code = """
import json, sys
from tensorferry.wire.failures import read_failure
from tensorferry.wire.signature import signature_from_plain
print(*signature_from_plain(json.loads(sys.argv[1])).inputs)
print(repr(read_failure(memoryview(sys.argv[2].encode()))))
"""
    sent = json.dumps(signature_to_plain(signature)), write_failure(DeviceFailed("again"), 999)
    said = python(releases["0.1"], "-c", code, *sent)
    assert said.split() == ["ids", "Unavailable('again')"]


def test_load_runs_an_archive_of_0_1(store):
    model = tensorferry.load(store / "old.mar")
    assert list(model.stream(("yield", [1, 2]))) == model.predict(("echo", [1, 2])) == [1, 2]
