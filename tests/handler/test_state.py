"""Models that remember their calls, and models that were left in training mode."""

import collections
import functools
import io
import itertools
import multiprocessing
import queue
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tensorferry
from tensorferry.worker.handler import runner_of
from tests.compat import TRACING_ONNX_EXPORTER
from tests.values import assert_same

SEVENS, ONES = torch.tensor([7.0, 7]), torch.ones(2)


class Rolling(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(6))

    def forward(self, x):
        self.history.copy_(torch.cat([self.history, x])[-6:])
        return self.history.clone()


class Reassigned(Rolling):
    def forward(self, x):
        self.history = torch.cat([self.history, x])[-6:]
        return self.history


class Attribute(Reassigned):
    def __init__(self):
        nn.Module.__init__(self)
        self.history = torch.zeros(6)


class Parameter(Rolling):
    def __init__(self):
        nn.Module.__init__(self)
        self.history = nn.Parameter(torch.zeros(6), requires_grad=False)


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = collections.deque([torch.zeros(2)] * 3, maxlen=3)

    def forward(self, x):
        self.history.append(x.clone())
        return torch.cat(list(self.history))


class Lazy(nn.Module):
    def forward(self, x):
        self.history = torch.cat([getattr(self, "history", torch.zeros(6)), x])[-6:]
        return self.history


class InARecord(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = types.SimpleNamespace(history=torch.zeros(6))

    def forward(self, x):
        self.kept.history = torch.cat([self.kept.history, x])[-6:]
        return self.kept.history


def on_the_class():
    class OnTheClass(nn.Module):
        history = [torch.zeros(6)]

        def forward(self, x):
            self.history.append(x.clone())
            return torch.cat(self.history)[-6:]

    return OnTheClass()


def in_a_closure():
    models = {"rolling": Rolling()}
    return lambda x: models["rolling"](x)


def holding(model, **options):
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return model

    return tensorferry.load(Handler, **options)


def said(loaded):
    runner = runner_of(loaded.handler)
    return "\n".join(runner.warnings), "\n".join(runner.notes)


def assert_starts_fresh(loaded):
    assert loaded.predict(ONES).tolist() == [0, 0, 0, 0, 1, 1]
    assert loaded.predict(ONES * 2).tolist() == [0, 0, 1, 1, 2, 2]
    assert "keeps state between calls" in said(loaded)[1]
    assert "history" in said(loaded)[1]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "kind",
    [Rolling, Reassigned, Attribute, Parameter, Queue, Lazy, InARecord, on_the_class, in_a_closure],
)
def test_warmup_leaves_no_trace(kind, batch_size):
    assert_starts_fresh(holding(kind(), examples=[SEVENS], batch_size=batch_size))


@pytest.mark.parametrize("kind", [Rolling, Reassigned, Attribute])
def test_nor_in_torchscript(kind):
    model = torch.jit.script(kind())
    assert_starts_fresh(tensorferry.load(tensorferry.TensorHandler, model=model, examples=[SEVENS]))


def test_nor_does_exporting():
    model, fixed = Rolling(), {"x": tensorferry.Spec(torch.float32, (2,))}
    loaded = tensorferry.load(
        tensorferry.TensorHandler, model=model, examples=[SEVENS], inputs=fixed
    )
    assert_starts_fresh(loaded)
    assert not model.history.any()


def test_nor_does_compiling():
    assert_starts_fresh(holding(Rolling(), examples=[SEVENS], compile={"backend": "eager"}))


class MergesOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.merged = nn.Parameter(torch.zeros(600, 512)), False

    def forward(self, x):
        if not self.merged:
            self.weight.data += 1
            self.merged = True
        return x * self.weight[5, 7]


class RebuildsOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.ready = nn.Identity(), False

    def forward(self, x):
        if not self.ready:
            self.second, self.ready = self.first, True
            del self.first
        return self.second(x)


@pytest.mark.parametrize("kind", [MergesOnce, RebuildsOnce])
def test_what_a_model_sets_up_on_its_first_call_stays(kind):
    loaded = holding(kind(), examples=[SEVENS[None]], batch_size=2)
    assert loaded.predict(ONES[None]).tolist() == [[1, 1]]
    warned, noted = said(loaded)
    assert not warned
    assert "share a pass" in noted


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(1, 3)[:, 0],
        torch.tensor(1.0).expand(1),
        torch.ones(0, 3)[:, 0],
        torch.ones(1, dtype=torch.complex64).conj().imag,
    ],
    ids=["column", "expanded", "empty", "negated"],
)
def test_a_model_may_hold_a_view_of_one_element_or_none(tensor):
    class Shifts(nn.Module):
        def forward(self, x):
            return x + self.shift.sum()

    model = Shifts()
    model.register_buffer("shift", tensor)
    assert_same(holding(model, examples=[SEVENS]).predict(ONES), model(ONES))


