"""Loading a model on a device must not hand any kernel a bad index."""

import contextlib
import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.loader import Worker
from tensorferry import encode
from tensorferry.files.mar import BATCHING_FILE
from tensorferry.runner import indices
from tensorferry.runner.core import Runner
from tests.compat import TRACING_ONNX_EXPORTER
from tests.handler.asking import ask
from tests.handler.gpu.marks import on_gpu
from tests.paths import TENSOR_HANDLER
from tests.unseen import unseen

BAD_INDICES = unseen([])


@pytest.fixture(autouse=True)
def none_so_far():
    BAD_INDICES.clear()


class Kernels(TorchDispatchMode):
    """Notes the errors for a bad index that reach the CPU's kernels. On a GPU, they are fatal."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except (IndexError, RuntimeError) as error:
            BAD_INDICES.extend([str(error)] if "out of" in str(error) else [])
            raise


class Tables(nn.Module):
    def __init__(self, function, *sizes):
        super().__init__()
        self.function = function
        self.tables = nn.ModuleList(nn.Embedding(size, 3) for size in sizes)

    def forward(self, x, idx=None):
        with Kernels():
            return self.function(self.tables, x, idx)


def fields(tables, x, _):
    return sum(table(x[:, column]) for column, table in enumerate(tables))


def floats(tables, x, _):
    return tables[0](x[:, 0].long()) + x[:, 1:]


def positions(tables, x, _):
    return tables[0](torch.arange(len(x), device=x.device)) + x


GRAPH = {"x": torch.rand(4, 3), "idx": torch.tensor([3, 0, 2, 3])}
MODELS = {
    "a vocabulary for each column": (fields, (2, 9, 50), torch.tensor([[1, 5, 49], [0, 8, 20]])),
    "ids among floats": (floats, (3,), torch.tensor([[2.0, 90.0], [0.0, -7.0]])),
    "rows that point at rows": (lambda _, x, idx: x[idx], (), GRAPH),
    "a table of positions that the example fills": (positions, (4,), torch.rand(4, 3)),
}


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("name", MODELS)
def test_no_trial_indexes_out_of_range(on_device, name, batch):
    function, sizes, example = MODELS[name]
    model = Tables(function, *sizes)
    expected = (model(**example) if example is GRAPH else model(example)).detach()
    worker = on_device(model, example, batch=batch)
    assert BAD_INDICES == []
    torch.testing.assert_close(ask(worker, example, example), [expected] * 2)
    assert ("share a pass" in worker.notes) == (batch > 1 and function in (fields, floats))


@pytest.mark.parametrize("name", MODELS)
def test_the_cpus_own_trials_do_on_those_models(serving, name):
    function, sizes, example = MODELS[name]
    serving(Tables(function, *sizes), example, batch=4)
    assert BAD_INDICES


def test_the_model_sees_only_the_examples_rows(on_device):
    seen = unseen(set())

    def model(x):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            seen.update(map(tuple, x.tolist()))
        return x * 2

    examples = torch.rand(2, 3), torch.rand(1, 3)
    assert "share a pass of up to 32 rows" in on_device(model, *examples).notes
    assert seen == set(map(tuple, torch.cat(examples).tolist()))


def test_rows_that_point_at_rows_are_never_cut(on_device):
    sizes = unseen(set())

    def model(x, idx):
        sizes.add(len(x))
        return x[idx]

    assert "run alone: aten.index" in on_device(model, GRAPH).notes
    assert sizes == {4, 8}


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (lambda x: x.relu(), "share a pass"),
        (lambda x: x - x.mean(0), "run alone: aten.mean"),
        (lambda x: x.flip(0), "run alone"),
        (lambda x: x * 2 if x.sum() > 0 else x, "run alone: aten.sum"),
        (lambda x: x * len(x), "differs from its answer alone"),
        (functional.dropout, "differently each time"),
    ],
)
def test_one_real_row_is_enough_to_decide(on_device, model, verdict):
    assert verdict in on_device(model, torch.rand(1, 30)).notes


def test_tokens_are_padded(on_device):
    model = Tables(lambda tables, x, idx: (tables[0](x) * idx[..., None]).sum(1), 9)
    requests = [
        {"x": torch.arange(1, n + 1)[None], "idx": torch.ones(1, n).long()} for n in (6, 2, 3)
    ]
    expected = [model(**request).detach() for request in requests]
    worker = on_device(model, requests[0], pad={"x": 0, "idx": 0})
    assert "also when padded along axis 1" in worker.notes
    torch.testing.assert_close(ask(worker, *requests), expected)


@pytest.fixture
def packed_on_cpu(subclass, tmp_path, monkeypatch):
    """Stores the verdict of the CPU's full trials, as `pack` does with another build of torch."""

    def pack(model, example, **settings):
        (tmp_path / "example-1.safetensors").write_bytes(encode(example))
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "bad_index_is_fatal", False)
            patch.setattr(torch, "model_under_test", model, raising=False)
            body = "def load(self, model_dir): return torch.model_under_test"
            found = subclass(body, settings).runner.findings[BATCHING_FILE]
        (tmp_path / BATCHING_FILE).write_text(json.dumps(found | {"version of torch": "other"}))

    return pack


