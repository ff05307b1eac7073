"""Release 0.1, from git history: its client with our archive, and its archive with our client."""

import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

import tensorferry
from tensorferry.protocol.failures import DeviceFailed, write_failure
from tensorferry.wire.signature import signature_to_plain
from tests.paths import PROBE, ROOT

COMMIT = "16a622f"
EVERY_PATH = ROOT / "tests" / "every_path.py"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    tree = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if tree.returncode:
        pytest.skip(f"this copy has no git history back to {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(tree.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def python(source, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(source)}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


@pytest.fixture(scope="module")
def store(release, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    packing = "pack", "--handler", PROBE, "--store", store, "--name"
    python(release, "-m", "tensorferry", *packing, "old")
    tensorferry.pack(None, handler=PROBE, store=store, name="new")
    with zipfile.ZipFile(store / "old.mar") as old:
        assert "tensorferry/handler/job.py" in old.namelist()
    return store


@pytest.fixture(scope="module")
def server(store):
    with tensorferry.serve(store) as running:
        yield running


def test_its_client_calls_a_new_archive(release, server):
    assert python(release, EVERY_PATH, server.address, "new").startswith(str(release))
    assert "healthy" in python(
        release, "-m", "tensorferry", "health", "new", "--address", server.address
    )


def test_the_new_client_calls_its_archive(server):
    assert python(ROOT / "src", EVERY_PATH, server.address, "old").startswith(str(ROOT))


def test_it_reads_a_range_of_values_and_a_failed_device(release):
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
    assert python(release, "-c", code, *sent).split() == ["ids", "Unavailable('again')"]


def test_load_runs_its_archive(store):
    model = tensorferry.load(store / "old.mar")
    assert list(model.stream(("yield", [1, 2]))) == model.predict(("echo", [1, 2])) == [1, 2]