def test_a_lazy_layer_keeps_its_weights():
    loaded = holding(layer := nn.LazyLinear(2), examples=[SEVENS[None]])
    assert_same(loaded.predict(ONES[None]), layer(ONES[None]).detach())


class Sums(MergesOnce):
    def forward(self, x):
        return self.weight.data[77, 5].add_(x.sum()).clone()


class LargeBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(2**24 + 1))

    def forward(self, x):
        return self.bank.data[12345].add_(x.sum()).clone()


class LargeArray:
    def __init__(self):
        self.bank = np.zeros(2**23 + 1)

    def __call__(self, x):
        self.bank[12345] += float(x.sum())
        return torch.tensor(self.bank[12345])


class InATable:
    def __init__(self):
        self.records = [{"total": 0} for _ in range(2000)]

    def __call__(self, x):
        self.records[77]["total"] += float(x.sum())
        return torch.tensor(self.records[77]["total"])


class InSharedMemory:
    def __init__(self):
        self.total = multiprocessing.Value("d")

    def __call__(self, x):
        self.total.value += float(x.sum())
        return torch.tensor(self.total.value)


class Hidden:
    """Its state is in a generator's frame, which cannot be saved."""

    def __init__(self):
        self.totals = itertools.accumulate(itertools.repeat(2.0))

    def __call__(self, x):
        return torch.tensor(next(self.totals))


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("kind", [Sums, LargeBuffer, LargeArray, Hidden, InATable, InSharedMemory])
def test_state_that_cannot_be_put_back_is_loaded_again(kind, batch_size):
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return kind()

    loaded = tensorferry.load(Handler, examples=[SEVENS], batch_size=batch_size)
    assert [loaded.predict(ONES).item() for _ in range(2)] == [2, 4]
    assert "the model is loaded again" in said(loaded)[1]


@pytest.mark.parametrize("kind", [Sums, LargeBuffer, LargeArray])
def test_large_state_from_before_load_is_put_back(kind):
    assert holding(kind(), examples=[SEVENS]).predict(ONES).item() == 2


def test_exporting_leaves_large_state_as_it_was():
    class Adds(LargeBuffer):
        def forward(self, x):
            return self.bank.add_(x.sum())[:1].clone()

    model, fixed = Adds(), {"x": tensorferry.Spec(torch.float32, (2,))}
    loaded = tensorferry.load(
        tensorferry.TensorHandler, model=model, examples=[SEVENS], inputs=fixed
    )
    assert loaded.predict(ONES).item() == 2
    assert not model.bank.any()


PEAK = 0


class PeakOnSelf(tensorferry.TensorHandler):
    peak = 0

    def load(self, model_dir):
        return nn.Identity()

    def finish(self, output, value):
        self.peak = max(self.peak, output.max())
        return output / self.peak


class PeakInAGlobal(PeakOnSelf):
    def finish(self, output, value):
        global PEAK
        PEAK = max(PEAK, output.max())
        return output / PEAK


@functools.cache
def statistics():
    return {"peak": 0}


class PeakInASingleton(PeakOnSelf):
    def load(self, model_dir):
        statistics.cache_clear()
        return nn.Identity()

    def finish(self, output, value):
        statistics()["peak"] = max(statistics()["peak"], output.max())
        return output / statistics()["peak"]


class PeakInAQueue(PeakOnSelf):
    def load(self, model_dir):
        self.peaks = queue.PriorityQueue()
        return nn.Identity()

    def finish(self, output, value):
        self.peaks.put(-float(output.max()))
        return output / -self.peaks.queue[0]


class PeakInALibrarysObject(PeakOnSelf):
    def load(self, model_dir):
        self.config = transformers.GPT2Config(peak=0)
        return nn.Identity()

    def finish(self, output, value):
        self.config.peak = max(self.config.peak, float(output.max()))
        return output / self.config.peak


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "kind", [PeakOnSelf, PeakInAGlobal, PeakInASingleton, PeakInAQueue, PeakInALibrarysObject]
)
def test_warmup_leaves_no_trace_in_the_handler(kind, batch_size, monkeypatch):
    monkeypatch.setitem(globals(), "PEAK", 0)
    loaded = tensorferry.load(kind, examples=[ONES[None] * 100], batch_size=batch_size)
    assert loaded.predict(ONES[None]).tolist() == [[1, 1]]
    assert "loaded again" not in said(loaded)[1]


def test_the_first_caller_gets_the_first_random_numbers():
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            torch.manual_seed(5)
            self.random = np.random.default_rng(5)

        def forward(self, x):
            return torch.rand(()).item(), self.random.random()

    loaded = tensorferry.load(Handler, examples=[ONES])
    assert loaded.predict(ONES) == (
        torch.rand((), generator=torch.Generator().manual_seed(5)).item(),
        np.random.default_rng(5).random(),
    )
    assert "loaded again" not in said(loaded)[1]


