"""A saved model runs on the worker's device, whichever it was made on.

Without a GPU, the meta device stands in for another: it has no values, but it refuses to mix its
tensors with the CPU's, as a GPU does.
"""

import io
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn

import tensorferry
from tensorferry.runner.loading import load_model, relocating
from tensorferry.runner.settings import Settings
from tests.compat import TRACING_ONNX_EXPORTER, needs_torch
from tests.handler.gpu.marks import gpu_or, on_gpu

CPU, X = torch.device("cpu"), torch.rand(2, 3)


@pytest.fixture(params=gpu_or("meta", "cuda:0"))
def device(request):
    return torch.device(request.param)


def loaded(path, device):
    return load_model(path.parent, {"serializedFile": path.name}, Settings(), device)


def assert_answers(output, expected, device):
    assert (output.device, output.shape) == (device, expected.shape)
    if not output.is_meta:
        torch.testing.assert_close(output.cpu(), expected, rtol=1e-3, atol=1e-3)


def edited(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))
    return path


def moves_in(trace):
    moves = trace.graph.findAllNodes("aten::to")
    return [i.toIValue() for node in moves for i in node.inputs() if str(i.type()) == "Device"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.plain = nn.Linear(3, 3), torch.ones(3)

    def forward(self, x):
        made = torch.arange(3, device=x.device) + torch.ones(3).to(x.device)
        return self.linear(x) + made + self.plain + torch.tensor([1, 2, 3], device=x.device)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_follows_the_device(tmp_path, device):
    model = nn.Sequential(Counting())
    torch.jit.trace(model, X).save(tmp_path / "m.pt")
    assert_answers(loaded(tmp_path / "m.pt", device)(X.to(device)), model(X), device)


def test_an_export_follows_the_device(tmp_path, device):
    model = Counting()
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "m.pt2")
    assert_answers(loaded(tmp_path / "m.pt2", device)(X.to(device)), model(X), device)


class OnPurpose(nn.Module):
    def forward(self, x):
        return torch.zeros(3, device="cpu") + torch.ones(3)


def test_a_script_keeps_the_device_that_it_names(tmp_path, device):
    torch.jit.script(OnPurpose()).save(tmp_path / "m.pt")
    assert loaded(tmp_path / "m.pt", device)(X.to(device)).tolist() == [1, 1, 1]


class Packing(nn.Module):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        padded, lengths = rnn.pad_packed_sequence(packed, batch_first=True)
        return padded.sum(1) / lengths.to(x.device)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_packed_sequence_keeps_its_lengths_on_the_cpu(tmp_path, device):
    lengths = torch.tensor([2, 3])
    torch.jit.trace(Packing(), (X, lengths)).save(tmp_path / "m.pt")
    model = loaded(tmp_path / "m.pt", device)
    assert moves_in(model) == [CPU, device, CPU, device]
    if device.type != "meta":  # which has no lengths to read
        assert_answers(model(X.to(device), lengths.to(device)), Packing()(X, lengths), device)


class Splitting(nn.Module):
    def forward(self, x, places):
        return torch.tensor_split(x + torch.ones(3, device=x.device), places.cpu(), 1)[1]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_keeps_the_places_to_split_at_on_the_cpu(tmp_path, device):
    places = torch.tensor([1])
    torch.jit.trace(Splitting(), (X, places)).save(tmp_path / "m.pt")
    assert_answers(loaded(tmp_path / "m.pt", device)(X.to(device), places), X[:, 1:] + 1, device)


class Leaving(nn.Linear):
    def forward(self, x):
        return (x.to(self.bias.device) + self.bias).cpu()


@pytest.mark.parametrize("told_by", ["its code", "its weights"])
def test_a_trace_from_a_gpu_keeps_its_own_moves_to_the_cpu(tmp_path, device, told_by):
    def as_if_from_a_gpu(name, data):
        if told_by == "its code" and name.endswith(".py"):
            return data.replace(b'torch.device("cpu")', b'torch.device("cuda:7")', 1)
        if told_by == "its weights" and name.endswith("data.pkl"):
            return data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:7")
        return data

    torch.jit.trace(Leaving(3, 3), X).save(path := tmp_path / "m.pt")
    assert moves_in(loaded(path, device)) == [device, device]
    first = device if told_by == "its code" else CPU
    assert moves_in(loaded(edited(path, as_if_from_a_gpu), device)) == [first, CPU]