def test_floats_are_padded_only_if_that_held_on_the_cpu(on_device, packed_on_cpu):
    example, pad = torch.rand(2, 6), {"x": 0}
    notes = on_device(lambda x: x.amax(1), example, pad=pad).notes
    assert "only at equal lengths: padded floats can only be checked" in notes

    packed_on_cpu(lambda x: x.amax(1), example, pad=pad)  # wrong only on negative values
    notes = on_device(lambda x: x.amax(1), example, pad=pad).notes
    assert "only at equal lengths: padding did not hold on the CPU" in notes

    packed_on_cpu(lambda x: x.sum(1), example, pad=pad)
    assert "also when padded" in on_device(lambda x: x.sum(1), example, pad=pad).notes


@pytest.mark.parametrize(
    ("model", "verdict"),
    [(lambda x: x * len(x), "differs from its answer alone"), (torch.relu, "share a pass")],
)
def test_zeros_show_nothing_so_the_cpus_verdict_decides(on_device, packed_on_cpu, model, verdict):
    assert "show too little" in on_device(model, torch.zeros(2, 3)).notes
    packed_on_cpu(model, torch.zeros(2, 3))
    assert verdict in on_device(model, torch.zeros(2, 3)).notes


HIDING = {
    "zeros": lambda x: (x - 2).relu() * len(x),
    "a constant": lambda x: (x * len(x)).clamp(min=99),
    "NaN": lambda x: (x - 2).sqrt() * len(x),
    "nothing": lambda x: (x * 2, x[:, 3:] * len(x)),
    "one output of two": lambda x: (x * 2, (x - 2).relu() * len(x)),
    "a text": lambda x: (x * 2, ["full" if len(x) > 99 else "fine"] * len(x)),
}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", HIDING)
def test_answers_that_do_not_vary_are_no_evidence(on_device, name, rows):
    worker = on_device(HIDING[name], torch.rand(rows, 3))
    assert "run alone" in worker.notes
    assert "show too little" in worker.notes
    if name == "zeros":
        answers = ask(worker, *[torch.full((1, 3), 3.0)] * 2)
        assert [answer.tolist() for answer in answers] == [[[1, 1, 1]]] * 2


def test_answers_need_not_vary_after_the_cpus_trials(on_device, packed_on_cpu):
    example = torch.tensor([[0.0, 1.0, 9.0]])
    assert "show too little" in on_device(lambda x: x.sum(1), example).notes
    packed_on_cpu(lambda x: x.sum(1), example)
    assert "share a pass" in on_device(lambda x: x.sum(1), example).notes


def test_a_gpu_joins_no_more_rows_than_held_on_the_cpu(on_device, packed_on_cpu, tmp_path):
    example = torch.rand(1, 3)
    assert "up to 64 rows" in on_device(torch.neg, example, batch=16).notes
    packed_on_cpu(torch.neg, example)
    [verdict] = json.loads((tmp_path / BATCHING_FILE).read_text())["verdicts"]
    assert verdict["rows"] < 64
    assert f"up to {verdict['rows']} rows" in on_device(torch.neg, example, batch=16).notes


def test_a_gpu_joins_along_the_axes_that_held_on_the_cpu(on_device, packed_on_cpu):
    def model(x, y):  # 0 and 1 do not show that y's first axis is not for the batch
        return x * 2, y + y * (1 - y) * len(y)

    def axes():
        [plan] = on_device(model, example).runner.batcher.plans.values()
        return list(plan.axes.values())

    example = torch.rand(2, 2), torch.eye(2)
    assert axes() == [0, 0]
    packed_on_cpu(model, example)
    assert axes() == [0, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("rows", "verdict"), [(1, "show too little"), (2, "share a pass")])
