"""Mixing in models that come as a graph: TorchScript, torch.export and ONNX."""

import io
import warnings

import pytest
import torch
from torch import nn

from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.onnx import OnnxModel
from tests.compat import TRACING_ONNX_EXPORTER
from tests.handler.batching.test_batching import assert_as_alone
from tests.handler.batching.test_flow import MIXERS, RARE, SAFE, X, gated


class Rare(nn.Module):
    def forward(self, x):
        y = x * 2
        return torch.where(y.sum() > 1e30, -y, y)


class Listed(nn.Module):
    def forward(self, x):
        values: list[float] = x.flatten().tolist()
        return -x if max(values) > 1e30 else x


def largest(x):
    values: list[float] = x.flatten().tolist()
    return max(values)


class ListedInAFunction(nn.Module):
    def forward(self, x):
        return -x if largest(x) > 1e30 else x


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(module):
    free = ({0: torch.export.Dim("rows")},)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (torch.rand(2, 4),), dynamic_shapes=free), file)
    return ExportedModel(torch.export.load(io.BytesIO(file.getvalue())))


@pytest.fixture
def as_onnx(tmp_path):
    def convert(module):
        path, free = tmp_path / "model.onnx", {"x": {0: "batch"}}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module.eval(),
                (torch.rand(2, 4),),
                path,
                input_names=["x"],
                dynamic_axes=free,
                **TRACING_ONNX_EXPORTER,
            )
        return OnnxModel(path, torch.device("cpu"))

    return convert


@pytest.mark.parametrize(
    "convert",
    [lambda m: reloaded(torch.jit.script(m)), lambda m: reloaded(torch.jit.trace(m, X)), exported],
    ids=["scripted", "traced", "exported"],
)
def test_a_saved_graph_is_blamed_on_the_line_that_made_it(serving, convert):
    line = Rare.forward.__code__.co_firstlineno + 2
    notes = serving(convert(Rare()), X).notes
    assert "aten.sum can combine" in notes
    assert f"(at test_graphs.py:{line}" in notes
    assert "share a pass" in serving(convert(nn.Sequential(nn.Linear(4, 2))), X).notes


def test_traced_arithmetic_on_sizes_shares_a_pass(serving):
    layer, example = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), X.repeat(1, 3, 1)
    traced = reloaded(torch.jit.trace(layer, example, check_trace=False))
    assert_as_alone(serving(traced, example), layer, list(torch.rand(2, 1, 3, 4)), passes=1)


@pytest.mark.parametrize("model", [Listed, ListedInAFunction])
def test_torchscripts_tolist_is_found_in_its_graph(serving, model):
    assert "tolist()" in serving(reloaded(torch.jit.script(model())), X).notes


def test_tolist_is_found_in_a_scripted_function_that_python_calls(serving):
    scripted = torch.jit.script(largest)
    assert "tolist()" in serving(lambda x: -x if scripted(x) > 1e30 else x, X).notes
    method = torch.jit.script(Listed()).forward
    assert "tolist()" in serving(lambda x: method(x), X).notes


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (Rare(), "ReduceSum"),
        (lambda x: torch.eye(x.shape[0]) @ x, "MatMul"),
        (MIXERS["flip"][0], "Slice"),
        (gated(lambda x: x.cumsum(0)), "CumSum"),
        (lambda x: x + x.isnan().float().cumsum(0), "CumSum"),
        (lambda x: x + (x - RARE).relu().softmax(0) * 0, "Softmax"),
        (MIXERS["scrambled"][0], "Reshape"),
        (lambda x: x[torch.arange(x.shape[0]) * (x[:, 0] < RARE)], "Gather"),
        (MIXERS["softmax"][0], "Softmax"),
        (lambda x: x + (x > RARE).float().flip(0), "Slice"),
        (
            lambda x: x + nn.functional.max_pool1d((x > RARE).float().T[None], 3, 1, 1)[0].T,
            "MaxPool",
        ),
        (lambda x: x + nn.functional.pad((x > RARE).float(), (0, 0, 1, -1)), "Pad"),
        (lambda x: x + (x > RARE).float()[x.shape[0] - 1 - torch.arange(x.shape[0])], "Gather"),
        (lambda x: x + (x > RARE).nonzero().shape[0], "NonZero"),
    ],
)
def test_an_onnx_graph_that_mixes(serving, as_onnx, function, operator):
    assert f"run alone: ONNX's {operator}" in serving(as_onnx(Apply(function)), X).notes


def test_an_onnx_graph_is_followed_together_with_the_handlers_code(serving, as_onnx):
    module = nn.Sequential(nn.Linear(4, 6), Apply(SAFE["rows merged with another axis"]))
    assert_as_alone(serving(as_onnx(module), X), module, [X, torch.rand(2, 4)], passes=1)
    body = "def forward(self, x): y = self.model(x); return torch.where(y > 1e30, y.flip(0), y)"
    assert "aten.flip" in serving(as_onnx(module), X, body=body).notes