def test_loading_an_export_leaves_other_threads_alone():
    def load(*args):
        return torch.load(io.BytesIO(saved.getvalue()), *args, weights_only=True).device.type

    saved, before = io.BytesIO(), torch.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "meta")
        torch.save(X, saved)
    with relocating.loading_onto(CPU), ThreadPoolExecutor(1) as other:
        assert [load(), load("meta")] == ["cpu", "meta"]
        assert [other.submit(load).result(), other.submit(load, "cpu").result()] == ["meta", "cpu"]
    assert torch.load is before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_runtime_is_asked_for_full_precision(tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    runtime, asked = pytest.importorskip("onnxruntime"), []
    torch.onnx.export(nn.ReLU(), (X,), tmp_path / "m.onnx", **TRACING_ONNX_EXPORTER)
    session = runtime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(runtime, "InferenceSession", lambda *a: asked.extend(a[2]) or session)
    loaded(tmp_path / "m.onnx", torch.device("cuda:1"))
    assert asked[0] == ("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})


def as_if_from_gpu_7(name, data):
    if name.endswith(".json"):
        return re.sub(rb'"type": "cpu", "index": null', b'"type": "cuda", "index": 7', data)
    return data


def test_an_export_from_a_gpu_that_is_not_here_loads(tmp_path, monkeypatch):
    model, path = Counting(), tmp_path / "m.pt2"
    program = torch.export.export(model, (X,))
    with monkeypatch.context() as patch:  # for what is pickled
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.export.save(program, path)
    with pytest.raises((RuntimeError, AssertionError)):
        torch.export.load(edited(path, as_if_from_gpu_7))
    assert_answers(loaded(path, CPU)(X), model(X), CPU)


@on_gpu
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", ["export", "trace"])
def test_a_model_from_a_gpu_loads_on_the_cpu_without_touching_it(tmp_path, kind):
    model, path, x = Counting().cuda(), tmp_path / "m.pt2", X.cuda()
    model.plain = model.plain.cuda()
    if kind == "export":
        torch.export.save(torch.export.export(model, (x,)), path)
    else:
        torch.jit.trace(model, x).save(path)
    expected = model(x).cpu()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert_answers(loaded(path, CPU)(X), expected, CPU)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


class Attending(nn.Module):
    def forward(self, x):
        heads = x.view(2, 5, 4, 8).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return mixed.transpose(1, 2).contiguous().view(2, 5, 32)


def test_a_view_after_attention_survives_another_kernel(tmp_path, gpu_id):
    x, device = torch.rand(2, 5, 32), CPU if gpu_id is None else torch.device("cuda:0")
    torch.export.save(torch.export.export(Attending(), (x,)), tmp_path / "m.pt2")
    model = loaded(tmp_path / "m.pt2", device)
    for kernels in (
        [SDPBackend.MATH],
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
    ):
        with sdpa_kernel(kernels):
            assert_answers(model(x.to(device)), Attending()(x), device)


class Writing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function((x * 1).contiguous())


def in_a_block(function):
    def block(y):
        with torch.autocast("cpu", enabled=False):
            return function(y)

    return block


def keeping(change):
    return lambda y: (change(y), y)[1]


WRITES = {
    "the view": keeping(lambda y: y.view(-1).add_(1)),
    "a part of it": keeping(lambda y: y.view(-1)[:2].zero_()),
    "its base": lambda y: (y.view(-1), y.mul_(2))[0],
    "another view of its base": lambda y: (y.view(-1), y[0].mul_(2))[0],
    "what dropout returns": keeping(lambda y: torch.dropout(y.view(-1), 0.5, False).add_(1)),
    "out=": keeping(lambda y: torch.add(torch.ones(6), 1, out=y.view(-1))),
    "in a block": lambda y: in_a_block(lambda v: v.neg_().sum())(y.view(-1)) + y,
    "after a block": keeping(lambda y: in_a_block(lambda y: y.view(-1))(y).add_(1)),
}


NEWER = needs_torch("2.9", "exports of autocast blocks, and of writes to what dropout returns")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[NEWER] if re.search("block|dropout", n) else []) for n in WRITES],
)
def test_a_write_through_a_view_is_never_lost(tmp_path, name):
    model, transposed = Writing(WRITES[name]), torch.rand(3, 2).T
    torch.export.save(program := torch.export.export(model, (X,)), tmp_path / "m.pt2")
    served = loaded(tmp_path / "m.pt2", CPU)
    torch.testing.assert_close(served(X), model(X))
    if re.search(r"aten\.[a-z]+_\.|\.out\(", program.graph_module.print_readable(False)):
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            served(transposed)
    else:  # an older torch exports no writes
        torch.testing.assert_close(served(transposed), model(transposed))


def test_a_view_may_copy_if_only_other_memory_is_written_after_it(tmp_path):
    model = Writing(lambda y: (y.add_(1).view(-1) * torch.tensor(2)).relu_())
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "m.pt2")
    transposed = torch.rand(3, 2).T
    torch.testing.assert_close(loaded(tmp_path / "m.pt2", CPU)(transposed), model(transposed))


@on_gpu
@needs_torch("2.9", "AOTInductor packages")
@pytest.mark.parametrize("built_on", ["cpu", "cuda"])
def test_an_aot_package_is_served_on_a_gpu_machine(tmp_path, built_on, capsys):
    program = torch.export.export(nn.ReLU(), (X.to(built_on),))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    with tensorferry.load(tensorferry.TensorHandler, model=path, examples=[X]) as model:
        torch.testing.assert_close(model.predict(X - 0.5), (X - 0.5).relu())
    assert ("the model runs on the CPU" in capsys.readouterr().err) == (built_on == "cpu")


@on_gpu
def test_a_module_is_packed_and_loaded_on_the_gpu(tmp_path, capsys):
    model = Counting()
    archive = tensorferry.pack(model, name="m", examples=[X], batch_size=4, store=tmp_path)
    told = capsys.readouterr().err
    assert f"device: cuda:{int(torch.cuda.device_count() > 1)}" in told
    assert "share a pass" in told
    with tensorferry.load(archive) as served:
        torch.testing.assert_close(served.predict(X), model(X).detach())
