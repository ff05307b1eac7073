import collections

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from tensorferry import Error, InferenceError
from tests.compat import zip_equal
from tests.handler.asking import ask
from tests.values import assert_same

ZEROS = torch.zeros(1, 4)


def rows(*counts, width=4):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(count, width, generator=generator) for count in counts]


def assert_as_alone(worker, model, requests, passes):
    replies = ask(worker, *requests)
    assert len(worker.passes) == passes, worker.notes
    for request, reply in zip_equal(requests, replies):
        with torch.no_grad():
            if isinstance(request, dict):
                alone = model(**request)
            else:
                alone = model(*request) if isinstance(request, tuple) else model(request)
        torch.testing.assert_close(reply, dict(alone) if isinstance(alone, dict) else alone)


def test_requests_of_any_rows_share_a_pass(serving):
    model = nn.Linear(4, 3)
    worker = serving(model, ZEROS)
    assert_as_alone(worker, model, rows(1, 5, 2), passes=1)
    assert worker.passes[0][0].shape == (8, 4)
    assert "share a pass" in worker.notes


def test_named_and_unnamed_requests_share_a_pass(serving):
    worker = serving(lambda x: x * 2, ZEROS)
    a, b, c = rows(1, 2, 1)
    assert_same(ask(worker, a, {"x": b}, (c,)), [a * 2, b * 2, c * 2])
    assert len(worker.passes) == 1


def test_any_mix_of_shapes_is_grouped_and_never_padded(serving):
    worker = serving(lambda x: x.cumsum(1), torch.zeros(3, 4))

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.integers(0, 3), st.integers(3, 5)), min_size=1, max_size=8))
    def check(shapes):
        worker.passes.clear()
        requests = [torch.rand(shape) for shape in shapes]
        assert_same(ask(worker, *requests), [x.cumsum(1) for x in requests])
        alone = sum(count == 0 for count, _ in shapes)
        assert len(worker.passes) == alone + len({width for count, width in shapes if count})

    check()


UNSAFE = {
    "mean": (lambda x: x - x.mean(), "aten.mean can combine"),
    "maximum": (lambda x: x / (x.max() + 1), "aten.max can combine"),
    "row count": (lambda x: x / len(x), "differs from its answer alone"),
    "position": (lambda x: x.cumsum(0), "aten.cumsum can combine"),
    "tiny leak": (lambda x: x + 1e-5 * x.mean(), "aten.mean can combine"),
    "rare leak": (lambda x: x / 255 if x.max() > 100 else x, "aten.max combines"),
    "scalar": (lambda x: x.sum(), "no axes that follow the rows"),
    "loss": (lambda x: {"y": x, "loss": x.sum()}, '"loss" has no axes'),
    "python number": (lambda x: (x, x.sum().item()), "does not divide into rows"),
    "pairs": (lambda x: x @ x.T, "2 axes that follow"),
    "squeezed": (lambda x: x.sum(1).squeeze(), "does not divide into rows"),
    "matching length": (lambda x: x.sum(0), "no axes that follow"),
    "fixed batch": (lambda x: x.view(1, 4), "refused a trial input"),
    "constant": (torch.zeros_like, "so the check proves nothing"),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_model_that_is_not_shown_safe_runs_alone_and_the_log_says_why(serving, capsys, name):
    model, reason = UNSAFE[name]
    worker = serving(model, ZEROS)
    assert reason in worker.notes
    assert worker.runner.notes[0] in capsys.readouterr().out
    assert_as_alone(worker, model, rows(1, 1, 1, 1), passes=4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool, torch.float16])
def test_mixing_is_found_from_zeros_of_any_dtype(serving, dtype):
    zeros = torch.zeros(1, 64, dtype=dtype)
    assert "run alone" in serving(lambda x: x.float() - x.float().mean(), zeros).notes
    assert "share a pass" in serving(lambda x: x.float() * 2, zeros).notes


def test_a_random_model_runs_alone_unless_overruled(serving):
    assert "differently each time" in serving(nn.Dropout(), ZEROS).notes
    worker = serving(nn.Dropout(), ZEROS, batching="always")
    assert [reply.shape[0] for reply in ask(worker, *rows(1, 2))] == [1, 2]
    assert len(worker.passes) == 1


