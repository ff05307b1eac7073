"""Models that mix their callers only now and then, and safe ones that resemble them."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tensorferry.runner.batching.agreement import agree
from tests.handler.batching.test_batching import assert_as_alone


def rescale(x):
    return (x / 255 if x.max() > 1 else x).float().mean(1)


def log_floor(x):
    magnitudes = x.abs().clamp(min=1e-10).log10()
    return torch.maximum(magnitudes, magnitudes.max() - 8)


def best_hundred(x):
    floor = x.flatten().topk(min(100, x.numel())).values[-1]
    return [{"scores": row[row >= floor]} for row in x]


def inferred_classes(x):
    return nn.functional.one_hot(x).float().mean(1)


RAMP = torch.linspace(0.1, 1, 16)[None]
ONE_FAINT = torch.eye(1, 16) / 1000
MIXERS = {
    "rescale": (rescale, RAMP * 255, [RAMP, RAMP * 255]),
    "rescale bytes": (rescale, (RAMP * 255).byte(), [RAMP.round().byte(), (RAMP * 255).byte()]),
    "log floor": (log_floor, RAMP, [ONE_FAINT, RAMP]),
    "log floor from zeros": (log_floor, RAMP * 0, [ONE_FAINT, RAMP]),
    "best hundred": (best_hundred, RAMP, [RAMP + n for n in range(8)]),
    "classes": (inferred_classes, RAMP.round().long(), [RAMP.long(), (RAMP * 4).long()]),
}


@pytest.mark.parametrize("name", MIXERS)
def test_each_caller_gets_what_it_would_alone(serving, name):
    model, example, requests = MIXERS[name]
    assert_as_alone(serving(model, example), model, requests, passes=len(requests))


def test_different_examples_are_joined(serving):
    def model(x):
        return -x if (x == 42).any() else x

    assert_as_alone(serving(model, RAMP, RAMP * 0 + 42), model, [RAMP, RAMP * 42], passes=2)


@pytest.mark.parametrize("others", [0, 5])
def test_every_examples_size_is_tried(serving, others):
    def model(x):
        return x - x.mean() if x.shape[1] == 3 else x

    examples = [torch.rand(1, width) for width in (16, *range(4, 4 + others), 3)]
    requests = [torch.rand(1, 3), torch.rand(1, 3)]
    assert_as_alone(serving(model, *examples), model, requests, passes=2)


@pytest.mark.parametrize("in_order", [False, True])
def test_packed_sequences_run_alone_unless_overruled(serving, in_order):
    gru = nn.GRU(4, 3, batch_first=True)

    def run(x, lengths):
        return gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=in_order))

    def mean_over_the_longest(x, lengths):
        return pad_packed_sequence(run(x, lengths)[0], batch_first=True)[0].mean(1)

    def last_state(x, lengths):
        return run(x, lengths)[1]

    example, *requests = [(torch.rand(1, 10, 4), torch.tensor([n])) for n in (7, 10, 3)]
    for model in (mean_over_the_longest, last_state):  # packing cannot be followed
        assert_as_alone(serving(model, example), model, requests, passes=2)
    assert_as_alone(serving(last_state, example, batching="always"), last_state, requests, passes=1)


@pytest.mark.parametrize(("banned", "penalty"), [(1, 1e9), (15, 1e9), (15, 1e4), (1, torch.inf)])
def test_a_banned_logit_does_not_excuse_harmful_padding(serving, banned, penalty):
    embedding = nn.Embedding(50, 16)

    def model(ids):
        return embedding(ids).mean(1) - torch.where(torch.arange(16) < banned, penalty, 0)

    worker = serving(model, torch.randint(1, 50, (1, 8)), pad={"ids": 0})
    requests = [torch.randint(1, 50, (1, length)) for length in (3, 20, 3)]
    assert_as_alone(worker, model, requests, passes=2)


def test_rounding_is_no_difference():
    logits = torch.randn(3, 1000) * 4
    noisy = logits + torch.randn(3, 1000) * 0.02
    assert agree(noisy.bfloat16(), logits.bfloat16())
    assert agree(noisy.softmax(1).bfloat16(), logits.softmax(1).bfloat16())
    assert not agree(noisy, logits)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_shares_a_pass(serving, dtype):
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    assert "share a pass" in serving(nn.Sequential(*layers), torch.rand(1, 64), dtype=dtype).notes


@pytest.mark.parametrize(
    "how",
    [
        {"method": "generate"},
        {"body": "def forward(self, ids): return self.model.generate(ids)"},
    ],
    ids=["setting", "hook"],
)
def test_generate_runs_alone_unless_overruled(serving, how):
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 500}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, pad_token_id=0, **sizes)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    model.generation_config.max_new_tokens = 2
    notes = serving(model, ids, batch=2, **how).notes
    assert "run alone" in notes
    assert "generate" in notes
    assert "share a pass" in serving(model, ids, batch=2, batching="always", **how).notes


def test_the_order_of_keys_counts_where_the_model_can_read_it(serving):
    ab = {"a": torch.ones(1, 1), "b": torch.zeros(1, 1)}
    ba = dict(reversed(ab.items()))

    def nested(feats):
        return torch.cat(list(feats.values()), 1)

    def keywords(**feats):
        return nested(feats)

    def named(a, b):
        return a - b

    assert_as_alone(serving(nested, {"feats": ab}), nested, [{"feats": ab}, {"feats": ba}], 2)
    assert_as_alone(serving(keywords, ab), keywords, [ab, ba, ba], passes=2)
    assert_as_alone(serving(named, ab), named, [ab, ba], passes=1)


def test_a_model_that_refuses_a_full_batch_joins_what_it_takes(serving):
    def model(x):
        assert len(x) <= 8
        return x * 2

    worker = serving(model, RAMP, batch=32)
    assert_as_alone(worker, model, [RAMP] * 16, passes=2)


@pytest.mark.hub
def test_resnet_shares_a_pass(serving):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert "share a pass" in serving(model, torch.zeros(1, 3, 32, 32), batch=2).notes