def test_a_reply_that_varies_is_no_reason_to_load_again():
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return lambda x: time.time_ns()

    assert "loaded again" not in said(tensorferry.load(Handler, examples=[ONES]))[1]


def test_what_the_handlers_own_thread_did_meanwhile_stays():
    started, done = threading.Event(), threading.Event()

    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            self.table = None
            threading.Thread(target=self.fetch).start()

        def fetch(self):
            started.wait(20)
            self.table = "fetched"
            done.set()

        def forward(self, x):
            started.set()
            done.wait(20)
            return self.table

    assert tensorferry.load(Handler, examples=[ONES]).predict(ONES) == "fetched"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.uint32])
def test_a_large_parameter_may_have_any_dtype(dtype):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(2**20 + 1).to(dtype), requires_grad=False)

        def forward(self, x):
            return x + self.table[:2].float()

    assert holding(Packed(), examples=[SEVENS]).predict(ONES).tolist() == [2, 2]


def test_a_cache_is_not_called_state_and_a_record_does_not_stop_batching():
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4.0)
            return x + self.table

    class Recorded(nn.Module):
        def forward(self, x):
            self.last = x * 2
            return self.last

    warned, noted = said(holding(Cached(), examples=[torch.rand(1, 4)], batch_size=2))
    assert "share a pass" in noted
    assert "state" not in warned + noted
    warned, noted = said(holding(Recorded(), examples=[torch.rand(1, 4)], batch_size=2))
    assert "share a pass" in noted
    assert 'each call writes to "self.model.last", which changes no' in noted
    assert not warned


def test_trying_other_sizes_does_not_change_a_model_that_adapts_to_them():
    config = transformers.SwinConfig(embed_dim=6, depths=[2], num_heads=[1], image_size=56)
    model, image = transformers.SwinModel(config).eval(), torch.rand(1, 3, 56, 56)
    with torch.no_grad():
        expected = model(image).last_hidden_state
    assert_same(holding(model, examples=[image]).predict(image)["last_hidden_state"], expected)


def saved(form, module, folder):
    rows, path = torch.rand(2, 3, 4), folder / "model.bin"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if form == "traced":
            torch.jit.trace(module, rows, check_trace=False).save(path)
        elif form == "scripted":
            torch.jit.script(module).save(path)
        elif form == "exported":
            torch.export.save(torch.export.export(module, (rows,)), file := io.BytesIO())
            path.write_bytes(file.getvalue())
        else:
            mode = torch.onnx.TrainingMode.PRESERVE
            torch.onnx.export(module, (rows,), path, training=mode, **TRACING_ONNX_EXPORTER)
    return path


LAYERS = {
    "dropout": nn.Dropout,
    "channel dropout": nn.Dropout1d,
    "batch norm": lambda: nn.BatchNorm1d(3),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 1, 4),
}


@pytest.mark.parametrize("form", ["traced", "exported"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_graph_in_training_mode_is_reported(tmp_path, form, layer):
    module = LAYERS[layer]()
    loaded = tensorferry.load(tensorferry.TensorHandler, model=saved(form, module, tmp_path))
    assert "in training mode" in said(loaded)[0]
    assert "Call eval() on the model before you trace or export it" in said(loaded)[0]
    loaded = tensorferry.load(tensorferry.TensorHandler, model=saved(form, module.eval(), tmp_path))
    assert not said(loaded)[0]


@pytest.mark.parametrize("layer", ["dropout", "batch norm"])
def test_an_onnx_graph_in_training_mode_is_reported(tmp_path, layer):
    path = saved("onnx", nn.Sequential(nn.Linear(4, 4), LAYERS[layer](), nn.Tanh()), tmp_path)
    assert "eval()" in said(tensorferry.load(tensorferry.TensorHandler, model=path))[0]


@pytest.mark.parametrize("form", ["traced", "scripted", "exported", "onnx"])
def test_layers_that_are_the_same_in_both_modes_are_not(tmp_path, form):
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.InstanceNorm1d(3))
    if form == "scripted":  # it still has its switch
        module.extend([nn.Dropout(), nn.BatchNorm1d(3)])
    path, example = saved(form, module, tmp_path), torch.rand(2, 3, 4)
    assert not said(tensorferry.load(tensorferry.TensorHandler, model=path, examples=[example]))[0]


def test_a_handlers_own_model_in_training_mode_is_reported():
    assert "eval() on the model in load" in said(holding(nn.Sequential(nn.BatchNorm1d(3))))[0]
    assert "eval() on the model in load" in said(holding(torch.jit.script(nn.BatchNorm1d(3))))[0]
    model = holding(lambda x: nn.functional.dropout(x), examples=[torch.ones(64)])
    assert "answers the same request differently" in said(model)[0]
