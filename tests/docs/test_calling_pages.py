"""The pages about calling a model, and their recipes."""

import inspect
import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import torch

import tensorferry
from benchmarks.archiver import archive
from demo.pose import network
from tensorferry.files.readers import read_file
from tests.docs import follow as follower
from tests.paths import ROOT
from tests.values import ALL_DTYPES

SERVE = (
    "export KEY=a-key-for-the-manual; export TENSORFERRY_KEY=$KEY\ntensorferry serve model_store"
)
HEATMAPS = (1, 17, 80, 64)


class Pose(tensorferry.TensorHandler):
    inputs = {"image": tensorferry.Spec(torch.float32, ("batch", 3, 320, 256))}


class Price(tensorferry.TensorHandler):
    inputs = {"house": tensorferry.Spec(torch.float32, ("batch", 2), columns=("rooms", "area"))}

    def forward(self, house):
        return house @ torch.tensor([1000.0, 1.0])


class Classify(tensorferry.TensorHandler):
    inputs = {"image": tensorferry.Spec(bytes)}

    def forward(self, image):
        return {"size": len(image)}


class Writer(tensorferry.TensorHandler):
    def forward(self, prompt):
        yield from (prompt, " sails")


def block(page, language, words=""):
    blocks = follower.blocks(page)
    [code] = (each.code for each in blocks if each.language == language and words in each.code)
    return code


def pose_of(image):
    return network()(torch.as_tensor(image)).detach().numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pose_file):
    """The models and the files that the reference pages assume."""
    folder = tmp_path_factory.mktemp("calling")
    (store := folder / "model_store").mkdir()
    for handler in (Pose, Price, Classify, Writer):
        source = folder / f"{handler.__name__.lower()}_handler.py"
        source.write_text(f"import torch, tensorferry\n{inspect.getsource(handler)}")
        name = handler.__name__.lower()
        archive(store, name, source, serialized_file=pose_file).rename(store / f"{name}.mar")
    np.save(folder / "image.npy", torch.rand(1, 3, 320, 256))
    np.savez(folder / "answer.npz", logits=np.float32([[0.5, -1.25, 2]]), label=np.int64([2]))
    np.savez(folder / "small.npz", ids=np.int64([[1]]))
    np.savez(folder / "large.npz", ids=np.int64([[1, 2, 3]]))
    (folder / "houses.csv").write_text("area,rooms\n80,2\n")
    (folder / "photo.jpg").write_bytes(b"\xff\xd8\xff\xe0 photo")
    (folder / "call.mjs").write_text(
        block("docs/other-clients.md", "js")
        + "console.log(JSON.stringify([shape, heatmaps.at(-1)]));"
    )
    return folder


@pytest.fixture(scope="module")
def said(folder):
    """The reference pages are followed in one go, so that they share a server."""
    node = "node call.mjs >from_node.json" if shutil.which("node") else ""
    return follower.follow(
        [
            "docs/protocol.md",
            "docs/wire-format.md",
            "docs/client.md",
            "docs/http.md",
            "docs/command-line.md",
            "docs/files.md",
            "docs/other-clients.md",
        ],
        folder,
        setup=f"{SERVE}\n{node}",
    )


def test_the_protocols_client_gets_a_reply(said):
    assert said("TFd2") == f"2 {HEATMAPS}\n"


def test_the_wire_formats_example_has_the_header_that_it_shows(said):
    assert said("safetensors.numpy") == "(2, 3)\n"
    message = tensorferry.encode(np.ones((2, 3), np.float32))
    assert json.loads(message[8:-24]) == json.loads(
        block("docs/wire-format.md", "json", "__metadata__")
    )


def test_the_current_safetensors_reads_every_dtype():
    message = tensorferry.encode([torch.empty(2, dtype=dtype) for dtype in ALL_DTYPES])
    page = (ROOT / "docs" / "wire-format.md").read_text()
    listed = {entry["dtype"] for _, entry in safetensors.deserialize(message)}
    assert len(listed) == len(ALL_DTYPES)
    assert [code for code in listed if f"`{code}`" not in page] == []


