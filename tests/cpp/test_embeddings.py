"""A table of named embeddings inside a user's own protobuf message."""

import io
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tensorferry import decode, encode
from tests.values import assert_same

VECTORS = {
    "user/17": torch.arange(128.0) / 4,
    "item.café": torch.arange(-6.0, 18).reshape(3, 8),
    "cold": torch.full((64,), 0.5, dtype=torch.float16),
}


@pytest.fixture(scope="module")
def table_type(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--python_out={folder}"]
    subprocess.run([*protoc, "embeddings.proto"], cwd=Path(__file__).parent, check=True)
    return runpy.run_path(str(folder / "embeddings_pb2.py"))["EmbeddingTable"]


@pytest.fixture
def flip(programs, table_type):
    def run(reader, vectors):
        table = table_type(title="spring", vectors=vectors).SerializeToString()
        return subprocess.run([programs / "embeddings", reader], input=table, capture_output=True)

    return run


def saved(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def test_cpp_reads_changes_and_returns_the_table(flip, table_type):
    run = flip("tensorferry", encode(VECTORS))
    assert run.stderr.decode().splitlines() == [
        "user/17 Float [128] 2032",
        "item.café Float [3, 8] 132",
        "cold Half [64] 32",
    ]
    table = table_type.FromString(run.stdout)
    assert table.title == "spring"
    assert_same(decode(table.vectors), {name: -vector for name, vector in VECTORS.items()})


@pytest.mark.parametrize("value", [VECTORS, VECTORS["cold"]], ids=["table", "tensor"])
def test_torch_load_cannot_read_what_torch_save_wrote(flip, value):
    run = flip("torch-load", saved(value))
    assert run.returncode == 1
    assert b"constants.pkl" in run.stderr


def test_the_header_recognises_what_torch_save_wrote(flip):
    run = flip("tensorferry", saved(VECTORS))
    assert run.returncode == 1
    assert b"a zip archive such as torch.save writes" in run.stderr
