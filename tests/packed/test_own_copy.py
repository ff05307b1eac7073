"""Archives on a stock TorchServe that has no tensorferry, so that they run their own copy."""

import importlib.metadata
import json
import subprocess
import sys
import venv

import grimp
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from packaging.requirements import Requirement

import tensorferry
from tensorferry.files.mar import read_archive
from tests.served.helpers import curl, key_of

X = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
HANDLER = """
import sys, tensorferry, helpers.word as a, helpers.deep.word as b
class H(tensorferry.TensorHandler):
    def finish(self, y, _): return y, a.WORD, b.WORD, open("note.txt").read(), sys.prefix
"""


def stock_server_python(folder):
    """A new venv with torch, numpy, torchserve, pyyaml and what they require, and nothing else."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    wanted = ["torch", "numpy", "torchserve", "pyyaml"]
    seen = set()
    while wanted:
        name = wanted.pop()
        if name not in seen:
            seen.add(name)
            package = importlib.metadata.distribution(name)
            needs = map(Requirement, package.requires or [])
            wanted += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
    return str(folder / "bin" / "python")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, net):
    folder = tmp_path_factory.mktemp("own_copy")
    (folder / "helpers" / "deep").mkdir(parents=True)
    (folder / "helpers" / "deep" / "word.py").write_text("WORD = 'deep'")
    (folder / "helpers" / "word.py").write_text("WORD = 'shallow'")
    (folder / "note.txt").write_text("a note")
    (folder / "my_handler.py").write_text(HANDLER)
    tensorferry.pack(
        net,
        name="file",
        examples=[X],
        handler=folder / "my_handler.py",
        extra_files=[folder / "helpers", folder / "note.txt"],
        batch_size=2,
        store=folder,
    )

    class Pickled(tensorferry.TensorHandler):
        def load(self, model_dir):
            return None

        def forward(self, x):
            if not isinstance(x, str):
                return tensorferry.decode(tensorferry.encode(x * 2))
            return (getattr(tensorferry, name).__name__ for name in x.split())

    tensorferry.pack(None, name="pickled", handler=Pickled, store=folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        python = stock_server_python(folder / "venv")
        for absent in ("tensorferry", "grpc", "click", "cloudpickle"):
            assert subprocess.run(
                [python, "-c", f"import {absent}"], capture_output=True
            ).returncode
        patch.setattr(sys, "executable", python)
        running = tensorferry.serve(folder, engine="torchserve")
    with running:
        yield running


def test_an_archive_has_all_that_a_worker_may_import_and_not_the_rest(folder):
    graph = grimp.build_graph("tensorferry", cache_dir=None, exclude_type_checking_imports=True)
    needed = graph.find_upstream_modules(tensorferry.TensorHandler.__module__)
    carried = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for name in read_archive(folder / "file.mar").files
    }
    assert needed <= carried
    assert not {f"tensorferry.{name}" for name in ("archive", "cli", "client", "engines")} & carried
    assert "cloudpickle" not in carried


def test_a_handlers_file_and_its_extra_files(server, folder, net):
    y, *rest = server.client().predict("file", X + 1)
    torch.testing.assert_close(y, net(X + 1))
    assert rest == ["shallow", "deep", "a note", str(folder / "venv")]


@pytest.mark.parametrize(
    ("media_type", "body"), [("application/json", "[[1, 2, 3, 4]]"), ("text/csv", "1,2,3,4\n")]
)
def test_json_and_csv(server, net, media_type, body):
    status, _, reply = curl(server, "file", "-H", f"Content-Type: {media_type}", "-d", body)
    assert status == 200, reply
    torch.testing.assert_close(torch.tensor(json.loads(reply)[0]), net(X))


def test_tritons_body(server):
    x = triton.InferInput("x", list(X.shape), "FP32").set_data_from_numpy(X.numpy())
    with triton.InferenceServerClient(server.http_address.removeprefix("http://")) as client:
        reply = client.infer("pickled", [x], headers={"Authorization": f"Bearer {key_of(server)}"})
    np.testing.assert_array_equal(reply.as_numpy("tensor"), X * 2)


def test_a_stream_and_the_public_names_that_a_handler_has(server):
    names = ["encode", "decode", "Spec", "Signature", "InvalidInput", "TensorHandler"]
    assert list(server.client().stream("pickled", " ".join(names))) == names


@pytest.mark.parametrize("name", ["Client", "load", "serve"])
def test_another_public_name_gets_an_error_that_says_what_to_do(server, name):
    said = f"tensorferry.{name} is not in the copy .* Serve the archive on the native engine"
    with pytest.raises(tensorferry.InferenceError, match=said):
        server.client().predict("pickled", name)
