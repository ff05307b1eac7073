"""A spec's range of values: declared, or found where an input feeds an embedding."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tensorferry
from tensorferry import InferenceError, InvalidInput, Signature, Spec
from tensorferry.files.mar import SIGNATURE_FILE
from tensorferry.runner.checks import check
from tensorferry.runner.core import Runner
from tensorferry.wire.signature import signature_from_plain, signature_to_plain
from tests.handler.asking import ask
from tests.values import ALL_DTYPES

IDS = torch.tensor([[1, 2, 3]])


@pytest.mark.parametrize("dtype", [d for d in ALL_DTYPES if not d.is_complex], ids=str)
def test_both_ends_are_allowed_in_every_dtype(dtype):
    def checked(values, *numbers):
        return check(
            Signature({"x": Spec(dtype, values=values)}), {"x": torch.tensor(numbers).to(dtype)}
        )

    assert [checked((0, 1), 0, 1), checked((1, None), 1), checked((5, 6))] == [None] * 3
    with pytest.raises(InvalidInput, match='input "x": expected values from 1 up, got'):
        checked((1, None), 1, 0)
    with pytest.raises(InvalidInput, match="expected values up to 0, got"):
        checked((None, 0), 0, 1)


@pytest.mark.parametrize(
    ("value", "got"),
    [
        (torch.tensor([0.5, float("nan")]), "nan"),
        (torch.tensor(2**62 + 1), str(2**62 + 1)),
        (-0.25, "-0.25"),
        ("1", "str"),
        (None, "None"),
        (torch.ones(1) * 1j, "complex64 [1]"),
    ],
)
def test_the_error_says_what_came(value, got):
    with pytest.raises(InvalidInput) as error:
        check(Signature({"x": Spec(values=(0, 1))}), {"x": value})
    assert str(error.value) == f'input "x": expected values from 0 to 1, got {got}'


@pytest.mark.parametrize(
    "arguments",
    [
        *({"values": v} for v in (5, (1,), (2, 1), ("a", "b"), (False, True), range(2))),
        *({"values": v} for v in ((np.inf, None), (0, -np.inf), (0, np.nan))),
        {"dtype": str, "values": (0, 1)},
        {"dtype": torch.complex64, "values": (0, 1)},
    ],
    ids=str,
)
def test_a_range_that_means_nothing_is_refused(arguments):
    with pytest.raises(ValueError, match="values"):
        Spec(**arguments)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ((0, np.int64(2**62 + 1)), f"[0, {2**62 + 1}]"),
        ((np.float32(0.5), float("inf")), "[0.5, null]"),
        ((-np.inf, np.uint8(3)), "[null, 3]"),
    ],
)
def test_a_bound_is_any_real_number(given, kept):
    assert json.dumps(Spec(values=given).values) == kept


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
def test_a_range_travels_and_is_shown(arrays):
    plain = signature_to_plain(Signature({"ids": Spec(torch.int64, ("batch",), values=[0, 9])}))
    signature = signature_from_plain(json.loads(json.dumps(plain)), arrays)
    assert signature.inputs["ids"].values == (0, 9)
    assert str(signature) == "input   ids  int64 [batch], values from 0 to 9"


class Tables(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.large, self.small = function, nn.Embedding(20, 2), nn.Embedding(5, 2)
        self.bag = nn.EmbeddingBag(7, 2)

    def forward(self, ids):
        return self.function(self, ids)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(Runner, "bad_index_is_fatal", True)


@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "guessed, as on a GPU"])
def test_a_bad_id_fails_alone_and_never_reaches_the_model(serving, as_on_a_gpu, is_declared):
    settings = {"inputs": {"ids": {"dtype": "int64", "values": [0, 19]}}} if is_declared else {}
    if not is_declared:
        as_on_a_gpu()
    worker = serving(Tables(lambda m, ids: m.large(ids)), IDS, **settings)
    ask(worker, IDS)  # the same header, now known to be sound
    worker.passes.clear()
    first, high, low, last = ask(worker, IDS, IDS + 17, IDS - 2, IDS + 16)
    assert (type(high), type(low)) == (InvalidInput, InvalidInput)
    refusal, _, advice = str(high).partition(". ")
    assert refusal == 'input "ids": expected values from 0 to 19, got 20'
    assert "values=(None, None)" in advice if not is_declared else advice == ""
    assert first.shape == last.shape == (1, 3, 2)
    assert [ids.tolist() for [ids] in worker.passes] == [[[1, 2, 3], [17, 18, 19]]]


def test_on_the_cpu_the_model_has_the_last_word_and_batch_mates_share_their_pass(serving):
    model = Tables(lambda m, ids: m.large(ids))
    worker = serving(model, IDS)
    first, high, last = ask(worker, IDS, IDS + 17, IDS + 16)
    assert type(high) is InvalidInput
    assert str(high).startswith(
        'input "ids": expected values from 0 to 19, got 20. The model said: IndexError'
    )
    torch.testing.assert_close([first, last], [model(IDS), model(IDS + 16)])
    passes = [ids.tolist() for [ids] in worker.passes]
    assert passes == [[[1, 2, 3], [17, 18, 19]], [[18, 19, 20]]]


def test_a_guessed_range_is_not_blamed_for_a_lack_of_memory(serving):
    model = Tables(lambda m, ids: m.large(ids))
    worker = serving(model, IDS, batch=1)
    model.function = lambda m, ids: torch.empty(2**60)
    [error] = ask(worker, IDS + 17)
    assert (type(error), str(error)[:13]) == (InferenceError, "out of memory")


class Optional(Tables):
    def forward(self, ids, mask=None, hashed=False, offset=0, embeds=None, wide=False):
        if embeds is not None:
            return embeds * (ids >= 0)[..., None]
        if mask is not None:
            ids = ids.masked_fill(~mask, 0)
        if hashed or offset:
            ids = (ids - offset) % 20
        return torch.eye(99)[ids] if wide else self.large(ids)


OTHER_BRANCHES = [
    {"ids": torch.tensor([[1, -1]]), "mask": torch.tensor([[True, False]])},
    {"ids": IDS + 70, "hashed": True},
    {"ids": IDS + 20, "offset": 20},
    {"ids": IDS - 3, "embeds": torch.ones(1, 3, 2)},
    {"ids": IDS + 70, "wide": True},
]


@pytest.mark.parametrize("packed", [None, "on the CPU", "on a GPU"])
@pytest.mark.parametrize("is_fatal", [False, True], ids=["CPU", "as on a GPU"])
def test_an_input_that_no_example_gives_may_allow_other_values(
    serving, tmp_path, monkeypatch, packed, is_fatal
):
    model = Optional(None)
    if packed:
        monkeypatch.setattr(Runner, "bad_index_is_fatal", packed == "on a GPU")
        found = serving(model, {"ids": IDS}, batch=1).runner.findings[SIGNATURE_FILE]
        (tmp_path / SIGNATURE_FILE).write_text(json.dumps(found))
    monkeypatch.setattr(Runner, "bad_index_is_fatal", is_fatal)
    worker = serving(model, {"ids": IDS}, batch=1)
    assert worker.signature.inputs["ids"].values == (None if is_fatal else (0, 19))
    expected = [model(**request) for request in OTHER_BRANCHES]
    torch.testing.assert_close(ask(worker, *OTHER_BRANCHES), expected)


def test_a_gpu_keeps_a_declared_range_beside_an_input_that_no_example_gives(serving, as_on_a_gpu):
    as_on_a_gpu()
    inputs = {"ids": {"values": [0, 9]}, "mask": {"optional": True}}
    [error] = ask(serving(Optional(None), {"ids": IDS}, batch=1, inputs=inputs), {"ids": IDS + 7})
    assert str(error) == 'input "ids": expected values from 0 to 9, got 10'


def by_length(m, ids):
    return m.small(ids) if ids.shape[1] < 4 else m.large(ids)


def test_a_branch_on_a_size_is_answered_from_an_archive(tmp_path):
    source = """