def test_batching_can_be_forbidden_and_needs_an_example(serving):
    assert_as_alone(serving(torch.relu), torch.relu, rows(1, 1), passes=2)
    assert_as_alone(serving(torch.relu, ZEROS, batching="never"), torch.relu, rows(1, 1), passes=2)


def test_an_lstms_state_is_divided_on_its_second_axis(serving):
    model = nn.LSTM(4, 2, num_layers=2, batch_first=True)  # layers == hidden == total rows
    worker = serving(model, torch.zeros(2, 2, 4))
    assert_as_alone(worker, model, [torch.rand(1, 2, 4), torch.rand(1, 2, 4)], passes=1)


def test_an_lstms_state_is_joined_on_its_second_axis(serving):
    model = nn.LSTM(4, 2, num_layers=2, batch_first=True)

    def request(count, make=torch.rand):
        return make(count, 3, 4), (make(2, count, 2), make(2, count, 2))

    worker = serving(model, request(2, torch.zeros))
    assert_as_alone(worker, model, [request(1), request(2), request(3)], passes=1)


def test_a_detectors_list(serving):
    def detect(images):
        return [{"best": row.topk(3).values, "count": (row > 0.5).sum()} for row in images]

    requests = rows(1, 3, 2, width=16)
    assert_as_alone(serving(detect, torch.zeros(1, 16)), detect, requests, passes=1)


def test_a_detectors_ragged_list_is_divided_if_batching_is_asked_for(serving):
    def detect(images):
        return [
            {"boxes": row[row > 0.5][:, None], "count": int((row > 0.5).sum())} for row in images
        ]

    requests, example = rows(1, 3, 2, width=16), torch.zeros(1, 16)
    assert_as_alone(serving(detect, example), detect, requests, passes=3)
    assert_as_alone(serving(detect, example, batching="always"), detect, requests, passes=1)


def test_a_proof_covers_only_the_options_of_its_example(serving):
    def model(x, centre=False):
        return x - x.mean() if centre else x * 2

    a, b, c, d = rows(1, 1, 1, 1)
    requests = [{"x": a}, {"x": b, "centre": True}, {"x": c}, {"x": d, "centre": True}]
    assert_as_alone(serving(model, ZEROS), model, requests, passes=3)


def test_an_output_laid_out_anew_is_not_divided(serving):
    def model(x):
        return x.T if x.shape[1] == 5 else x

    assert_as_alone(serving(model, ZEROS), model, rows(1, 1, width=5), passes=2)


def test_when_a_pass_raises_only_the_request_at_fault_fails(serving):
    def model(x):
        x.mul_(2)  # a second run must not see this
        if x.isnan().any():
            raise ValueError("NaN")
        return x

    a, b = rows(1, 2)
    first, error, last = ask(serving(model, ZEROS), a, ZEROS / 0, b)
    assert_same([first, last], [a * 2, b * 2])
    assert isinstance(error, InferenceError)


def test_finish_gets_its_own_rows_in_the_models_own_types(serving):
    output = transformers.modeling_outputs.SequenceClassifierOutput
    pair = collections.namedtuple("Pair", "low high")
    worker = serving(
        lambda x: (output(logits=x * 2), pair(x - 1, x.numpy() + 1), x.max(1)),
        ZEROS,
        body="def finish(self, o, value): return o[0].logits - value, o[1].high, o[2].indices",
        batching="always",
    )
    requests = rows(1, 2)
    assert_same(ask(worker, *requests), [(x, x + 1, x.argmax(1)) for x in requests])
    assert len(worker.passes) == 1


def test_prepared_inputs_are_what_is_batched(serving):
    body = "def prepare(self, value): return torch.tensor([list(value)]).float()"
    worker = serving(lambda x: x + 1, b"abcd", body=body)
    assert [r.tolist() for r in ask(worker, b"\0\1", b"\2\3")] == [[[1, 2]], [[3, 4]]]
    assert len(worker.passes) == 1


