"""What SageMaker's SDK sends and asks for: .npy by default, and .npz or CSV."""

import csv
import io
import json
import zipfile

import numpy as np
import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tests.served.helpers import curl, http, key_of

NPY = "application/x-npy"
NPZ = "application/x-npz"
ANSWERS = """
import torch
import tensorferry

VALUES = {
    "named": {"boxes": torch.ones(1, 4), "labels": ["cat"]},
    "pair": (torch.ones(2), torch.zeros(2)),
    "narrow": torch.tensor([1.5], dtype=torch.bfloat16),
    "labels": ["a, b", "né"],
    "nested": {"a": {"b": 1}},
    "cube": torch.ones(1, 1, 1),
    "padded": ["x" * 100_000] + [""] * 1000,
}


class Answers(tensorferry.TensorHandler):
    inputs = {"name": tensorferry.Spec(str)}

    def load(self, model_dir):
        pass

    def forward(self, name):
        return VALUES[name]
"""


@pytest.fixture(scope="module")
def server(affine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    (handler := folder / "answers.py").write_text(ANSWERS, "utf-8")
    with tensorferry.serve(affine, archive(folder, "answers", handler)) as running:
        yield running


def npy(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def only_header(dtype, shape):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def post(server, model, body, content_type=NPY, accept=NPY):
    url = f"{server.http_address}/predictions/{model}"
    status, headers, reply = http(url, key_of(server), body, content_type, Accept=accept)
    if headers["content-type"] == "text/csv":
        return list(csv.reader(reply.decode().splitlines()))
    if headers["content-type"] in (NPY, NPZ):
        return np.load(io.BytesIO(reply))
    return status, json.loads(reply)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", ">f4"])
def test_an_array_is_answered_with_an_array(server, dtype):
    reply = post(server, "affine", npy(np.asfortranarray([[1, 2], [3, 4]], dtype)))
    assert (reply.dtype, reply.tolist()) == ("float32", [[2, 4], [6, 8]])


def test_several_inputs_come_as_a_npz_or_a_form(server, tmp_path):
    assert post(server, "affine", npz(x=[[1, 2]], shift=10), NPZ).tolist() == [[12, 14]]
    (file := tmp_path / "x.npy").write_bytes(npy([[1, 2]]))
    assert json.loads(curl(server, "affine", "-F", f"x=@{file}", "-F", "shift=1")[2]) == [[3, 5]]


def test_accept_chooses_the_replys_format(server):
    body = npy([[1, 2], [3, np.inf]])
    assert post(server, "affine", body, accept="*/*") == (200, [[2, 4], [6, "Infinity"]])
    assert post(server, "affine", body, accept="text/csv") == [["2.0", "4.0"], ["6.0", "Infinity"]]
    assert post(server, "affine", b"1,2\n3,4.5", "text/csv").tolist() == [[2, 4], [6, 9]]
    assert post(server, "answers", npy("labels"), accept="text/csv") == [["a, b"], ["né"]]


def test_other_outputs_than_one_tensor(server):
    def answer(name):
        return post(server, "answers", npy(name))

    def as_lists(arrays):
        return {name: array.tolist() for name, array in arrays.items()}

    assert as_lists(answer("named")) == {"boxes": [[1, 1, 1, 1]], "labels": ["cat"]}
    assert as_lists(answer("pair")) == {"0": [1, 1], "1": [0, 0]}
    assert answer("labels").tolist() == ["a, b", "né"]
    assert torch.from_numpy(answer("narrow")).equal(torch.tensor([1.5]))


@pytest.mark.parametrize(
    ("name", "accept", "said"),
    [
        ("nested", NPY, "cannot hold the reply"),
        ("padded", NPY, "expected at most"),
        ("named", "text/csv", "up to two axes"),
        ("pair", "text/csv", "up to two axes"),
        ("cube", "text/csv", "up to two axes"),
    ],
)
def test_a_reply_that_the_format_cannot_hold_is_refused(server, name, accept, said):
    status, document = post(server, "answers", npy(name), accept=accept)
    assert status in (400, 413)
    assert said in document["error"]


def many_members():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as members:
        for number in range(20_000):
            members.writestr(str(number), b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "content_type", "said"),
    [
        (lambda: npy({"x": [[1, 2]]}), NPY, "Object arrays cannot be loaded"),
        (lambda: npy(np.ones((1, 2), np.uint8)), NPY, "uint8"),
        (lambda: npy([[2**24 + 1, 0]]), NPY, "would become 16777216"),
        (lambda: npy([[1e300, 0]]), NPY, "expected a number from"),
        (lambda: npy([1.0, 2.0]), NPY, "batch"),
        (lambda: npy([[1.0, 2.0]])[:-1], NPY, "expected a whole .npy"),
        (lambda: only_header("<f4", (2**40, 2)), NPY, "expected a whole .npy"),
        (lambda: only_header("<U0", (2**20,)), NPY, "small parts"),
        (lambda: npz(x=[[1, 2]], shift=1.5), NPZ, "shift"),
        (lambda: npz(x=np.zeros(2**28 + 1, np.uint8)), NPZ, "once unpacked"),
        (many_members, NPZ, "small parts"),
        (lambda: b"not a zip", NPZ, "zip"),
    ],
)
def test_a_bad_array_is_refused_with_its_cause(server, make, content_type, said):
    status, document = post(server, "affine", make(), content_type)
    assert status in (400, 413)
    assert said in document["error"]