import torch, tensorferry
class Handler(tensorferry.TensorHandler):
    def forward(self, ids): return self.model(ids[:, :4] if ids.shape[1] > 4 else ids)
"""
    (tmp_path / "cutting.py").write_text(source)
    options = {"handler": tmp_path / "cutting.py", "examples": [IDS], "store": tmp_path}
    table = nn.Embedding.from_pretrained(torch.eye(5))
    with tensorferry.load(tensorferry.pack(torch.jit.script(table), name="m", **options)) as model:
        assert model.signature().inputs["ids"].values == (0, 4)
        assert model.predict(torch.tensor([[1, 2, 3, 4, -1]])).argmax(2).tolist() == [[1, 2, 3, 4]]
        with pytest.raises(InvalidInput, match=r"from 0 to 4, got 5\. The model said"):
            model.predict(IDS + 2)


def test_every_example_is_followed(serving, as_on_a_gpu):
    as_on_a_gpu()
    model, ninth = Tables(by_length), torch.tensor([[10, 11, 12, 13]])
    worker = serving(model, *[IDS] * 8, ninth, batch=1)
    assert worker.signature.inputs["ids"].values == (0, 19)
    torch.testing.assert_close(ask(worker, ninth), [model(ninth)])


def catching(m, ids):
    try:
        return m.small(ids)
    except IndexError:
        return m.large(ids)


def overwriting(m, ids):
    copy = ids.clone()
    copy[:, 1:][copy[:, 1:] > 4] = 0
    return m.small(copy)


FEEDS = {
    "reshaped": (lambda m, ids: m.large(ids.int().T.contiguous().view(-1, 1).long()), (0, 19)),
    "after other uses": (lambda m, ids: (ids != 0)[..., None] * m.large(ids), (0, 19)),
    "with a new axis": (lambda m, ids: m.large(ids[:, None, ...]), (0, 19)),
    "without its first": (lambda m, ids: m.large(ids[:, 1:]), None),
    "two tables": (lambda m, ids: m.large(ids) + m.small(ids), (0, 4)),
    "a bag": (lambda m, ids: m.bag(ids), (0, 6)),
    "hashed": (lambda m, ids: m.small(ids % 5), None),
    "clamped in place": (lambda m, ids: m.small(ids.clamp_(max=4)), None),
    "overwritten": (overwriting, None),
    "narrowed": (lambda m, ids: m.small(ids.byte().long()), None),
    "a column": (lambda m, ids: m.small(ids[:, 0]), None),
    "truncated": (lambda m, ids: m.small(ids[:, :8]), None),
    "chosen by a branch": (lambda m, ids: (m.small if ids.max() < 5 else m.large)(ids), None),
    "chosen by a list": (lambda m, ids: (m.small if ids.tolist()[0][0] else m.large)(ids), None),
    "caught": (catching, None),
}


@pytest.mark.parametrize("name", FEEDS)
def test_a_range_is_found_only_where_it_is_plain(serving, name):
    function, values = FEEDS[name]
    assert serving(Tables(function), IDS, batch=1).signature.inputs["ids"].values == values


class Choosing(Tables):
    def forward(self, ids, table="small"):
        return getattr(self, table)(ids)


@pytest.mark.parametrize(("example", "values"), [(IDS, None), ((IDS, "large"), (0, 19))])
def test_an_option_may_choose_a_larger_table(serving, example, values):
    assert serving(Choosing(None), example, batch=1).signature.inputs["ids"].values == values


@pytest.mark.parametrize(
    ("declared", "values"), [(None, (0, 19)), ([1, 3], (1, 3)), ([None, None], (None, None))]
)
def test_a_declared_range_is_kept(serving, declared, values):
    inputs = {"ids": {"dtype": "int64", "values": declared}}
    worker = serving(Tables(lambda m, ids: m.large(ids)), IDS, batch=1, inputs=inputs)
    assert worker.signature.inputs["ids"].values == values
    assert worker.signature.inputs["ids"].values_are_guessed == (declared is None)
    assert worker.runner.intake.checks_only_forms() == (values == (None, None))


def test_an_input_that_prepare_changes_has_none(serving):
    body = "def prepare(self, value): return value - 1"
    worker = serving(Tables(lambda m, ids: m.large(ids)), IDS, batch=1, body=body)
    assert [spec.values for spec in worker.signature.inputs.values()] == [None]


@pytest.mark.parametrize(
    "form", [lambda module: module, torch.jit.script], ids=["export", "script"]
)
def test_it_is_found_in_a_graph(form):
    model = tensorferry.load(
        tensorferry.TensorHandler, model=form(nn.Embedding(9, 2)), examples=[IDS]
    )
    assert model.signature().inputs["input"].values == (0, 8)


@pytest.mark.parametrize("is_fatal", [False, True], ids=["CPU", "as on a GPU"])
def test_it_is_found_in_a_transformer(serving, monkeypatch, is_fatal):
    monkeypatch.setattr(Runner, "bad_index_is_fatal", is_fatal)
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=50, **sizes)).eval()
    example = {"input_ids": IDS, "attention_mask": IDS**0, "token_type_ids": IDS * 0}
    inputs = serving(model, example, batch=1).signature.inputs
    assert [inputs[name].values for name in example] == [(0, 49), None, (0, 1)]