@pytest.fixture
def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 50}
    config = transformers.BertConfig(
        num_hidden_layers=1, num_attention_heads=1, initializer_range=0.5, **sizes
    )
    return transformers.BertModel(config).eval()


def tokens(count, length, *, mask=True):
    ids = torch.randint(1, 50, (count, length))
    return (
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)} if mask else {"input_ids": ids}
    )


def test_padding_on_request(serving, bert):
    worker = serving(bert, tokens(1, 8), batch=3, pad={"input_ids": 0, "attention_mask": 0})
    assert_as_alone(worker, bert, [tokens(1, 3), tokens(2, 8), tokens(1, 5)], passes=1)


def test_padding_that_changes_answers_is_not_used(serving, bert):
    worker = serving(bert, tokens(1, 8, mask=False), batch=3, pad={"input_ids": 0})
    assert "only at equal lengths" in worker.notes
    requests = [tokens(1, length, mask=False) for length in (3, 5, 3)]
    assert_as_alone(worker, bert, requests, passes=2)


def test_padding_an_unknown_input_fails_the_load(serving, bert):
    with pytest.raises(Error, match=r'no tensor named "input_id".*did you mean "input_ids"'):
        serving(bert, tokens(1, 8), pad={"input_id": 0})


def test_torchscript_is_warmed_up_at_each_batch_size(serving):
    model = torch.jit.script(nn.ReLU())
    body = """
        from tests.unseen import unseen
        seen = unseen(__import__("collections").Counter())
        def forward(self, x):
            self.seen[len(x)] += 1
            return self.model(x)
    """
    seen = serving(model, ZEROS, batch=20, body=body, batching="always").handler.seen
    assert all(seen[size] >= 3 for size in (1, 2, 3, 4, 5, 6, 7, 8, 16, 20))


def test_no_pass_has_more_rows_than_were_examined(serving):
    def model(x):
        return x * 2 if len(x) <= 64 else -x

    worker = serving(model, torch.zeros(2, 4))
    assert "up to 64 rows" in worker.notes
    assert_as_alone(worker, model, rows(70, 1, 60, 3, 1), passes=3)
    assert sorted(len(x) for [x] in worker.passes) == [1, 64, 70]
    assert "up to 16 rows" in serving(model, torch.zeros(2, 5000)).notes
    assert "differs from its answer alone" in serving(model, torch.zeros(3, 4)).notes


def test_only_requests_of_similar_length_are_padded_together(serving, bert):
    worker = serving(bert, tokens(1, 8), pad={"input_ids": 0, "attention_mask": 0})
    requests = [tokens(1, length) for length in (5, 200, 12, 190, 80, 3)]
    assert_as_alone(worker, bert, requests, passes=3)
    assert sorted(ids.shape for ids, _ in worker.passes) == [(1, 80), (2, 200), (3, 12)]


def test_padding_is_suggested_where_lengths_vary(serving, bert):
    notes = serving(bert, tokens(1, 8), batch=2).notes
    assert "pad={'input_ids': 0, 'attention_mask': 0}" in notes
    assert "pad=" not in serving(nn.Conv2d(3, 2, 1), torch.rand(1, 3, 8, 8)).notes
    assert "pad=" not in serving(torch.relu, ZEROS).notes
    assert "pad={'x': 0}" in serving(lambda x: x + 1, ZEROS, torch.zeros(1, 9)).notes


def test_a_layer_may_be_named_generate(serving):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.generate = nn.Linear(4, 2)

        def forward(self, x):
            return self.generate(x)

    model = Decoder()
    assert_as_alone(serving(model, ZEROS), model, rows(1, 2), passes=1)


def test_a_compiled_model_compiles_nothing_after_warmup(serving):
    worker = serving(nn.Linear(4, 3), ZEROS, batch=4, compile={"backend": "eager"})
    assert hasattr(worker.handler.model.forward, "_torchdynamo_orig_callable")
    with torch.compiler.set_stance("fail_on_recompile"):
        for counts in [(1,), (2,), (1, 1), (3, 1, 2)]:
            assert [len(reply) for reply in ask(worker, *rows(*counts))] == list(counts)