def test_an_onnx_graph_needs_two_different_rows(on_device, gpu_id, tmp_path, rows, verdict):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    example, free = torch.rand(rows, 3), {"x": {0: "batch"}}
    options = {"input_names": ["x"], "dynamic_axes": free, **TRACING_ONNX_EXPORTER}
    torch.onnx.export(nn.Linear(3, 2), (example,), tmp_path / "m.onnx", **options)
    (tmp_path / "example-1.safetensors").write_bytes(encode(example))
    worker = Worker(tmp_path, TENSOR_HANDLER, gpu_id, serializedFile="m.onnx")
    assert verdict in worker.runner.notes[0]


def test_tf32_is_off_for_the_comparisons_alone(on_device):
    settings = unseen({})

    def model(x):
        settings[len(x)] = torch.backends.cudnn.allow_tf32
        return x * 2

    ask(on_device(model, torch.rand(1, 3)), torch.rand(99, 3))
    assert (settings[6], settings[99]) == (False, True)  # a trial, and the request


@on_gpu
def test_a_convolutional_network_shares_a_pass(subclass, tmp_path):
    (tmp_path / "example-1.safetensors").write_bytes(encode(torch.rand(1, 3, 224, 224)))
    body = """
    def load(self, model_dir):
        from benchmarks.networks import resnet50
        return resnet50().to(self.device)
    """
    assert "share a pass" in subclass(body, gpu_id=0).runner.notes[0]


@on_gpu
def test_a_transformer_shares_a_padded_pass_and_gets_its_range(subclass, tmp_path):
    pytest.importorskip("transformers")
    tokens = {"input_ids": torch.arange(1, 9)[None], "attention_mask": torch.ones(1, 8).long()}
    (tmp_path / "example-1.safetensors").write_bytes(encode(tokens))
    body = """
    def load(self, model_dir):
        from transformers import BertConfig, BertModel
        config = BertConfig(vocab_size=50, num_hidden_layers=1, max_position_embeddings=8)
        return BertModel(config).to(self.device).eval()
    """
    runner = subclass(body, {"pad": dict.fromkeys(tokens, 0)}, gpu_id=0).runner
    assert "also when padded" in runner.notes[0]
    assert runner.signature.inputs["input_ids"].values == (0, 49)


def ones(index, *shape):
    return torch.ones(shape, device=index.device)


LOOKUPS = {
    "embedding": lambda i: functional.embedding(i, ones(i, 3, 2)),
    "embedding_bag": lambda i: functional.embedding_bag(i[None], ones(i, 3, 2)),
    "subscript": lambda i: ones(i, 9, 3)[:, i],
    "subscript after a mask": lambda i: ones(i, 1, 1, 3)[ones(i, 1, 1).bool(), i],
    "assignment": lambda i: ones(i, 3).index_put_((i,), ones(i, 1)),
    "index_select": lambda i: ones(i, 9, 3).index_select(-1, i),
    "index_add": lambda i: ones(i, 3).index_add(0, i, ones(i, 1)),
    "index_fill": lambda i: ones(i, 3).index_fill(0, i, 0),
    "gather": lambda i: ones(i, 3).gather(0, i),
    "scatter": lambda i: ones(i, 3).scatter_(0, i, 0),
    "scatter_reduce": lambda i: ones(i, 3).scatter_reduce(0, i, ones(i, 1), "amax"),
    "take": lambda i: ones(i, 3).take(i),
    "cross_entropy": lambda i: functional.cross_entropy(ones(i, 1, 3), i),
    "masked_scatter": lambda i: ones(i, 9).masked_scatter(ones(i, 9).cumsum(0) <= i, ones(i, 2)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_check_refuses_just_what_the_cpu_does(gpu_id, name):
    device = "cpu" if gpu_id is None else "cuda"
    for number in (-4, -3, -1, 0, 2, 3):
        expected = None
        with contextlib.suppress(IndexError, RuntimeError):
            expected = LOOKUPS[name](torch.tensor([number]))
        with torch.inference_mode(), indices.checked():
            index = torch.tensor([number], device=device)
            if expected is None:
                with pytest.raises(IndexError, match="does not fit a size of 3"):
                    LOOKUPS[name](index)
            else:
                torch.testing.assert_close(LOOKUPS[name](index).cpu(), expected)