def test_the_python_client(said):
    assert "float32 [batch, 3, 320, 256]" in said("client.signature")
    assert said("client.map") == f"{torch.Size(HEATMAPS)}\n" * 20
    assert said("client.stream") == "The ferry sails"


def test_curl(said):
    assert said("houses.csv").replace("\n", "") == '[3120.0][2080.0]{"size":10}'
    events = ['data: "The ferry"', 'data: " sails"', "event: end\ndata: {}", ""]
    assert said("text/event-stream").split("\n\n") == events


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_a_message_written_in_javascript(said, folder):
    shape, last = json.loads((folder / "from_node.json").read_text())
    assert tuple(shape) == HEATMAPS
    assert last == pytest.approx(pose_of(torch.full((1, 3, 320, 256), 0.5)).flat[-1], abs=1e-5)


def test_the_cpp_lines_are_those_of_the_program_that_the_cpp_tests_run():
    program = (ROOT / "tests" / "cpp" / "embeddings.cpp").read_text()
    assert all(line in program for line in block("docs/other-clients.md", "cpp").splitlines())


def test_predict_inspect_and_convert(said, folder):
    expected = pose_of(np.load(folder / "image.npy"))
    np.testing.assert_allclose(np.load(folder / "heatmaps.npy"), expected, atol=1e-5)
    assert said("tensorferry inspect") == block("docs/command-line.md", "text", "answer.npz")
    assert np.load(folder / "logits.npy").tolist() == [[0.5, -1.25, 2]]
    assert np.array_equal(np.load(folder / "flowers.npy"), np.float32([[5.1, 3.5], [4.9, 3]]))
    records = read_file(folder / "tf_serving_warmup_requests").records
    assert [record.value["ids"].tolist() for record in records] == [[[1]], [[1, 2, 3]]]


def test_bench_prints_the_columns_that_the_page_shows(said):
    def headings(report):
        return [line.split() for line in report.splitlines() if line.startswith("CALLERS")]

    assert headings(said("tensorferry bench")) == headings(
        block("docs/command-line.md", "text", "CALLERS")
    )


def test_bench_chooses_settings(folder):
    """With one short setting, and a budget that a busy machine meets too."""
    command = shlex.split(block("docs/command-line.md", "sh", "--p99"))
    command += ["--p99", "60000", "--workers", "1", "--batch-sizes", "1", "--seconds", "0.3"]
    report = subprocess.check_output([sys.executable, "-m", *command], cwd=folder, text=True)
    assert "tensorferry serve model_store/pose.mar --workers 1 --batch-size 1" in report


def test_moving_from_triton(follow):
    assert follow("docs/recipes/from-triton.md")("as_numpy") == f"{HEATMAPS}\n"


def test_the_offline_job_answers_each_file_and_resumes(follow, tmp_path):
    command = block("docs/recipes/offline-job.md", "sh", "tensorferry predict")
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "3.npy").write_text("from an earlier run")
    said = follow("docs/recipes/offline-job.md", then=f"rm answers/frames/7.npy.npy\n{command}")
    resumed = said("rm answers")
    assert resumed.count("saved") == 1
    assert "saved answers/frames/7.npy.npy" in resumed
    assert (tmp_path / "results" / "3.npy").read_text() == "from an earlier run"
    answers = [*tmp_path.glob("answers/frames/*.npy"), *tmp_path.glob("results/*.npy")]
    answers.remove(tmp_path / "results" / "3.npy")
    assert len(answers) == 39
    for answer in answers:
        image = np.load(tmp_path / "frames" / f"{answer.name.partition('.')[0]}.npy")
        np.testing.assert_allclose(np.load(answer), pose_of(image), atol=1e-5)
