"""A spec's range of values: declared, or found where an input feeds an embedding."""

import json

import pytest
import torch
import transformers
from torch import nn

import tensorferry
from tensorferry import InvalidInput, Signature, Spec
from tensorferry.runner.checks import check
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
        *({"values": v} for v in (5, (1,), (2, 1), ("a", "b"), (0, float("inf")), range(2))),
        {"dtype": str, "values": (0, 1)},
        {"dtype": torch.complex64, "values": (0, 1)},
    ],
    ids=str,
)
def test_a_range_that_means_nothing_is_refused(arguments):
    with pytest.raises(ValueError, match="values"):
        Spec(**arguments)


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


def test_a_bad_id_fails_alone_and_never_reaches_the_model(serving):
    worker = serving(Tables(lambda m, ids: m.large(ids)), IDS)
    ask(worker, IDS)  # the same header, now known to be sound
    worker.passes.clear()
    first, high, low, last = ask(worker, IDS, IDS + 17, IDS - 2, IDS + 16)
    assert (type(high), type(low)) == (InvalidInput, InvalidInput)
    assert str(high) == 'input "ids": expected values from 0 to 19, got 20'
    assert first.shape == last.shape == (1, 3, 2)
    assert [ids.tolist() for [ids] in worker.passes] == [[[1, 2, 3], [17, 18, 19]]]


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


def test_it_is_found_in_a_transformer(serving):
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=50, **sizes)).eval()
    example = {"input_ids": IDS, "attention_mask": IDS**0, "token_type_ids": IDS * 0}
    inputs = serving(model, example, batch=1).signature.inputs
    assert [inputs[name].values for name in example] == [(0, 49), None, (0, 1)]
