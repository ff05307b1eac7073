"""ONNX models whose inputs or outputs have a dtype that NumPy lacks."""

import pytest
import torch

from benchmarks.loader import Worker
from tensorferry import Error, encode
from tests.handler.asking import ask
from tests.paths import TENSOR_HANDLER
from tests.values import assert_same

DTYPES = {
    torch.bfloat16: "BFLOAT16",
    torch.float8_e4m3fn: "FLOAT8E4M3FN",
    torch.float8_e4m3fnuz: "FLOAT8E4M3FNUZ",
    torch.float8_e5m2: "FLOAT8E5M2",
    torch.float8_e5m2fnuz: "FLOAT8E5M2FNUZ",
}


@pytest.fixture
def served(tmp_path, gpu_id):
    """A model that gives `kind(x) * scale`, in float32 and in the dtype of `x`."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime", minversion="1.20")

    def load(dtype, kind="Neg"):
        node, value = onnx.helper.make_node, onnx.helper.make_tensor_value_info
        own, wide, rows = getattr(onnx.TensorProto, DTYPES[dtype]), 1, ["batch", 3]
        nodes = [
            node("Cast", ["x"], ["a"], to=wide),
            node(kind, ["a"], ["b"], **({"axis": 0} if kind == "Softmax" else {})),
            node("Mul", ["b", "scale"], ["wide"]),
            node("Cast", ["wide"], ["own"], to=own),
        ]
        inputs = [value("x", own, rows), value("scale", wide, rows)]
        outputs = [value("wide", wide, rows), value("own", own, rows)]
        graph = onnx.helper.make_graph(nodes, "graph", inputs, outputs)
        versions = {"ir_version": 9, "opset_imports": [onnx.helper.make_opsetid("", 19)]}
        onnx.save(onnx.helper.make_model(graph, **versions), tmp_path / "m.onnx")
        (tmp_path / "example-1.safetensors").write_bytes(encode(request(dtype, 2)))
        return Worker(tmp_path, TENSOR_HANDLER, gpu_id, serializedFile="m.onnx")

    return load


def request(dtype, rows):
    return {"x": (torch.rand(rows, 3) + 1).to(dtype), "scale": torch.full((rows, 3), 2.0)}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_goes_in_and_comes_out(served, dtype):
    worker = served(dtype)
    assert worker.runner.signature.inputs["x"].dtype is dtype
    requests = [request(dtype, rows) for rows in (1, 3, 0)]
    wide = [each["x"].float() * -2 for each in requests]
    assert_same(ask(worker, *requests), [{"wide": x, "own": x.to(dtype)} for x in wide])
    x = request(dtype, 6)["x"][::2]
    assert_same(worker.handler.model(x, torch.ones(3, 3))["wide"], -x.float())


@pytest.mark.parametrize(("kind", "verdict"), [("Neg", "share a pass"), ("Softmax", "can combine")])
def test_such_a_model_is_examined_for_batching(served, kind, verdict):
    assert verdict in served(torch.bfloat16, kind).runner.notes[0]


def test_a_runtime_that_cannot_take_them_is_named(served, monkeypatch):
    monkeypatch.delattr("onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type")
    with pytest.raises(Error, match=r"'x' is a tensor\(bfloat16\), which needs ONNX Runtime 1\.20"):
        served(torch.bfloat16)
