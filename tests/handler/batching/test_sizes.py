"""Models that are safe at their examples' sizes, and not at some others."""

import concurrent.futures

import pytest
import torch
from torch import nn

from tensorferry.runner.batching import sizes
from tests.handler.asking import ask
from tests.handler.batching.test_batching import assert_as_alone, rows

SHORT = torch.rand(1, 64)
POOL = concurrent.futures.ThreadPoolExecutor(1)


def gated(x):
    return torch.where((x == 42).any(), 0, x)


AT_LENGTH = {
    "rescaled": lambda x: x / x.abs().max() if x.shape[-1] > 512 else x * 1,
    "at one length": lambda x: x - x.mean() if x.shape[-1] == 1000 else x * 1,
    "on a rare value": lambda x: gated(x) if x.shape[-1] > 512 else x * 1,
    "in a pool": lambda x: POOL.submit(gated, x).result() * 1 if x.shape[-1] > 512 else x * 1,
    "in NumPy": lambda x: x * (1 if x.shape[-1] < 512 or 42 not in x.numpy() else 0),
    "by a factor": lambda x: x * (len(x) if x.shape[-1] > 512 else 1),
    "in blocks": lambda x: x.reshape(-1, 16 if x.numel() % 16 == 0 else 8).cumsum(1).view(x.shape),
}


@pytest.mark.parametrize("name", AT_LENGTH)
def test_a_new_length_is_examined_before_it_shares_a_pass(serving, capsys, name):
    model, worker = AT_LENGTH[name], serving(AT_LENGTH[name], SHORT)
    assert "share a pass" in worker.notes
    requests = [*rows(1, 1, 1, width=1000), torch.full((1, 1000), 42.0)]
    assert_as_alone(worker, model, requests, passes=4)
    assert "at the sizes [4, 1000], requests run alone" in capsys.readouterr().err

    worker.passes.clear()
    worker.trials.clear()
    assert_as_alone(worker, model, requests, passes=4)
    assert not worker.trials
    assert_as_alone(worker, model, rows(1, 1, 1, width=64), passes=5)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x - x.mean() if len(x) == 11 else x * 1,
        lambda x: gated(x) if len(x) == 11 else x * 1,
        lambda x: x * (2 if len(x) == 7 else 1),
    ],
    ids=["mixes", "on a rare value", "one request's rows"],
)
def test_so_is_a_new_number_of_rows(serving, model):
    requests = [*rows(7, 3), torch.full((1, 4), 42.0)]
    assert_as_alone(serving(model, torch.rand(1, 4)), model, requests, passes=3)


def test_a_request_that_fails_alone_fails_in_a_batch(serving):
    def model(x):
        assert len(x) != 7, "seven rows"
        assert x.shape[1] != 9, "nine columns"
        return x.sum(1)

    worker = serving(model, torch.rand(1, 4), pad={"x": 0})
    assert "seven rows" in str(ask(worker, *rows(7, 2))[0])
    assert "nine columns" in str(ask(worker, torch.rand(1, 9), torch.rand(1, 10))[0])


def head_and_tail(x):
    return torch.cat([x[:, :256], x[:, -256:]], 1) if x.shape[1] > 512 else x


@pytest.mark.parametrize("cut", [lambda x: x[:, -512:], head_and_tail])
def test_padding_is_examined_at_each_length(serving, cut):
    linear = nn.Linear(3, 2, bias=False)

    def model(x):
        return linear(cut(x)).sum(1)

    worker = serving(model, torch.rand(1, 6, 3), pad={"x": 0})
    assert_as_alone(worker, model, [torch.rand(1, n, 3) for n in (300, 310, 305)], passes=1)
    worker.passes.clear()
    assert_as_alone(worker, model, [torch.rand(1, n, 3) for n in (600, 610, 600, 605)], passes=3)
    worker.passes.clear()
    assert_as_alone(worker, model, [torch.rand(1, n, 3) for n in (510, 520)], passes=2)


def test_a_long_length_is_examined_only_once_it_has_come_often(serving):
    def model(x):
        return x.sum(1)

    worker = serving(model, torch.rand(1, 6), pad={"x": 0}, examines_at_once=False)
    assert_as_alone(worker, model, rows(1, 1, width=15), passes=1)
    worker.trials.clear()
    for batch in range(1, 9):
        assert_as_alone(worker, model, rows(1, 1, 1, 1, width=40), passes=1 + 4 * batch)
    assert not worker.trials
    assert_as_alone(worker, model, rows(1, 1, 1, 1, width=40), passes=34)
    assert worker.trials


def test_a_very_long_length_need_not_come_more_often_than_256_times(serving):
    worker = serving(lambda x: x.sum(1), torch.rand(1, 6), pad={"x": 0}, examines_at_once=False)
    for _ in range(33):
        ask(worker, *rows(*[1] * 8, width=16_000))
    assert len(worker.passes) == 256 + 1


def test_a_limit_on_rows_times_length_is_found(serving):
    def model(x):
        return (x / x.abs().max() if x.numel() > 2000 else x).sum(1)

    worker = serving(model, torch.rand(1, 6), pad={"x": 0})
    assert_as_alone(worker, model, rows(1, 1, width=500), passes=1)
    assert_as_alone(worker, model, rows(*[1] * 8, width=6), passes=2)
    assert_as_alone(worker, model, rows(*[1] * 8, width=500), passes=10)


def test_a_safe_model_shares_a_pass_at_any_size_and_is_examined_once(serving):
    model = nn.Conv2d(3, 2, 3)
    worker = serving(model, torch.rand(1, 3, 8, 8))
    for size in [(3, 40), (100, 17)]:
        for is_new in (True, False):
            worker.passes.clear()
            worker.trials.clear()
            assert_as_alone(worker, model, [torch.rand(n, 3, *size) for n in (1, 5, 3)], passes=1)
            assert bool(worker.trials) == is_new


def test_the_trials_leave_no_trace(serving):
    class Counts(nn.Module):
        rows = 0

        def forward(self, x):
            self.rows += len(x)
            return x * 2

    worker = serving(model := Counts(), SHORT)
    ask(worker, *rows(1, 2, width=9))
    assert (model.rows, len(worker.passes)) == (3, 1)
    assert worker.trials


def test_callers_with_ever_new_sizes_cannot_use_up_the_workers_time(serving, monkeypatch):
    monkeypatch.setattr(sizes, "_MAX_SECONDS", 0.0)
    worker = serving(torch.relu, SHORT)
    assert_as_alone(worker, torch.relu, rows(1, 1, width=9), passes=2)
    assert not worker.trials
    assert_as_alone(worker, torch.relu, rows(1, 1, width=64), passes=3)


def test_a_trial_that_goes_wrong_fails_no_request(serving):
    def model(x):
        if x.shape == (2, 9):
            raise SystemExit
        return x * 2

    assert_as_alone(serving(model, SHORT), model, rows(1, 1, width=9), passes=2)
