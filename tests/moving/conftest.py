"""A store with an archive in each of the archiver's formats."""

import subprocess
import sys

import pytest

import tensorferry

HANDLER = """
import json, pathlib

def handle(data, context):
    if data is None:
        return None
    folder = pathlib.Path(context.system_properties["model_dir"])
    factor = int((folder / "factor.txt").read_text())
    return [{"model": context.model_name, "y": factor * row["body"]["x"]} for row in data]
"""
FORMATS = {"a": "default", "b": "tgz", "c": "no-archive"}
FILES = {"a": "a.mar", "b": "b.tar.gz", "c": "c"}
FACTORS = {"a": 2, "b": 3, "c": 4}


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    work, store = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("formats")
    (work / "scorer.py").write_text(HANDLER)
    for name, kind in FORMATS.items():
        (work / "factor.txt").write_text(str(FACTORS[name]))
        command = [sys.executable, "-m", "model_archiver.model_packaging", "--version", "1.0"]
        command += ["--model-name", name, "--handler", "scorer.py", "--extra-files", "factor.txt"]
        command += ["--archive-format", kind, "--export-path", store]
        subprocess.run(command, cwd=work, env={"TMPDIR": str(work)}, check=True)
    return store


@pytest.fixture(scope="package")
def server(store, tmp_path_factory):
    state = tmp_path_factory.mktemp("state") / "state.json"
    places = store, f"scorer={store / 'b.tar.gz'}"
    with tensorferry.serve(*places, settings={"model_store": store}, state_file=state) as running:
        running.state_file = state
        yield running
