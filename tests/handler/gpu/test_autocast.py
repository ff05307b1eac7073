"""An exported autocast block does on any device what it did in the trace."""

import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from tensorferry.runner.casting import Cast, cast_weights
from tensorferry.runner.loading import autocast, relocating
from tensorferry.runner.loading.exported import ExportedModel
from tests.compat import needs_torch
from tests.handler.gpu.marks import on_gpu
from tests.handler.gpu.test_loading import CPU, X, as_if_from_gpu_7, edited, loaded

pytestmark = needs_torch("2.9", "exports of autocast blocks")


class Mixed(nn.Linear):
    """Its block is for its input's device, unless it is given a `kind`."""

    def __init__(self, kind=None):
        super().__init__(3, 3)
        self.kind = kind

    def forward(self, x):
        kind = self.kind or x.device.type
        with torch.autocast(kind, torch.bfloat16):
            low = super().forward(x)
            shares = low.softmax(-1)  # bfloat16 on the CPU, and float32 on a GPU
            with torch.autocast(kind, enabled=False):
                high = super().forward(shares.float())
            again = super().forward(high)
        return low, shares, high, again.float()


def saved(model, x, folder):
    torch.export.save(torch.export.export(model, (x,)), path := folder / "m.pt2")
    return path


def as_if_traced_on_a_gpu(name, data):
    return as_if_from_gpu_7(name, data).replace(b'"as_string": "cpu"', b'"as_string": "cuda"')


def test_a_block_from_a_gpu_runs_on_the_cpu(tmp_path):
    model = Mixed()
    served = loaded(edited(saved(model, X, tmp_path), as_if_traced_on_a_gpu), CPU)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(served(X), model(X), rtol=0, atol=0)


def test_a_block_that_did_nothing_in_the_trace_still_does_nothing(tmp_path):
    class OnlyOnTheCpu(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    model = OnlyOnTheCpu(3, 3)
    served = loaded(edited(saved(model, X, tmp_path), as_if_from_gpu_7), CPU)
    torch.testing.assert_close(served(X), nn.Linear.forward(model, X), rtol=0, atol=0)


def test_a_block_from_the_cpu_keeps_its_dtypes_under_cudas_autocast(tmp_path, monkeypatch):
    """Fake tensors have no values, but CUDA's own autocast takes them for a GPU's."""
    model, gpu = Mixed(), torch.device("cuda:0")
    graph = torch.export.load(saved(model, X, tmp_path)).graph_module
    for module in relocating.graphs_in(graph):
        for node in module.graph.nodes:
            if "device" in node.kwargs:  # as loading does, which would need a GPU
                node.update_kwarg("device", gpu)
    autocast.move_blocks(graph, {"cpu"}, gpu)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    shapes = [x.shape for x in (model.weight, model.bias, X)]
    with FakeTensorMode():
        answer = graph(*(torch.empty(shape, device=gpu) for shape in shapes))
    assert [x.dtype for x in answer] == [x.dtype for x in model(X)]


def test_what_a_gpu_computed_in_float32_does_not_overflow_on_the_cpu(monkeypatch):
    class Squares(nn.Module):
        def forward(self, x):
            with torch.autocast("cuda", torch.float16):
                y = x @ x
                return y.pow(2), y.sum(), y.view(torch.float32)

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        with FakeTensorMode():
            example = torch.empty(2, 2, device="cuda:0")
        graph = torch.export.export(Squares(), (example,)).graph_module
    autocast.move_blocks(graph, {"cuda"}, CPU)
    y = torch.full((2, 2), 20_000, dtype=torch.float16)
    expected = y.float().pow(2), y.float().sum(), y.view(torch.float32)
    torch.testing.assert_close(graph(torch.full((2, 2), 100.0)), expected, rtol=0, atol=0)


def test_a_meta_tensor_is_not_taken_for_the_device_of_the_trace(tmp_path):
    class Sized(Mixed):
        def forward(self, x):
            return super().forward(x[: len(x.to("meta"))])

    model = Sized()
    served = loaded(saved(model, X, tmp_path), CPU)
    torch.testing.assert_close(served(X), model(X), rtol=0, atol=0)


def test_the_dtype_setting_reaches_into_a_block(tmp_path):
    class Exact(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            with torch.autocast("cpu", enabled=False):
                return y.double().sum(-1)

    model = Exact(3, 3)
    served = ExportedModel(torch.export.load(saved(model, X, tmp_path)))
    served.allow_other_dtypes()
    cast_weights(served.module, torch.bfloat16)
    with Cast(torch.bfloat16, CPU).mode():
        torch.testing.assert_close(served(X), model(X), rtol=0.02, atol=0.02)


@on_gpu
@pytest.mark.parametrize("kind", [None, "cpu", "cuda"])
@pytest.mark.parametrize(("made_on", "served_on"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_a_block_moves_between_real_devices(tmp_path, made_on, served_on, kind):
    model, x = Mixed(kind).to(made_on), X.to(made_on)
    answer = loaded(saved(model, x, tmp_path), torch.device(served_on))(X.to(served_on))
    torch.testing.assert_close(answer, model(x), rtol=0.02, atol=0.02, check_device=False)
